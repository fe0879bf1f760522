"""Convert and measure Arrow arrays.

A measure depends on an array's values alone, never on how they lie in memory. The conversions work on the buffers,
because pyarrow's own import pandas if it is installed, which costs each worker 50 MiB.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

Array = NDArray[Any]

_OFFSET_BYTES = 4  # `row_bytes` counts this much for each string or list, beside its content.
_UNKNOWN_WIDTH = 8  # It counts this much for a value of a type that it doesn't know.
_INTS_PER_VIEW = 4  # A string view is four int32s, of which the first is its length.


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_bytes(kind: pa.DataType) -> bool:
    """Return whether the type is a string or binary type with offsets."""
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def without_views(array: pa.Array) -> pa.Array:
    """Return an array whose strings and bytes have offsets, at any depth. Arrow can't take rows of those in views."""
    if "_view" not in str(array.type):  # It is the quickest way to find that there are none.
        return array
    return array.cast(_type_without_views(array.type))


def _type_without_views(kind: pa.DataType) -> pa.DataType:
    def field_without_views(field: pa.Field) -> pa.Field:
        return field.with_type(_type_without_views(field.type))

    if pa.types.is_struct(kind):
        return pa.struct(map(field_without_views, kind))
    if pa.types.is_map(kind):
        return pa.map_(field_without_views(kind.key_field), field_without_views(kind.item_field))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(field_without_views(kind.value_field), kind.list_size)
    if is_list(kind):
        return pa.large_list(field_without_views(kind.value_field))
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def is_numeric(kind: pa.DataType) -> bool:
    """Return whether the type is one that `to_numpy` takes: an integer, a float or a boolean."""
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def offsets(array: pa.Array) -> Array:
    """Return where each value of a list, string or binary array starts, and where the last one ends."""
    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        return np.arange(array.offset, array.offset + len(array) + 1) * int(kind.list_size)
    if len(array) == 0:
        return np.zeros(1, np.int64)
    is_large = pa.types.is_large_list(kind) or kind in (pa.large_string(), pa.large_binary())
    dtype = np.dtype(np.int64 if is_large else np.int32)
    return np.frombuffer(array.buffers()[1], dtype, count=len(array) + 1, offset=array.offset * dtype.itemsize)


def byte_values(array: pa.Array) -> Array:
    """Return the bytes of a string or binary array, end to end."""
    edges = offsets(array)
    return np.frombuffer(array.buffers()[2] or b"", np.uint8)[edges[0] : edges[-1]]


def running_total(sizes: Array) -> Array:
    """Return 0, and then the sum up to and including each size."""
    total = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=total[1:])
    return total


def from_numpy(values: Array) -> pa.Array:
    """Return numbers or booleans as an Arrow array."""
    if values.dtype == np.bool_:
        kind = pa.bool_()
        data = np.packbits(values, bitorder="little")
    else:
        kind = pa.from_numpy_dtype(values.dtype)
        data = np.ascontiguousarray(values)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(data)])


def to_numpy(array: pa.Array) -> Array:
    """Return an Arrow array of numbers or booleans, which must have no nulls, as a NumPy array."""
    if array.type == pa.bool_():
        bits = np.unpackbits(np.frombuffer(array.buffers()[1] or b"", np.uint8), bitorder="little")
        return bits[array.offset : array.offset + len(array)].view(np.bool_)
    if pa.types.is_floating(array.type):
        letter = "f"
    elif pa.types.is_unsigned_integer(array.type):
        letter = "u"
    else:
        letter = "i"
    return _fixed_width_bytes(array).view(f"{letter}{array.type.byte_width}")


def to_python(array: pa.Array) -> list[Any]:
    """Return an array's values as Python objects.

    Python's times end at microseconds and in the year 9999. If the array has one beyond that, its times become
    NumPy's, in UTC.
    """
    try:
        return list(array.to_pylist())
    except (ValueError, OverflowError):
        return [_with_numpy_times(value) for value in array]


def _with_numpy_times(value: pa.Scalar) -> Any:
    if not value.is_valid:
        return None
    if isinstance(value, pa.TimestampScalar):
        return np.datetime64(value.value, value.type.unit)
    if isinstance(value, pa.DurationScalar | pa.Time64Scalar):
        return np.timedelta64(value.value, value.type.unit)
    if isinstance(value, pa.Date32Scalar):
        return np.datetime64(value.value, "D")
    if isinstance(value, pa.StructScalar):
        return {name: _with_numpy_times(item) for name, item in value.items()}
    if isinstance(value, pa.ListScalar):
        return [_with_numpy_times(item) for item in value.values]
    return value.as_py()


