"""Measures of Arrow arrays that depend on their values alone, never on how they lie in memory."""

from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

Array = NDArray[Any]


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_numeric(kind: pa.DataType) -> bool:
    """Whether `to_numpy` takes it: integers, floats and booleans."""
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def offsets(array: pa.Array) -> Array:
    """Where each value of a list, string or binary array starts, and where the last one ends."""
    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        return np.arange(array.offset, array.offset + len(array) + 1) * int(kind.list_size)
    if len(array) == 0:
        return np.zeros(1, np.int64)
    large = pa.types.is_large_list(kind) or kind in (pa.large_string(), pa.large_binary())
    width = np.dtype(np.int64 if large else np.int32)
    return np.frombuffer(array.buffers()[1], width, len(array) + 1, array.offset * width.itemsize)


def byte_values(array: pa.Array) -> Array:
    """The bytes of a string or binary array, end to end."""
    edges = offsets(array)
    return np.frombuffer(array.buffers()[2] or b"", np.uint8)[edges[0] : edges[-1]]


def running_total(sizes: Array) -> Array:
    """0, then the sum up to and including each size."""
    total = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=total[1:])
    return total


def from_numpy(values: Array) -> pa.Array:
    """`pa.array` for numbers and booleans. That one imports pandas, if installed: 50 MiB a worker."""
    if values.dtype == np.bool_:
        kind, data = pa.bool_(), np.packbits(values, bitorder="little")
    else:
        kind, data = pa.from_numpy_dtype(values.dtype), np.ascontiguousarray(values)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(data)])


def to_numpy(array: pa.Array) -> Array:
    """Numbers or booleans with no nulls, again without pandas."""
    if array.type == pa.bool_():
        bits = np.unpackbits(np.frombuffer(array.buffers()[1] or b"", np.uint8), bitorder="little")
        return bits[array.offset : array.offset + len(array)].view(np.bool_)
    kind = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    return _fixed_bytes(array).view(f"{kind}{array.type.byte_width}")


def to_python(array: pa.Array) -> list[Any]:
    """Python's times end at microseconds and in the year 9999, so others become NumPy's, in UTC."""
    try:
        return list(array.to_pylist())
    except (ValueError, OverflowError):
        return [_exact(value) for value in array]


def _exact(value: pa.Scalar) -> Any:
    if not value.is_valid:
        return None
    if isinstance(value, pa.TimestampScalar):
        return np.datetime64(value.value, value.type.unit)
    if isinstance(value, pa.DurationScalar | pa.Time64Scalar):
        return np.timedelta64(value.value, value.type.unit)
    if isinstance(value, pa.Date32Scalar):
        return np.datetime64(value.value, "D")
    if isinstance(value, pa.StructScalar):
        return {name: _exact(item) for name, item in value.items()}
    return list(map(_exact, value.values)) if isinstance(value, pa.ListScalar) else value.as_py()


def compact(values: Array) -> Array:
    """A copy with no spare capacity. Most vocabularies fit 16 bits, which halves what is held and gathered from."""
    narrow = values.dtype == np.int32 and values.view(np.uint32).max(initial=0) < 1 << 16
    return values.astype(np.uint16) if narrow else values.copy()


def string_array(texts: list[str]) -> pa.Array:
    data = [text.encode() for text in texts]
    edges = np.cumsum([0, *map(len, data)], dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), len(data), [None, pa.py_buffer(edges), pa.py_buffer(b"".join(data))])


def list_array(edges: Array, values: Array) -> pa.Array:
    return pa.ListArray.from_arrays(from_numpy(edges.astype(np.int32)), from_numpy(values))


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def row_bytes(array: pa.Array) -> Array:
    """The decoded size of each value."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return row_bytes(array.storage)
    if pa.types.is_dictionary(kind):
        each: Array = np.append(
            row_bytes(array.dictionary), 4
        )  # decoding could take far more memory than the array does
        return each.take(np.where(to_numpy(array.is_valid()), to_numpy(array.indices).astype(np.int64), -1))
    if kind in (pa.string_view(), pa.binary_view()):  # each view is 16 bytes, and starts with the length
        lengths = np.frombuffer(array.buffers()[1] or b"", np.int32)[4 * array.offset :: 4][: len(array)]
        return np.where(to_numpy(array.is_valid()), lengths.astype(np.int64), 0) + 4
    if pa.types.is_struct(kind):
        return sum((row_bytes(child) for child in array.flatten()), np.zeros(len(array), np.int64))
    if not is_list(kind) and not is_bytes(kind):
        return np.full(len(array), _width(kind) or 8, np.int64)
    edges = offsets(array).astype(np.int64)
    if is_bytes(kind):
        sizes = np.diff(edges)
    elif width := _width(kind.value_type):
        sizes = np.diff(edges) * width
    else:
        values = array.values[edges[0] : edges[-1]]
        sizes = np.diff(running_total(row_bytes(values))[edges - edges[0]])
    if array.null_count:
        sizes *= to_numpy(array.is_valid())
    return sizes + 4


def checksum(array: pa.Array) -> str:
    """XXH3-128 of a stored column's values."""
    hasher = xxhash.xxh3_128()
    _feed(hasher, array)
    return hasher.hexdigest()


def _feed(hasher: xxhash.xxh3_128, array: pa.Array) -> None:
    hasher.update(len(array).to_bytes(8, "little"))
    if array.null_count:
        hasher.update(to_numpy(array.is_valid()).tobytes())
        array = array.drop_null()
    if len(array) == 0:
        return
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            _feed(hasher, child)
    elif is_list(array.type) or is_bytes(array.type):
        edges = offsets(array)
        hasher.update(np.diff(edges).astype("<i8").data)
        if is_bytes(array.type):
            hasher.update(byte_values(array).data)
        else:
            _feed(hasher, array.values[edges[0] : edges[-1]])
    else:
        hasher.update(to_numpy(array).tobytes() if array.type == pa.bool_() else _fixed_bytes(array).data)


def _fixed_bytes(array: pa.Array) -> Array:
    width = array.type.byte_width
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    return data[array.offset * width : (array.offset + len(array)) * width]


def _width(kind: pa.DataType) -> int | None:
    try:
        return max(int(kind.bit_width) // 8, 1)
    except ValueError:
        return None
