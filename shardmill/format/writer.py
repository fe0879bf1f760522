"""Write a shard's rows as Parquet files. Cuts depend on the rows alone, never on how the rows were batched."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import MIB
from shardmill.format.arrays import Array, checksum, is_list, offsets, row_bytes, running_total
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.receipt import DataFile, StoredFile
from shardmill.format.token_parquet import TokenWriter
from shardmill.storage import Location, open_upload

# A row group ends with the row that brings it to GROUP_WEIGHT. A token weighs TOKEN_WEIGHT and any other byte weighs 1,
# so a row group holds 256K tokens, or 4 MiB of other data.
GROUP_WEIGHT = 4 * MIB
TOKEN_WEIGHT = 16
GROUPS_PER_FILE = 256

CHECKSUMS_KEY = b"shardmill.checksums"
"""The footer has a checksum of the values of each column of each row group under this key."""

# These lists are never null or empty. A kept column may be, and is left to pyarrow.
_COLUMNS_OF_TOKEN_WRITER = {DOC_LENGTHS, INPUT_IDS, LOSS_MASK}
_TOKEN_BYTES = 4
_TRAILER_BYTES = 8  # A Parquet file ends with four bytes of the footer's length, and four of magic.


def parquet_options(schema: pa.Schema, parquet_encoding: str) -> dict[str, Any]:
    """Return the arguments with which pyarrow's ParquetWriter writes a data file."""
    encodings = {}
    if parquet_encoding == "split":
        splittable = (pa.int32(), pa.int64(), pa.float32(), pa.float64())
        for column in schema:
            if is_list(column.type) and column.type.value_type in splittable:
                encodings[f"{column.name}.list.element"] = "BYTE_STREAM_SPLIT"
    return {
        "compression": "zstd",
        "compression_level": 1,
        "use_dictionary": False,
        "write_statistics": False,
        "write_page_checksum": True,
        "column_encoding": encodings or None,
    }


class HashedUpload:
    """A file on its way to the store, which is hashed as it is written. End it with `commit` or `discard`."""

    closed = False  # pyarrow asks this of any file that it writes to.

    def __init__(self, root: Location, path: str) -> None:
        self._path = path
        self._upload = open_upload(root / path)
        self._hash = hashlib.sha256()
        self._is_discarded = False
        self._tail: bytearray | None = None
        self.size = 0

    def write(self, data: bytes) -> int:
        if not self._is_discarded:
            self._upload.write(data)
            self._hash.update(data)
            self.size += len(data)
            if self._tail is not None:
                self._tail += data
        return len(data)

    def collect_tail(self) -> bytearray:
        """Return a buffer that gets a copy of all that is written from here on."""
        self._tail = bytearray()
        return self._tail

    def commit(self) -> StoredFile:
        self._upload.commit()
        return StoredFile(self._path, self.size, self._hash.hexdigest())

    def discard(self) -> None:
        """Drop the file. Later writes are ignored."""
        self._is_discarded = True
        self._upload.discard()


@dataclass
class _PendingGroup:
    """The rows that wait to be written as a row group."""

    batches: list[pa.RecordBatch] = field(default_factory=list)
    weight: int = 0
    tokens: int = 0
    size: int = 0  # The bytes of the rows once they are decoded.


