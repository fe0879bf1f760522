"""One split of one version of a dataset, or a set of Parquet files."""

import operator
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardmill.errors import DatasetError, UsageError
from shardmill.format.arrays import Array, is_numeric, running_total
from shardmill.format.manifest import Manifest, Tensor, list_versions, read_manifest
from shardmill.format.tensors import describe_tensor, stack
from shardmill.reader.catalog import Catalog, catalog_of_parquet, catalog_of_version
from shardmill.reader.groups import GroupReader
from shardmill.storage import Location
from shardmill.text import listed

Url = str | os.PathLike[str]


class Dataset:
    """A published dataset. It stays at the version that it opened, whatever is published later.

    Args:
        url: The output of a build: a folder or any fsspec URL.
        split: The split to read.
        version: The version to read. By default, the latest.
        storage_options: fsspec settings, such as a profile or an endpoint.
    """

    def __init__(
        self,
        url: Url,
        split: str = "train",
        version: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        root = Location(url, dict(storage_options or {}))
        manifest = read_manifest(root, version)
        tensors = {column.name: column.tensor for column in manifest.schema if column.tensor}
        pad_id = manifest.tokenizer.pad_id if manifest.tokenizer else 0
        columns = [column.name for column in manifest.schema]
        self._open(root, split, manifest, catalog_of_version(root, manifest, split), columns, tensors, pad_id)

    def _open(
        self,
        root: Location,
        split: str,
        manifest: Manifest | None,
        catalog: Catalog,
        columns: list[str],
        tensors: dict[str, Tensor],
        pad_id: int,
    ) -> None:
        self._root, self._split, self._manifest, self._catalog = root, split, manifest, catalog
        self._columns, self._tensors, self._pad_id = columns, tensors, pad_id
        self._last_group: tuple[int, dict[str, pa.Array]] | None = None

    @classmethod
    def from_parquet(
        cls,
        glob: Url | Sequence[Url],
        *,
        tensors: Mapping[str, tuple[Any, Sequence[int]]] | None = None,
        pad_id: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Parquet files that shardmill didn't write, in the order of their paths.

        Args:
            glob: A file, a folder or a glob, or a list of them.
            tensors: The dtype and shape of each column that holds a tensor as bytes or lists.
            pad_id: What pads an `input_ids` column.
            storage_options: fsspec settings, such as a profile or an endpoint.
        """
        urls = [glob] if isinstance(glob, str | os.PathLike) else list(glob)
        if not urls:
            raise UsageError("from_parquet got an empty list. Name a file, a folder or a glob.")
        patterns = [Location(url, dict(storage_options or {})) for url in urls]
        catalog, schema = catalog_of_parquet(patterns)
        described = {field.name: tensor for field in schema if (tensor := _declared_tensor(field.type))}
        for name, (dtype, shape) in (tensors or {}).items():
            if name not in schema.names:
                raise UsageError(f'{patterns[0]} has no column "{name}". Its columns: {listed(schema.names)}.')
            described[name] = describe_tensor(name, dtype, shape)
        dataset = cls.__new__(cls)
        dataset._open(patterns[0], "train", None, catalog, schema.names, described, pad_id)
        return dataset

    def __len__(self) -> int:
        return int(self._catalog.rows.sum())

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One row, as Python values and NumPy tensors. This is for looking: it reads a whole row group."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"{self._root} has {len(self):,} rows, so there is no row {index:,}.")
        index %= len(self)
        group = int(np.searchsorted(self._first_rows, index, side="right")) - 1
        if self._last_group is None or self._last_group[0] != group:
            self._last_group = (group, self._reader.read(group, self._columns))
        row = index - int(self._first_rows[group])
        return {
            name: self._stack(group, name, values[row : row + 1])[0].copy()
            if name in self._tensors
            else values[row].as_py()
            for name, values in self._last_group[1].items()
        }

    def __repr__(self) -> str:
        version = f", split={self._split!r}, version={self.version}" if self._manifest else ""
        return f"<Dataset {self._root.url!r}{version}: {len(self):,} rows, {self.num_tokens:,} tokens>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"} | {"_last_group": None}

    @property
    def num_tokens(self) -> int:
        return int(self._catalog.tokens.sum())

    @property
    def version(self) -> int | None:
        """None for `from_parquet`."""
        return self._manifest.version if self._manifest else None

    @property
    def files(self) -> list[str]:
        """The paths or URLs of the Parquet files, in row order."""
        return [file.location.url for file in self._catalog.files]

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    @property
    def vocab_size(self) -> int | None:
        """One more than the tokenizer's highest id. None without a tokenizer."""
        return self._manifest.tokenizer.vocab_size if self._manifest and self._manifest.tokenizer else None

    @cached_property
    def _reader(self) -> GroupReader:
        return GroupReader(self._catalog)

    @cached_property
    def _first_rows(self) -> Array:
        return running_total(self._catalog.rows)

    @property
    def _pack(self) -> int | None:
        return self._manifest.pack if self._manifest else None

    def _stack(self, group: int, name: str, values: pa.Array) -> Array:
        tensor = self._tensors[name]
        try:
            return stack(values, tensor)
        except ValueError as error:
            raise DatasetError(
                f'{self._catalog.locate(group)[0].location}: a row of "{name}" {error}. '
                f"Check that it is {tensor.dtype} of shape {tensor.shape}."
            ) from None

    def _with_content(self, digest: str, version: int | None) -> "Dataset | None":
        """This dataset as it was when it had that content. The newest such version is the repaired one."""
        if self._catalog.digest == digest:
            return self
        for number in reversed(list_versions(self._root)) if self._manifest and version else ():
            split = read_manifest(self._root, number).splits.get(self._split)
            if split and split.digest == digest:
                return Dataset(self._root.url, self._split, number, self._root.options)
        return None


def _declared_tensor(kind: pa.DataType) -> Tensor | None:
    """The tensor that a column's type describes by itself."""
    shape = []
    if isinstance(kind, pa.FixedShapeTensorType):
        shape = [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]
        kind = kind.value_type
    while pa.types.is_fixed_size_list(kind):
        shape, kind = [*shape, kind.list_size], kind.value_type
    return Tensor(np.dtype(kind.to_pandas_dtype()).name, tuple(shape)) if shape and is_numeric(kind) else None
