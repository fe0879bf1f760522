"""A shard's origins: a small Parquet table that says where each of its documents was read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.format.arrays import Array, from_numpy, string_array, to_numpy
from shardmill.format.index import read_checked
from shardmill.format.receipt import StoredFile
from shardmill.format.writer import HashedUpload
from shardmill.storage import Location

LINE_IN_RANGE = "line in range"
_GROUP_DOCUMENTS, _GROUP_FILES = 1 << 17, 1 << 14
_TEXT = pa.dictionary(pa.int32(), pa.string())
_NUMBER = pa.int64()
_COLUMNS = {"split": _TEXT, "row": _NUMBER, "source": _NUMBER, "member": _TEXT, "unit": _TEXT, "number": _NUMBER}
_SCHEMA = pa.schema(pa.field(name, kind, nullable=False) for name, kind in _COLUMNS.items())


class Within(NamedTuple):
    """What documents were read from."""

    source: int  # the number of one of the receipt's `sources`
    member: str  # what follows its URL, for a file in an archive
    unit: str


class OriginsWriter:
    def __init__(self, root: Location, path: str) -> None:
        self._root, self._path = root, path
        self._upload: HashedUpload | None = None
        self._waiting: dict[str, list[tuple[Array, Array, Array]]] = {}
        self._files: dict[Within, int] = {}
        self._documents = 0

    def write(self, split: str, rows: Array, files: list[Within], runs: Array, numbers: Array) -> None:
        """For each document, its row in the shard's part of the split and its number. `runs` count those of `files`."""
        places = np.array([self._files.setdefault(file, len(self._files)) for file in files], np.int32)
        self._waiting.setdefault(split, []).append((rows, np.repeat(places, runs), numbers))
        self._documents += len(rows)
        if self._documents >= _GROUP_DOCUMENTS or len(self._files) >= _GROUP_FILES:
            self._end_groups()

    def commit(self) -> StoredFile | None:
        self._end_groups()
        if self._upload is None:
            return None
        self._writer.close()
        return self._upload.commit()

    def discard(self) -> None:
        if self._upload:
            self._upload.discard()
            with suppress(Exception):
                self._writer.close()

    def _end_groups(self) -> None:
        for split, parts in self._waiting.items():
            rows, places, numbers = map(np.concatenate, zip(*parts, strict=True))
            sources, members, units = zip(*self._files, strict=True)
            columns = [
                _texts([split], np.zeros_like(places)),
                from_numpy(rows),
                from_numpy(np.array(sources)[places]),
                _texts(members, places),
                _texts(units, places),
                from_numpy(numbers.astype(np.int64)),
            ]
            self._open().write_batch(pa.record_batch(columns, schema=_SCHEMA))
        self._waiting, self._files, self._documents = {}, {}, 0

    def _open(self) -> pq.ParquetWriter:
        if self._upload is None:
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


def _texts(texts: Sequence[str], places: Array) -> pa.Array:
    distinct = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    indices = np.array([distinct[text] for text in texts], np.int32)[places]
    return pa.DictionaryArray.from_arrays(from_numpy(indices), string_array(list(distinct)))


def read_origins(root: Location, file: StoredFile, split: str, rows: Array) -> Iterator[tuple[int, Within, int]]:
    """The row, file and number of each document of these rows, in order."""
    for batch in pq.ParquetFile(pa.BufferReader(read_checked(root, file))).iter_batches(use_threads=False):
        for found in batch.filter(from_numpy(np.isin(to_numpy(batch["row"]), rows))).to_pylist():
            if found["split"] == split:
                yield found["row"], Within(found["source"], found["member"], found["unit"]), found["number"]


def find_origin(root: Location, file: StoredFile, within: Within, number: int) -> tuple[str, int, int] | None:
    """The split and row that have the document from this place, and its number within that row."""
    for batch in pq.ParquetFile(pa.BufferReader(read_checked(root, file))).iter_batches(use_threads=False):
        for found in batch.filter(from_numpy(to_numpy(batch["number"]) == number)).to_pylist():
            if Within(found["source"], found["member"], found["unit"]) == within:
                places = [place[1:] for place in read_origins(root, file, found["split"], np.array([found["row"]]))]
                return found["split"], found["row"], places.index((within, number))
    return None