class _ParquetFile:
    """One data file that is being written."""

    def __init__(self, upload: HashedUpload, schema: pa.Schema, parquet_encoding: str, *, tokenized: bool) -> None:
        self._upload = upload
        self._writer: Any
        if tokenized and set(schema.names) <= _COLUMNS_OF_TOKEN_WRITER:
            self._writer = TokenWriter(upload.write, schema, parquet_encoding)
        else:
            self._writer = pq.ParquetWriter(upload, schema, **parquet_options(schema, parquet_encoding))
        # Each of these lists has an item for each row group.
        self._checksums: list[dict[str, str]] = []
        self._group_rows: list[int] = []
        self._group_tokens: list[int] = []
        self._group_bytes: list[int] = []

    @property
    def is_full(self) -> bool:
        return len(self._group_rows) >= GROUPS_PER_FILE

    def write_group(self, rows: pa.RecordBatch, *, tokens: int, size: int) -> None:
        self._writer.write_batch(rows, row_group_size=rows.num_rows)
        self._checksums.append({name: checksum(rows[name]) for name in rows.schema.names})
        self._group_rows.append(rows.num_rows)
        self._group_tokens.append(tokens)
        self._group_bytes.append(size)

    def commit(self, split: str) -> DataFile:
        checksums = msgspec.json.encode(self._checksums)
        self._writer.add_key_value_metadata({CHECKSUMS_KEY: checksums})
        footer = self._write_footer()
        return DataFile(
            **msgspec.structs.asdict(self._upload.commit()),
            split=split,
            digest=hashlib.sha256(checksums).hexdigest(),
            footer_size=len(footer),
            footer_sha256=hashlib.sha256(footer).hexdigest(),
            group_rows=self._group_rows,
            group_tokens=self._group_tokens,
            group_bytes=self._group_bytes,
        )

    def discard(self) -> None:
        # The upload goes first: closing the writer adds a footer, which would make a valid but short file.
        self._upload.discard()
        with suppress(Exception):
            self._writer.close()

    def _write_footer(self) -> bytearray:
        """Close the writer, and return the file's bytes from the start of its footer on."""
        tail = self._upload.collect_tail()
        self._writer.close()
        trailer = tail[-_TRAILER_BYTES:]
        footer_size = int.from_bytes(trailer[:4], "little") + _TRAILER_BYTES
        return tail[-footer_size:]


class SplitWriter:
    """Cuts the rows that one attempt makes for one split into row groups and files, and uploads them.

    Call `write` with each batch, and then `commit` or `discard`. `files` lists the files that are finished. `name`
    gives the path of a file from its number.
    """

    def __init__(
        self, root: Location, split: str, name: Callable[[int], str], parquet_encoding: str, id_columns: list[str]
    ) -> None:
        self._root = root
        self._split = split
        self._path_of_file = name
        self._parquet_encoding = parquet_encoding
        self._id_columns = id_columns
        self._file: _ParquetFile | None = None
        self._group = _PendingGroup()
        self.files: list[DataFile] = []

    def write(self, rows: pa.RecordBatch) -> None:
        # These are running totals: the rows from start to stop have `total[stop] - total[start]`.
        sizes = _running_bytes(rows)
        tokens = _running_tokens(rows, self._id_columns)
        weights = sizes + tokens * (TOKEN_WEIGHT - _TOKEN_BYTES)  # The sizes have counted each token's bytes.
        start = 0
        while start < rows.num_rows:
            group = self._group
            weight_left = GROUP_WEIGHT - group.weight
            full_at = int(np.searchsorted(weights, weights[start] + weight_left))
            stop = min(full_at, rows.num_rows)
            group.batches.append(rows[start:stop])
            group.weight += int(weights[stop] - weights[start])
            group.tokens += int(tokens[stop] - tokens[start])
            group.size += int(sizes[stop] - sizes[start])
            if group.weight >= GROUP_WEIGHT:
                self._end_group()
            start = stop

    def commit(self) -> None:
        if self._group.batches:
            self._end_group()
        self._end_file()

    def discard(self) -> None:
        """Drop the unfinished file. Those in `files` are the caller's to remove."""
        if self._file:
            self._file.discard()

    def _end_group(self) -> None:
        group = self._group
        rows = pa.concat_batches(group.batches) if len(group.batches) > 1 else group.batches[0]
        if self._file is None:
            upload = HashedUpload(self._root, self._path_of_file(len(self.files)))
            self._file = _ParquetFile(upload, rows.schema, self._parquet_encoding, tokenized=bool(self._id_columns))
        self._file.write_group(rows, tokens=group.tokens, size=group.size)
        group.batches.clear()  # `write` still refers to the group, and would keep them in memory.
        self._group = _PendingGroup()
        if self._file.is_full:
            self._end_file()

    def _end_file(self) -> None:
        if self._file:
            self.files.append(self._file.commit(self._split))
            self._file = None


def _running_bytes(rows: pa.RecordBatch) -> Array:
    sizes = np.zeros(rows.num_rows, np.int64)
    for column in rows.columns:
        sizes += row_bytes(column)
    return running_total(sizes)


def _running_tokens(rows: pa.RecordBatch, id_columns: list[str]) -> Array:
    """Return the running total of the rows' tokens. It need not start at 0."""
    tokens = np.zeros(rows.num_rows + 1, np.int64)
    for name in id_columns:
        tokens += offsets(rows[name])
    return tokens
