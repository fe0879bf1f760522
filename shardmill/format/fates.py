"""A shard's fates: a small Parquet table that says what curation did with each document.

It has a row for every dropped document, and for every kept one that has a URL or an id. A kept one's `stage` and
`reason` are empty. `source`, `member`, `unit` and `number` are as in `origins.py`. A URL or an id is stored only as a
short hash, since in full the two would take a tenth as much room as the data.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from shardmill.format.arrays import Array, from_numpy
from shardmill.format.index import open_parquet, read_checked
from shardmill.format.origins import Within
from shardmill.format.receipt import StoredFile
from shardmill.format.side_table import ASCENDING, HASHES, TEXT, SideTableWriter, dictionary_column
from shardmill.storage import Location

_HASH_MASK = np.uint64((1 << 40) - 1)
_GROUP_DOCUMENTS = 1 << 17
_GROUP_FILES = 1 << 14

_TEXTS = ("stage", "reason", "member", "unit")
_NUMBERS = {"source": ASCENDING, "number": ASCENDING, "url_hash": HASHES, "id_hash": HASHES}
_SCHEMA = pa.schema(
    [pa.field(name, TEXT, nullable=False) for name in _TEXTS]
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
        self._table = SideTableWriter(root, path, _SCHEMA, _NUMBERS)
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
        return self._table.commit()

    def discard(self) -> None:
        self._table.discard()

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
        self._table.write(columns)
        self._pending = []
        self._pending_documents = 0
        self._file_indices = {}


def read_fates(root: Location, file: StoredFile) -> Iterator[pa.RecordBatch]:
    yield from open_parquet(read_checked(root, file)).iter_batches(use_threads=False)
