"""A shard's origins: a small Parquet table that says where each of its documents was read.

The table has a line for each document. `split` and `row` say where the document is stored, with rows counted within the
shard. `source`, `member` and `unit` are the fields of `Within`, and `number` is the document's position there.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.format.arrays import Array, from_numpy, string_array, to_numpy
from shardmill.format.index import read_checked
from shardmill.format.receipt import StoredFile
from shardmill.format.writer import HashedUpload
from shardmill.storage import Location

LINE_IN_RANGE = "line in range"
"""The `unit` of lines that are counted from the start of a range, and not from the start of its file."""

# Origins are held in memory until there are this many documents or files.
_GROUP_DOCUMENTS = 1 << 17
_GROUP_FILES = 1 << 14

_TEXT = pa.dictionary(pa.int32(), pa.string())
_NUMBER = pa.int64()
_COLUMNS = {"split": _TEXT, "row": _NUMBER, "source": _NUMBER, "member": _TEXT, "unit": _TEXT, "number": _NUMBER}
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
        self._root = root
        self._path = path
        self._upload: HashedUpload | None = None
        self._writer: pq.ParquetWriter | None = None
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
        if self._upload is None or self._writer is None:
            return None
        self._writer.close()
        return self._upload.commit()

    def discard(self) -> None:
        if self._upload is not None:
            self._upload.discard()
        if self._writer is not None:
            with suppress(Exception):
                self._writer.close()

    def _index_of(self, file: Within) -> int:
        return self._file_indices.setdefault(file, len(self._file_indices))

    def _write_pending(self) -> None:
        """Write a row group for each split that has origins waiting."""
        files = list(self._file_indices)
        for split, batches in self._pending.items():
            self._open_writer().write_batch(_record_batch(split, batches, files))
        self._pending = {}
        self._pending_documents = 0
        self._file_indices = {}

    def _open_writer(self) -> pq.ParquetWriter:
        if self._writer is None:
            self._upload = HashedUpload(self._root, self._path)
            self._writer = pq.ParquetWriter(
                self._upload,
                _SCHEMA,
                compression="zstd",
                use_dictionary=["split", "member", "unit"],
                column_encoding=dict.fromkeys(("row", "source", "number"), "DELTA_BINARY_PACKED"),
                write_statistics=False,
                store_schema=False,
            )
        return self._writer


def _record_batch(split: str, batches: list[_PendingOrigins], files: list[Within]) -> pa.RecordBatch:
    rows = np.concatenate([batch.rows for batch in batches])
    file_indices = np.concatenate([batch.file_indices for batch in batches])
    numbers = np.concatenate([batch.numbers for batch in batches])
    sources = np.array([file.source for file in files])
    columns = [
        _dictionary_column([split], np.zeros_like(file_indices)),
        from_numpy(rows),
        from_numpy(sources[file_indices]),
        _dictionary_column([file.member for file in files], file_indices),
        _dictionary_column([file.unit for file in files], file_indices),
        from_numpy(numbers.astype(np.int64)),
    ]
    return pa.record_batch(columns, schema=_SCHEMA)


def _dictionary_column(texts: Sequence[str], indices: Array) -> pa.Array:
    """Return `texts[i]` for each i of `indices`, as a dictionary array that holds each distinct text once."""
    codes = {text: code for code, text in enumerate(dict.fromkeys(texts))}
    text_codes = np.array([codes[text] for text in texts], np.int32)
    return pa.DictionaryArray.from_arrays(from_numpy(text_codes[indices]), string_array(list(codes)))


def read_origins(root: Location, file: StoredFile, split: str, rows: Array) -> Iterator[tuple[int, Within, int]]:
    """Yield the row, the source file and the number of each document in these rows of a split, in stored order."""
    for batch in _read_batches(root, file):
        is_wanted = np.isin(to_numpy(batch["row"]), rows)
        for origin in batch.filter(from_numpy(is_wanted)).to_pylist():
            if origin["split"] == split:
                yield origin["row"], _within(origin), origin["number"]


def find_origin(root: Location, file: StoredFile, within: Within, number: int) -> tuple[str, int, int] | None:
    """Return the split and row that hold the document from this position, and which of the row's documents it is."""
    for batch in _read_batches(root, file):
        has_number = to_numpy(batch["number"]) == number
        for origin in batch.filter(from_numpy(has_number)).to_pylist():
            if _within(origin) == within:
                row_origins = read_origins(root, file, origin["split"], np.array([origin["row"]]))
                positions = [(other_file, other_number) for _, other_file, other_number in row_origins]
                return origin["split"], origin["row"], positions.index((within, number))
    return None


def _read_batches(root: Location, file: StoredFile) -> Iterator[pa.RecordBatch]:
    yield from pq.ParquetFile(pa.BufferReader(read_checked(root, file))).iter_batches(use_threads=False)


def _within(origin: dict[str, Any]) -> Within:
    return Within(origin["source"], origin["member"], origin["unit"])
