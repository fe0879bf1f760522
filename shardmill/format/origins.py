"""A shard's origins: a small Parquet table that says where each of its documents was read.

The table has a line for each document. `split` and `row` say where the document is stored, with rows counted within the
shard. `source`, `member` and `unit` are the fields of `Within`, and `number` is the document's position there.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, from_numpy, to_numpy
from shardmill.format.index import open_parquet, read_checked
from shardmill.format.receipt import StoredFile
from shardmill.format.side_table import ASCENDING, TEXT, SideTableWriter, dictionary_column
from shardmill.storage import Location

LINE_IN_RANGE = "line in range"
"""The `unit` of lines that are counted from the start of a range, and not from the start of its file."""
SCANNED_SPLIT = ""
"""A scan's origins are stored under this in place of a split. Their rows are the documents' numbers in the shard."""

# Origins are held in memory until there are this many documents or files.
_GROUP_DOCUMENTS = 1 << 17
_GROUP_FILES = 1 << 14

_NUMBER = pa.int64()
_COLUMNS = {"split": TEXT, "row": _NUMBER, "source": _NUMBER, "member": TEXT, "unit": TEXT, "number": _NUMBER}
_SCHEMA = pa.schema(pa.field(name, kind, nullable=False) for name, kind in _COLUMNS.items())


class Within(NamedTuple):
    """The file that documents were read from, and how positions in it are counted."""

    source: int  # An index into the receipt's `sources`.
    member: str  # For a file in an archive, this is what follows the archive's URL.
    unit: str  # What a position counts, such as lines or rows.


class _PendingOrigins(NamedTuple):
    """The origins of one batch, which wait to be written. Each array has an item for each document."""

    rows: Array
    file_indices: Array
    numbers: Array


class OriginsWriter:
    """Writes the origins of one attempt. Call `write` for each batch, and then `commit` or `discard`."""

    def __init__(self, root: Location, path: str) -> None:
        self._table = SideTableWriter(root, path, _SCHEMA, dict.fromkeys(("row", "source", "number"), ASCENDING))
        self._pending: dict[str, list[_PendingOrigins]] = {}  # The keys are splits.
        self._pending_documents = 0
        self._file_indices: dict[Within, int] = {}

    def write(self, split: str, rows: Array, files: list[Within], runs: Array, numbers: Array) -> None:
        """Add the origins of a batch.

        `rows` and `numbers` have an item for each document. The first `runs[0]` documents are from `files[0]`, the next
        `runs[1]` are from `files[1]`, and so on.
        """
        run_files = np.array([self._index_of(file) for file in files], np.int32)
        self._pending.setdefault(split, []).append(_PendingOrigins(rows, np.repeat(run_files, runs), numbers))
        self._pending_documents += len(rows)
        if self._pending_documents >= _GROUP_DOCUMENTS or len(self._file_indices) >= _GROUP_FILES:
            self._write_pending()

    def commit(self) -> StoredFile | None:
        """Finish the file and return it. A shard with no documents has none."""
        self._write_pending()
        return self._table.commit()

    def discard(self) -> None:
        self._table.discard()

    def _index_of(self, file: Within) -> int:
        return self._file_indices.setdefault(file, len(self._file_indices))

    def _write_pending(self) -> None:
        """Write a row group for each split that has origins waiting."""
        files = list(self._file_indices)
        for split, batches in self._pending.items():
            self._table.write(_columns(split, batches, files))
        self._pending = {}
        self._pending_documents = 0
        self._file_indices = {}


def _columns(split: str, batches: list[_PendingOrigins], files: list[Within]) -> list[pa.Array]:
    rows = np.concatenate([batch.rows for batch in batches])
    file_indices = np.concatenate([batch.file_indices for batch in batches])
    numbers = np.concatenate([batch.numbers for batch in batches])
    sources = np.array([file.source for file in files])
    return [
        dictionary_column([split], np.zeros_like(file_indices)),
        from_numpy(rows),
        from_numpy(sources[file_indices]),
        dictionary_column([file.member for file in files], file_indices),
        dictionary_column([file.unit for file in files], file_indices),
        from_numpy(numbers.astype(np.int64)),
    ]


class StoredOrigin(NamedTuple):
    """Where a shard has stored the document from some position of a file."""

    within: Within
    split: str
    row: int  # within the shard
    document: int  # within the row


class ShardOrigins:
    """The origins of one shard, held in memory to be looked up in either direction."""

    def __init__(self, root: Location, file: StoredFile) -> None:
        stored = open_parquet(read_checked(root, file), read_dictionary=["split", "member", "unit"])
        table = stored.read(use_threads=False)
        self._table = table.unify_dictionaries().combine_chunks().to_batches()[0]
        self._rows = to_numpy(self._table["row"])
        self._numbers = to_numpy(self._table["number"])
        splits = self._table["split"]
        codes = to_numpy(splits.indices)
        self._indices = {name: np.flatnonzero(codes == code) for code, name in enumerate(splits.dictionary.to_pylist())}
        self._rows_of_split = {name: self._rows[indices] for name, indices in self._indices.items()}

    def of_row(self, split: str, row: int) -> list[tuple[Within, int]]:
        """Return the source file and the number of each document in a row."""
        return [(self._within(index), int(self._numbers[index])) for index in self._indices_of(split, row)]

    def with_number(self, number: int) -> Iterator[StoredOrigin]:
        """Yield the documents that were read at this position, in any of the shard's files."""
        for index in np.flatnonzero(self._numbers == number).tolist():
            split, row = self._table["split"][index].as_py(), int(self._rows[index])
            yield StoredOrigin(self._within(index), split, row, self._indices_of(split, row).index(index))

    def documents_by_source(self, *, joins_pieces: bool) -> dict[int, int]:
        """Return how many documents each source gave. With `joins_pieces`, those from one position count as one."""
        sources = to_numpy(self._table["source"])
        if joins_pieces:
            members = to_numpy(self._table["member"].indices)
            sources = np.unique(np.column_stack([sources, members, self._numbers]), axis=0)[:, 0]
        return {source: count for source, count in enumerate(np.bincount(sources).tolist()) if count}

    def _indices_of(self, split: str, row: int) -> list[int]:
        start, stop = self._rows_of_split[split].searchsorted([row, row + 1])
        return list(self._indices[split][start:stop].tolist())

    def _within(self, index: int) -> Within:
        return Within(*(self._table[name][index].as_py() for name in Within._fields))


def within_of(row: dict[str, Any]) -> Within:
    """Return the file that a row of a shard's origins or fates names."""
    return Within(row["source"], row["member"], row["unit"])
