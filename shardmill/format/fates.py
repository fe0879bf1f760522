"""A shard's fates: a small Parquet table that says what curation did with each document.

It has a row for every dropped document, and for every kept one that has a URL or an id. A kept one's `stage` and
`reason` are empty. `source`, `member`, `unit` and `number` are as in `origins.py`. A URL or an id is stored only as a
short hash, since in full the two would take a tenth as much room as the data.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardmill.format.arrays import Array, from_numpy
from shardmill.format.index import read_checked
from shardmill.format.origins import Within, dictionary_column
from shardmill.format.receipt import StoredFile
from shardmill.format.writer import HashedUpload
from shardmill.storage import Location

_HASH_MASK = np.uint64((1 << 40) - 1)
_GROUP_DOCUMENTS = 1 << 17
_GROUP_FILES = 1 << 14

_TEXTS = ("stage", "reason", "member", "unit")
_NUMBERS = ("source", "number", "url_hash", "id_hash")
_SCHEMA = pa.schema(
    [pa.field(name, pa.dictionary(pa.int32(), pa.string()), nullable=False) for name in _TEXTS]
    + [pa.field(name, pa.int64(), nullable=False) for name in _NUMBERS]
)


class Fate(NamedTuple):
    """The stage that dropped a document, and its reason."""

    stage: str
    reason: str


KEPT = Fate("", "")


def short_hashes(texts: Sequence[str]) -> Array:
    """Return 40 bits of the hash of each text, or 0 for an empty one."""
    hashes = [xxhash.xxh3_64_intdigest(text.encode(errors="replace")) if text else 0 for text in texts]
    short: Array = (np.array(hashes, np.uint64) & _HASH_MASK).astype(np.int64)
    return short


class FatesWriter:
    """Writes the fates of one attempt. Call `write` for each batch, and then `commit` or `discard`."""

    def __init__(self, root: Location, path: str) -> None:
        self._root = root
        self._path = path
        self._upload: HashedUpload | None = None
        self._writer: pq.ParquetWriter | None = None
        # These wait to be written. Each array has five rows, and a column for each document.
        self._pending: list[Array] = []
        self._pending_documents = 0
        self._fate_indices: dict[Fate, int] = {}
        self._file_indices: dict[Within, int] = {}

    def write(
        self, fate: Fate, files: list[Within], runs: Array, *, numbers: Array, urls: list[str], ids: list[str]
    ) -> None:
        """Add documents of one fate. The first `runs[0]` of them are from `files[0]`, and so on."""
        fate_index = self._fate_indices.setdefault(fate, len(self._fate_indices))
        file_indices = [self._file_indices.setdefault(file, len(self._file_indices)) for file in files]
        columns = [np.full(len(numbers), fate_index), np.repeat(file_indices, runs), numbers]
        self._pending.append(np.array([*columns, short_hashes(urls), short_hashes(ids)], np.int64))
        self._pending_documents += len(numbers)
        if self._pending_documents >= _GROUP_DOCUMENTS or len(self._file_indices) >= _GROUP_FILES:
            self._write_pending()

    def commit(self) -> StoredFile | None:
        """Finish the file and return it, or None if nothing was written."""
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

    def _write_pending(self) -> None:
        if not self._pending:
            return
        pending = np.concatenate(self._pending, axis=1)
        # In the sources' order, the numbers take next to no room.
        in_order = np.lexsort((pending[2], pending[1]))
        fate_indices, file_indices, numbers, url_hashes, id_hashes = (row[in_order] for row in pending)
        fates, files = list(self._fate_indices), list(self._file_indices)
        columns = [
            dictionary_column([fate.stage for fate in fates], fate_indices),
            dictionary_column([fate.reason for fate in fates], fate_indices),
            dictionary_column([file.member for file in files], file_indices),
            dictionary_column([file.unit for file in files], file_indices),
            from_numpy(np.array([file.source for file in files], np.int64)[file_indices]),
            *map(from_numpy, (numbers, url_hashes, id_hashes)),
        ]
        self._open_writer().write_batch(pa.record_batch(columns, schema=_SCHEMA))
        self._pending = []
        self._pending_documents = 0
        self._file_indices = {}

    def _open_writer(self) -> pq.ParquetWriter:
        if self._writer is None:
            self._upload = HashedUpload(self._root, self._path)
            encodings = dict.fromkeys(("source", "number"), "DELTA_BINARY_PACKED")
            encodings |= dict.fromkeys(("url_hash", "id_hash"), "BYTE_STREAM_SPLIT")
            self._writer = pq.ParquetWriter(
                self._upload,
                _SCHEMA,
                compression="zstd",
                use_dictionary=list(_TEXTS),
                column_encoding=encodings,
                write_statistics=False,
                store_schema=False,
            )
        return self._writer


def read_fates(root: Location, file: StoredFile) -> Iterator[pa.RecordBatch]:
    yield from pq.ParquetFile(pa.BufferReader(read_checked(root, file))).iter_batches(use_threads=False)
