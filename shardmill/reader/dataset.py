"""`Dataset`, the public handle on one split of one version of a dataset, or on a set of Parquet files."""

import operator
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.format.arrays import Array, running_total
from shardmill.format.columns import CHOSEN, INPUT_IDS
from shardmill.format.index import read_checked
from shardmill.format.versions import open_version
from shardmill.reader.io.catalog import Catalog, catalog_of_version
from shardmill.reader.io.foreign_parquet import catalog_of_parquet
from shardmill.reader.io.groups import GroupReader
from shardmill.storage import Location

Url = str | os.PathLike[str]


class _ReadGroup(NamedTuple):
    number: int
    arrays: dict[str, pa.Array]


class Dataset:
    """A published dataset. It stays at the version that it opened, whatever is published later.

    Index it to look at rows, and give it to a `Stream` to train on it.

    Args:
        url: The output of a build: a folder or any fsspec URL. URL@3 names version 3.
        split: The split to read.
        version: The version to read. By default, the latest.
        storage_options: fsspec settings, such as a profile or an endpoint.
    """

    _last_group: _ReadGroup | None = None

    def __init__(
        self,
        url: Url,
        split: str = "train",
        version: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        root, manifest = open_version(url, dict(storage_options or {}), version)
        self._catalog = catalog_of_version(root, manifest, split)

    @classmethod
    def from_parquet(
        cls,
        glob: Url | Sequence[Url],
        *,
        tensors: Mapping[str, tuple[Any, Sequence[int]]] | None = None,
        pad_id: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Open Parquet files that shardmill didn't write, in the order of their paths.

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
        dataset = cls.__new__(cls)
        dataset._catalog = catalog_of_parquet(patterns, tensors or {}, pad_id)  # noqa: SLF001
        return dataset

    def __len__(self) -> int:
        return int(self._catalog.rows.sum())

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return one row, as Python values and NumPy tensors. This is for looking: it reads a whole row group."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"{self._catalog.name} has {len(self):,} rows, so there is no row {index:,}.")
        index %= len(self)
        group = int(np.searchsorted(self._first_rows, index, side="right")) - 1
        if self._last_group is None or self._last_group.number != group:
            self._last_group = _ReadGroup(group, self._reader.read(group, self._catalog.columns))
        row_in_group = index - int(self._first_rows[group])
        return self._catalog.row(group, self._last_group.arrays, row_in_group)

    def __repr__(self) -> str:
        version = f", split={self._catalog.split!r}, version={self.version}" if self._catalog.manifest else ""
        return f"<Dataset {self._catalog.root.url!r}{version}: {len(self):,} rows, {self.num_tokens:,} tokens>"

    def __getstate__(self) -> dict[str, Any]:
        """Leave the caches out of a pickle. The reader has locks, and the others may be large."""
        caches = ("_reader", "_tokenizer", "_last_group")
        return {name: value for name, value in vars(self).items() if name not in caches}

    @property
    def num_tokens(self) -> int:
        return int(self._catalog.tokens.sum())

    @property
    def version(self) -> int | None:
        """The number of the version that was opened. It is None after `from_parquet`."""
        return self._catalog.version

    @property
    def files(self) -> list[str]:
        """The paths or URLs of the Parquet files, in row order."""
        return [file.location.url for file in self._catalog.files]

    @property
    def columns(self) -> list[str]:
        return list(self._catalog.columns)

    @property
    def vocab_size(self) -> int | None:
        """One more than the tokenizer's highest id. It is None without a tokenizer."""
        tokenizer = self._catalog.tokenizer
        return tokenizer.vocab_size if tokenizer else None

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that made the ids, as the `tokenizers` library loads the dataset's own copy."""
        return self._tokenizer

    def decode(self, row: Any) -> str:
        """Return the text of a row, with its special tokens. `row` is a row's number, a row, or ids."""
        if isinstance(row, int | np.integer):
            row = self[int(row)]
        tokenizer = self._tokenizer
        ids = _ids_to_decode(row)
        vocab_size = self.vocab_size or 0
        texts = []
        for is_known, run in groupby(ids, key=lambda token: token < vocab_size):
            if is_known:
                texts.append(tokenizer.decode(list(run), skip_special_tokens=False))
            else:  # The library would leave these out.
                texts.extend(f"<id {token}>" for token in run)
        return "".join(texts)

    @cached_property
    def _tokenizer(self) -> Any:
        root = self._catalog.root
        if self._catalog.tokenizer is None:
            raise UsageError(f"{root} has no tokenizer. Only a dataset that was built with one has.")
        try:
            from shardmill.format.tokenizer import load_tokenizer
        except ImportError:
            raise UsageError("decoding needs the tokenizers library. Run: pip install tokenizers") from None
        return load_tokenizer(read_checked(root, self._catalog.tokenizer.definition))

    @cached_property
    def _reader(self) -> GroupReader:
        return GroupReader(self._catalog)

    @cached_property
    def _first_rows(self) -> Array:
        return running_total(self._catalog.rows)


def catalog_of(dataset: Dataset) -> Catalog:
    """Return a dataset's catalog. This is not an attribute, since one without an underscore would be public."""
    return dataset._catalog  # noqa: SLF001


def dataset_of(catalog: Catalog) -> Dataset:
    """Return a `Dataset` for a catalog, without opening it again."""
    dataset = Dataset.__new__(Dataset)
    dataset._catalog = catalog  # noqa: SLF001
    return dataset


def _ids_to_decode(row: Any) -> list[int]:
    """Return the ids of a row, or those in a list, array or tensor. Negative ones, which labels have, are left out."""
    given = row
    if isinstance(row, Mapping):
        given = row[INPUT_IDS] if INPUT_IDS in row else row[CHOSEN + INPUT_IDS]
    if isinstance(given, str):
        raise UsageError("decode takes a row's number, a row or ids, and this is text already.")
    if hasattr(given, "tolist"):  # NumPy can't take a tensor that is on a GPU.
        given = given.tolist()
    ids = np.asarray(given, np.int64)
    if ids.ndim != 1:
        raise UsageError(f"decode takes the ids of one sample, and these have the shape {ids.shape}. Pass one.")
    return list(ids[ids >= 0].tolist())
