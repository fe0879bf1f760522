"""As much of Thrift's compact protocol as it takes for Parquet's page headers and footer."""

from typing import Union

Value = Union[int, str, bytes, "Struct", list[int], list[str], list["Struct"]]
Struct = dict[int, Value]  # values by field number, in rising order

_STOP, _TRUE, _FALSE, _I32, _I64, _BINARY, _LIST, _STRUCT = 0, 1, 2, 5, 6, 8, 9, 12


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
    out.append(_STOP)
    return bytes(out)


def decode_numbers(data: memoryview, at: int) -> tuple[list[int], int]:
    """The numbers of a page header and of the structs in it, in order, and where it ends."""
    numbers, depth = [], 1
    while depth:
        kind, at = data[at] & 0x0F, at + 1
        if kind in (_I32, _I64, _BINARY):
            number = 0
            for shift in range(0, 70, 7):
                number, at = number | (data[at] & 0x7F) << shift, at + 1
                if data[at - 1] < 0x80:
                    break
            if kind == _BINARY:  # of statistics
                at += number
            else:
                numbers.append(number >> 1 ^ -(number & 1))
        elif kind in (_STRUCT, _STOP):
            depth += 1 if kind == _STRUCT else -1
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("a page header has an unknown field")
    return numbers, at


def _kind(value: Value) -> int:
    if isinstance(value, int):
        return _I64 if isinstance(value, Long) else _I32
    return _BINARY if isinstance(value, str | bytes) else _LIST if isinstance(value, list) else _STRUCT
