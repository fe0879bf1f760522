"""The types and shapes of a batch's arrays, and those that a dataset's stored columns have."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import is_list, is_numeric
from shardmill.format.columns import ATTENTION_MASK, INPUT_IDS, LABEL_COLUMNS, LABELS, LOSS_MASKS
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.io.groups import GroupReader

LIST_SHAPE = (None,)


@dataclass(frozen=True)
class ArraySpec:
    """The type and shape of one array of a batch."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]  # The shape of one sample. None stands for the length of the batch's longest list.
    binary: bool = False  # Whether the objects in the array are bytes.

    @property
    def holds_objects(self) -> bool:
        return self.dtype.kind == "O"

    @property
    def is_list(self) -> bool:
        return self.shape == LIST_SHAPE

    @property
    def is_integer_list(self) -> bool:
        return self.is_list and self.dtype.kind in "iu"


Specs = dict[str, ArraySpec]


def stored_specs(catalog: Catalog) -> Specs:
    """Return the array that each column of a dataset gives. This reads the footer of its first file."""
    return {field.name: _stored_spec(catalog, field.name, field.type) for field in GroupReader(catalog).schema()}


def is_stacked(catalog: Catalog, name: str, kind: pa.DataType) -> bool:
    """Return whether a column is read as a tensor. Ids of one length, with their masks and labels, are lists."""
    if name not in catalog.tensors or name == INPUT_IDS:
        return False
    ids = catalog.tensors.get(INPUT_IDS)
    if ids is None or name not in (ATTENTION_MASK, LABELS, *LOSS_MASKS):
        return True
    return not (is_list(kind) and is_numeric(kind.value_type) and catalog.tensors[name].shape == ids.shape)


def _stored_spec(catalog: Catalog, name: str, kind: pa.DataType) -> ArraySpec:
    if is_stacked(catalog, name, kind):
        tensor = catalog.tensors[name]
        return ArraySpec(np.dtype(tensor.dtype), tensor.shape)
    if is_list(kind) and is_numeric(kind.value_type):
        dtype = _numpy_type(kind.value_type)
        if name in LABEL_COLUMNS and dtype.kind == "u":  # Their padding is negative.
            dtype = np.dtype(np.int64)
        return ArraySpec(dtype, LIST_SHAPE)
    is_binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return ArraySpec(_numpy_type(kind), (), binary=is_binary)


def _numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    if pa.types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    return np.dtype(kind.to_pandas_dtype() if is_numeric(kind) else object)
