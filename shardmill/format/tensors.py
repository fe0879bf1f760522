"""Columns that hold one tensor a row."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.format.arrays import Array, byte_values, from_numpy, is_bytes, is_list, is_numeric, offsets, to_numpy
from shardmill.format.manifest import Tensor


def describe_tensor(name: str, dtype: Any, shape: Sequence[int]) -> Tensor:
    try:
        kind = np.dtype(dtype)
    except TypeError:
        kind = np.dtype(object)
    if kind.kind not in "biuf" or not shape or any(side < 1 for side in shape):
        raise UsageError(
            f'tensor "{name}" can\'t be {dtype} of shape {tuple(shape)}. '
            "Give a NumPy number type, such as float32, and positive sizes."
        )
    return Tensor(kind.name, tuple(map(int, shape)))


def tensor_of_type(kind: pa.DataType) -> Tensor | None:
    """The tensor that a column's type describes by itself."""
    shape = []
    if isinstance(kind, pa.FixedShapeTensorType):
        shape = [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]
        kind = kind.value_type
    while pa.types.is_fixed_size_list(kind):
        shape, kind = [*shape, kind.list_size], kind.value_type
    return Tensor(np.dtype(kind.to_pandas_dtype()).name, tuple(shape)) if shape and is_numeric(kind) else None


def stored_type(tensor: Tensor) -> pa.DataType:
    return pa.list_(pa.from_numpy_dtype(np.dtype(tensor.dtype)), math.prod(tensor.shape))


def to_stored(values: Array, tensor: Tensor) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(from_numpy(values.reshape(-1)), math.prod(tensor.shape))


def stack(array: pa.Array, tensor: Tensor) -> Array:
    """Raw little-endian bytes, lists, nested lists or Arrow tensors as one [rows, *shape] array.

    Raises ValueError, with a reason, if any row isn't such a tensor.
    """
    rows, dtype = len(array), np.dtype(tensor.dtype)
    if isinstance(array, pa.ExtensionArray):
        order = getattr(array.type, "permutation", None)
        if order and order != sorted(order):
            array = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(array.to_numpy_ndarray()))
        array = array.storage
    if pa.types.is_fixed_size_binary(array.type) or array.type == pa.binary_view():
        array = array.cast(pa.large_binary())
    if rows == 0:
        return np.empty((0, *tensor.shape), dtype)
    if is_bytes(array.type):
        _require_length(array, math.prod(tensor.shape) * dtype.itemsize, "bytes")
        return byte_values(array).view(dtype.newbyteorder("<")).reshape(rows, *tensor.shape)
    remaining = tensor.shape
    while is_list(array.type) and remaining:
        innermost = not is_list(array.type.value_type)
        _require_length(array, math.prod(remaining) if innermost else remaining[0], "values")
        array, remaining = array.flatten(), () if innermost else remaining[1:]
    if remaining or not is_numeric(array.type) or array.null_count:
        raise ValueError(f"holds {'nulls' if array.null_count else array.type} where {dtype} is needed")
    values = to_numpy(array)
    with np.errstate(all="ignore"):
        converted = values.astype(dtype, copy=False)
    if converted is not values:
        same = np.isinf(converted) == np.isinf(values) if dtype.kind == "f" else converted == values
        if not same.all():
            raise ValueError(f"holds numbers that don't fit {dtype}")
    return converted.reshape(rows, *tensor.shape)


def _require_length(array: pa.Array, length: int, unit: str) -> None:
    if array.null_count:
        raise ValueError("is null")
    lengths = np.diff(offsets(array))
    if len(wrong := lengths[lengths != length]):
        raise ValueError(f"has {wrong[0]:,} {unit} where the shape needs {length:,}")
