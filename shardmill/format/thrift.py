"""As much of Thrift's compact protocol as it takes to write Parquet's page headers and footer, and read the headers.

A struct is a series of fields and then a stop byte. A field starts with one byte: the high four bits say how far its
number is from that of the field before, and the low four bits give its type. Integers are zigzag varints.
"""

from typing import Union

Value = Union[int, str, bytes, "Struct", list[int], list[str], list["Struct"]]
Struct = dict[int, Value]
"""A struct's values by field number. The numbers must rise, each by at most 15."""

# These are the codes of the types. A boolean's value is in its type.
_STOP = 0
_TRUE = 1
_FALSE = 2
_I32 = 5
_I64 = 6
_BINARY = 8
_LIST = 9
_STRUCT = 12

_TYPE_MASK = 0x0F
_LONG_LIST = 15  # A list of this many items or more has its length in a varint after its first byte.

# A varint has seven bits of the number in each byte, lowest first. The eighth bit says that more bytes follow.
_VARINT_BITS = 7
_VARINT_MASK = 0x7F
_VARINT_MORE = 0x80
_VARINT_SHIFTS = range(0, 64, _VARINT_BITS)


class Long(int):
    """An integer to encode as an i64. A plain int is encoded as an i32."""


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > _VARINT_MASK:
        encoded.append((number & _VARINT_MASK) | _VARINT_MORE)
        number >>= _VARINT_BITS
    encoded.append(number)
    return bytes(encoded)


def encode(value: Value) -> bytes:
    """Return a value's encoding. A list may not be empty, since its first item gives its type."""
    if isinstance(value, int):
        return varint(_to_zigzag(value))
    if isinstance(value, str):
        return encode(value.encode())
    if isinstance(value, bytes):
        return varint(len(value)) + value
    if isinstance(value, list):
        return _list_header(len(value), _type_code(value[0])) + b"".join(map(encode, value))
    return _encode_struct(value)


def _list_header(length: int, item_type: int) -> bytes:
    if length < _LONG_LIST:
        return bytes([(length << 4) | item_type])
    return bytes([(_LONG_LIST << 4) | item_type]) + varint(length)


def _encode_struct(struct: Struct) -> bytes:
    encoded = bytearray()
    previous_number = 0
    for number, field in struct.items():
        encoded.append(((number - previous_number) << 4) | _type_code(field))
        encoded += encode(field)
        previous_number = number
    encoded.append(_STOP)
    return bytes(encoded)


def _type_code(value: Value) -> int:
    if isinstance(value, Long):
        return _I64
    if isinstance(value, int):
        return _I32
    if isinstance(value, str | bytes):
        return _BINARY
    if isinstance(value, list):
        return _LIST
    return _STRUCT


def decode_numbers(data: memoryview, at: int) -> tuple[list[int], int]:
    """Read the page header that starts at `at`. Return its integers in order, nested ones included, and its end."""
    numbers = []
    open_structs = 1
    while open_structs:
        field_type = data[at] & _TYPE_MASK
        at += 1
        if field_type in (_I32, _I64):
            zigzag, at = _read_varint(data, at)
            numbers.append(_from_zigzag(zigzag))
        elif field_type == _BINARY:  # Only a page's statistics are binary, and they are skipped.
            length, at = _read_varint(data, at)
            at += length
        elif field_type == _STRUCT:
            open_structs += 1
        elif field_type == _STOP:
            open_structs -= 1
        elif field_type not in (_TRUE, _FALSE):
            raise ValueError("a page header has an unknown field")
    return numbers, at


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return the number that starts at `at`, and where it ends."""
    number = 0
    for shift in _VARINT_SHIFTS:
        byte = data[at]
        at += 1
        number |= (byte & _VARINT_MASK) << shift
        if byte < _VARINT_MORE:
            break
    return number, at


def _to_zigzag(number: int) -> int:
    """Map 0, -1, 1, -2 and so on to 0, 1, 2, 3, so that a small negative number has a short varint too."""
    return 2 * number if number >= 0 else -2 * number - 1


def _from_zigzag(zigzag: int) -> int:
    return zigzag // 2 if zigzag % 2 == 0 else -(zigzag + 1) // 2
