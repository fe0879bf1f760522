"""Columns that hold one tensor in each row. A tensor is stored flat, as a list of fixed size, and its shape apart."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.format.arrays import Array, byte_values, from_numpy, is_bytes, is_list, is_numeric, offsets, to_numpy
from shardmill.format.manifest import Tensor

_NUMBER_KINDS = "biuf"  # These are NumPy's letters for booleans, signed and unsigned integers, and floats.


def describe_tensor(name: str, dtype: Any, shape: Sequence[int]) -> Tensor:
    """Return the tensor with the type and shape that a user gave for the column `name`, or refuse them."""
    number_type = _number_type(dtype)
    if number_type is None or not shape or any(side < 1 for side in shape):
        raise UsageError(
            f'tensor "{name}" can\'t be {dtype} of shape {tuple(shape)}. '
            "Give a NumPy number type, such as float32, and positive sizes."
        )
    return Tensor(number_type.name, tuple(map(int, shape)))


def _number_type(dtype: Any) -> np.dtype[Any] | None:
    try:
        parsed: np.dtype[Any] = np.dtype(dtype)
    except TypeError:
        return None
    return parsed if parsed.kind in _NUMBER_KINDS else None


def tensor_of_type(kind: pa.DataType) -> Tensor | None:
    """Return the tensor that a column's type describes by itself, as Arrow's tensors and lists of fixed size do."""
    shape = []
    if isinstance(kind, pa.FixedShapeTensorType):
        axes = kind.permutation or range(len(kind.shape))
        shape = [kind.shape[axis] for axis in axes]
        kind = kind.value_type
    while pa.types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    if not shape or not is_numeric(kind):
        return None
    return Tensor(np.dtype(kind.to_pandas_dtype()).name, tuple(shape))


def stored_type(tensor: Tensor) -> pa.DataType:
    return pa.list_(pa.from_numpy_dtype(np.dtype(tensor.dtype)), math.prod(tensor.shape))


def to_stored(values: Array, tensor: Tensor) -> pa.Array:
    """Return an array of shape [rows, *tensor.shape] as the column that is stored."""
    return pa.FixedSizeListArray.from_arrays(from_numpy(values.reshape(-1)), math.prod(tensor.shape))


def stack(array: pa.Array, tensor: Tensor) -> Array:
    """Return a column as one array of shape [rows, *tensor.shape].

    A row may be raw little-endian bytes, a flat list, nested lists or an Arrow tensor. If any row isn't such a tensor,
    this raises a ValueError whose text goes on from the column's name, as in "is null".
    """
    dtype = np.dtype(tensor.dtype)
    stacked_shape = (len(array), *tensor.shape)
    array = _as_lists_or_bytes(array)
    if len(array) == 0:
        return np.empty(stacked_shape, dtype)
    if is_bytes(array.type):
        _require_length(array, math.prod(tensor.shape) * dtype.itemsize, "bytes")
        return byte_values(array).view(dtype.newbyteorder("<")).reshape(stacked_shape)
    return _convert(_flat_numbers(array, tensor), dtype).reshape(stacked_shape)


def _as_lists_or_bytes(array: pa.Array) -> pa.Array:
    """Return Arrow's tensors as flat lists in row-major order, and any kind of binary as one with offsets."""
    if isinstance(array, pa.ExtensionArray):
        permutation = getattr(array.type, "permutation", None)
        if permutation and permutation != sorted(permutation):
            array = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(array.to_numpy_ndarray()))
        array = array.storage
    if pa.types.is_fixed_size_binary(array.type) or array.type == pa.binary_view():
        array = array.cast(pa.large_binary())
    return array


def _flat_numbers(array: pa.Array, tensor: Tensor) -> Array:
    """Return the numbers in a column of lists, and check their nesting against the tensor's shape.

    Each outer list stands for one axis. The innermost list holds all the axes that are left.
    """
    axes_left = tensor.shape
    while is_list(array.type) and axes_left:
        is_innermost = not is_list(array.type.value_type)
        axes_here = len(axes_left) if is_innermost else 1
        _require_length(array, math.prod(axes_left[:axes_here]), "values")
        axes_left = axes_left[axes_here:]
        array = array.flatten()
    if array.null_count:
        raise ValueError(f"holds nulls where {np.dtype(tensor.dtype)} is needed")
    if axes_left or not is_numeric(array.type):
        raise ValueError(f"holds {array.type} where {np.dtype(tensor.dtype)} is needed")
    return to_numpy(array)


def _convert(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return the values as `dtype`. A float may be rounded but not overflow, and any other type must be exact."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype, copy=False)
    if converted is values:
        return values
    fits = np.isinf(converted) == np.isinf(values) if dtype.kind == "f" else converted == values
    if not fits.all():
        raise ValueError(f"holds numbers that don't fit {dtype}")
    return converted


def _require_length(array: pa.Array, length: int, noun: str) -> None:
    if array.null_count:
        raise ValueError("is null")
    lengths = np.diff(offsets(array))
    wrong = lengths[lengths != length]
    if len(wrong):
        raise ValueError(f"has {wrong[0]:,} {noun} where the shape needs {length:,}")
