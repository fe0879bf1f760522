"""Write a shard's data files and rejects. Cuts depend on the rows alone, never on how they were batched."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import MIB
from shardmill.format.arrays import Array, checksum, is_list, offsets, row_bytes, running_total
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS
from shardmill.format.receipt import DataFile, StoredFile
from shardmill.format.token_parquet import TokenWriter
from shardmill.storage import Location, open_upload

GROUP_WEIGHT = 4 * MIB  # a row group ends with the row that brings it to this weight
TOKEN_WEIGHT = 16  # a token weighs this much, and any other byte 1: so 256K tokens, or 4 MiB of other data
GROUPS_PER_FILE = 256

CHECKSUMS_KEY = b"shardmill.checksums"  # in the footer: a checksum of the values of each column of each row group


def parquet_options(schema: pa.Schema, parquet_encoding: str) -> dict[str, Any]:
    splittable = (pa.int32(), pa.int64(), pa.float32(), pa.float64())
    numbers = [f.name for f in schema if is_list(f.type) and f.type.value_type in splittable]
    encodings = {f"{name}.list.element": "BYTE_STREAM_SPLIT" for name in numbers}
    return {
        "compression": "zstd",
        "compression_level": 1,
        "use_dictionary": False,
        "write_statistics": False,
        "write_page_checksum": True,
        "column_encoding": encodings if parquet_encoding == "split" and encodings else None,
    }


class HashedUpload:
    """A file on its way to the store, hashed as it goes."""

    closed = False

    def __init__(self, root: Location, path: str) -> None:
        self._path = path
        self._upload = open_upload(root / path)
        self._hash = hashlib.sha256()
        self._discarded = False
        self.size = 0
        self.tail: bytearray | None = None  # once set, it collects what is written

    def write(self, data: bytes) -> int:
        if not self._discarded:
            self._upload.write(data)
            self._hash.update(data)
            self.size += len(data)
            if self.tail is not None:
                self.tail += data
        return len(data)

    def commit(self) -> StoredFile:
        self._upload.commit()
        return StoredFile(self._path, self.size, self._hash.hexdigest())

    def discard(self) -> None:
        self._discarded = True
        self._upload.discard()


class _ParquetFile:
    def __init__(self, upload: HashedUpload, schema: pa.Schema, parquet_encoding: str, *, tokenized: bool) -> None:
        self._upload = upload
        self._writer: Any
        if tokenized and set(schema.names) <= {INPUT_IDS, DOC_LENGTHS}:
            self._writer = TokenWriter(upload.write, schema.names, parquet_encoding)
        else:
            self._writer = pq.ParquetWriter(upload, schema, **parquet_options(schema, parquet_encoding))
        self._checksums: list[dict[str, str]] = []
        self.groups: list[tuple[int, int, int]] = []

    def write_group(self, rows: pa.RecordBatch, tokens: int, size: int) -> None:
        self._writer.write_batch(rows, row_group_size=rows.num_rows)
        self._checksums.append({name: checksum(rows[name]) for name in rows.schema.names})
        self.groups.append((rows.num_rows, tokens, size))

    def commit(self, split: str) -> DataFile:
        checksums = msgspec.json.encode(self._checksums)
        self._writer.add_key_value_metadata({CHECKSUMS_KEY: checksums})
        tail = self._upload.tail = bytearray()
        self._writer.close()
        footer = tail[-(int.from_bytes(tail[-8:-4], "little") + 8) :]
        rows, tokens, sizes = map(list, zip(*self.groups, strict=True))
        return DataFile(
            **msgspec.structs.asdict(self._upload.commit()),
            split=split,
            digest=hashlib.sha256(checksums).hexdigest(),
            footer_size=len(footer),
            footer_sha256=hashlib.sha256(footer).hexdigest(),
            group_rows=rows,
            group_tokens=tokens,
            group_bytes=sizes,
        )

    def discard(self) -> None:
        # The upload goes first: closing the writer adds a footer, which would make a valid but short file.
        self._upload.discard()
        with suppress(Exception):
            self._writer.close()


class SplitWriter:
    """One split's rows from one attempt, cut into row groups and files."""

    def __init__(
        self, root: Location, split: str, name: Callable[[int], str], parquet_encoding: str, id_columns: list[str]
    ) -> None:
        self._root, self._split, self._name = root, split, name
        self._id_columns, self._parquet_encoding = id_columns, parquet_encoding
        self._file: _ParquetFile | None = None
        self._waiting: list[pa.RecordBatch] = []
        self._weight = self._tokens = self._bytes = 0
        self.files: list[DataFile] = []

    def write(self, rows: pa.RecordBatch) -> None:
        sizes = running_total(sum(map(row_bytes, rows.columns), np.zeros(rows.num_rows, np.int64)))
        tokens: Array = sum((offsets(rows[name]) for name in self._id_columns), np.zeros_like(sizes))
        weights = sizes + tokens * (TOKEN_WEIGHT - 4)
        start = 0
        while start < rows.num_rows:
            full_at = int(np.searchsorted(weights, weights[start] + GROUP_WEIGHT - self._weight))
            stop = min(full_at, rows.num_rows)
            self._waiting.append(rows[start:stop])
            self._weight += int(weights[stop] - weights[start])
            self._tokens += int(tokens[stop] - tokens[start])
            self._bytes += int(sizes[stop] - sizes[start])
            if self._weight >= GROUP_WEIGHT:
                self._end_group()
            start = stop

    def commit(self) -> None:
        if self._waiting:
            self._end_group()
        self._end_file()

    def discard(self) -> None:
        """Drop the unfinished file. Finished ones are in `files`."""
        if self._file:
            self._file.discard()

    def _end_group(self) -> None:
        rows = pa.concat_batches(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
        if self._file is None:
            upload = HashedUpload(self._root, self._name(len(self.files)))
            self._file = _ParquetFile(upload, rows.schema, self._parquet_encoding, tokenized=bool(self._id_columns))
        self._file.write_group(rows, self._tokens, self._bytes)
        self._waiting, self._weight, self._tokens, self._bytes = [], 0, 0, 0
        if len(self._file.groups) >= GROUPS_PER_FILE:
            self._end_file()

    def _end_file(self) -> None:
        if self._file:
            self.files.append(self._file.commit(self._split))
            self._file = None
