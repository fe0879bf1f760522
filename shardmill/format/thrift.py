"""As much of Thrift's compact protocol as it takes to write Parquet's headers and footer."""

from typing import Union

Value = Union[int, str, bytes, "Struct", list[int], list[str], list["Struct"]]
Struct = dict[int, Value]
"""Values by field number, in rising order."""

_I32, _I64, _BINARY, _LIST, _STRUCT = 5, 6, 8, 9, 12


class Long(int):
    """An i64. A plain int is an i32."""


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def encode(value: Value) -> bytes:
    if isinstance(value, int):
        return varint(value << 1 ^ value >> 63)
    if isinstance(value, str):
        return encode(value.encode())
    if isinstance(value, bytes):
        return varint(len(value)) + value
    if isinstance(value, list):
        kind = _kind(value[0])
        head = bytes([len(value) << 4 | kind]) if len(value) < 15 else bytes([0xF0 | kind]) + varint(len(value))
        return head + b"".join(map(encode, value))
    out, last = bytearray(), 0
    for number, field in value.items():
        out.append((number - last) << 4 | _kind(field))
        out += encode(field)
        last = number
    return bytes(out) + b"\0"


def _kind(value: Value) -> int:
    if isinstance(value, int):
        return _I64 if isinstance(value, Long) else _I32
    return _BINARY if isinstance(value, str | bytes) else _LIST if isinstance(value, list) else _STRUCT