def compact(values: Array) -> Array:
    """Return a copy with no spare capacity, in which int32 values become uint16 if they all fit.

    Most vocabularies fit 16 bits, which halves what a stream holds and gathers from.
    """
    # Seen as unsigned, a negative value is a large one, so one pass checks both ends.
    if values.dtype == np.int32 and values.view(np.uint32).max(initial=0) < 2**16:
        return values.astype(np.uint16)
    return values.copy()


def string_array(texts: list[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    edges = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def list_array(edges: Array, values: Array) -> pa.Array:
    """Return an array of lists, in which list i is `values[edges[i] : edges[i + 1]]`."""
    return pa.ListArray.from_arrays(from_numpy(edges.astype(np.int32)), from_numpy(values))


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as one array. It is copied only if it has several chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def row_bytes(array: pa.Array) -> Array:
    """Return the size of each value once it is decoded. Row groups are cut by it, so it must never change."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return row_bytes(array.storage)
    if pa.types.is_dictionary(kind):
        return _dictionary_row_bytes(array)
    if kind in (pa.string_view(), pa.binary_view()):
        return _view_lengths(array) + _OFFSET_BYTES
    if pa.types.is_struct(kind):
        sizes = np.zeros(len(array), np.int64)
        for child in array.flatten():
            sizes += row_bytes(child)
        return sizes
    if is_list(kind) or is_bytes(kind):
        return _content_bytes(array) + _OFFSET_BYTES
    return np.full(len(array), _fixed_width(kind) or _UNKNOWN_WIDTH, np.int64)


def _dictionary_row_bytes(array: pa.Array) -> Array:
    """Look up the size of each entry. Decoding the array could take far more memory than the array does."""
    entry_sizes: Array = np.append(row_bytes(array.dictionary), _OFFSET_BYTES)
    null_entry = len(entry_sizes) - 1
    entries = np.where(to_numpy(array.is_valid()), to_numpy(array.indices).astype(np.int64), null_entry)
    return entry_sizes.take(entries)


def _view_lengths(array: pa.Array) -> Array:
    """Return the length of each value of a string view or binary view array, with 0 for a null."""
    all_lengths = np.frombuffer(array.buffers()[1] or b"", np.int32)[::_INTS_PER_VIEW]
    lengths = all_lengths[array.offset : array.offset + len(array)]
    return np.where(to_numpy(array.is_valid()), lengths.astype(np.int64), 0)


def _content_bytes(array: pa.Array) -> Array:
    """Return the size of what each list, string or binary value holds, with 0 for a null."""
    edges = offsets(array).astype(np.int64)
    if is_bytes(array.type):
        sizes = np.diff(edges)
    elif item_width := _fixed_width(array.type.value_type):
        sizes = np.diff(edges) * item_width
    else:
        items = array.values[edges[0] : edges[-1]]
        bytes_before_item = running_total(row_bytes(items))
        sizes = np.diff(bytes_before_item[edges - edges[0]])
    if array.null_count:
        sizes[to_numpy(array.is_null())] = 0
    return sizes


def checksum(array: pa.Array) -> str:
    """Return the XXH3-128 of a stored column's values."""
    hasher = xxhash.xxh3_128()
    _hash_values(hasher, array)
    return hasher.hexdigest()


def _hash_values(hasher: xxhash.xxh3_128, array: pa.Array) -> None:
    hasher.update(len(array).to_bytes(8, "little"))
    if array.null_count:
        hasher.update(to_numpy(array.is_valid()).tobytes())
        array = array.drop_null()
    if len(array) == 0:
        return
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            _hash_values(hasher, child)
    elif is_list(array.type):
        edges = offsets(array)
        hasher.update(np.diff(edges).astype("<i8").data)
        _hash_values(hasher, array.values[edges[0] : edges[-1]])
    elif is_bytes(array.type):
        hasher.update(np.diff(offsets(array)).astype("<i8").data)
        hasher.update(byte_values(array).data)
    elif array.type == pa.bool_():
        hasher.update(to_numpy(array).tobytes())
    else:
        hasher.update(_fixed_width_bytes(array).data)


def _fixed_width_bytes(array: pa.Array) -> Array:
    width = array.type.byte_width
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    return data[array.offset * width : (array.offset + len(array)) * width]


def _fixed_width(kind: pa.DataType) -> int | None:
    """Return the bytes that each value of this type takes, or None if that varies. A boolean counts as one byte."""
    try:
        return max(int(kind.bit_width) // 8, 1)
    except ValueError:
        return None
