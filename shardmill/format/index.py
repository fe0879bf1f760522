"""An index: a version's receipts as a Parquet table, one row a shard, in row order."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import DatasetError, MissingError
from shardmill.format.manifest import Manifest
from shardmill.format.paths import index_path, inside
from shardmill.format.receipt import Counts, Receipt, StoredFile
from shardmill.storage import Location

REPAIR = "Restore it, or run the build again with --repair."

_TEXT = pa.string()
_NUMBER = pa.int64()
_NUMBERS = pa.list_(_NUMBER)
_STORED = {"path": _TEXT, "size": _NUMBER, "sha256": _TEXT}
_SOURCE = {"url": _TEXT, "size": _NUMBER, "identity": _TEXT, "start": _NUMBER, "end": _NUMBER}
_DATA = _STORED | {
    "split": _TEXT,
    "digest": _TEXT,
    "footer_size": _NUMBER,
    "footer_sha256": _TEXT,
    "group_rows": _NUMBERS,
    "group_tokens": _NUMBERS,
    "group_bytes": _NUMBERS,
}
_FUNNEL = {
    "stage": _TEXT,
    "documents_in": _NUMBER,
    "bytes_in": _NUMBER,
    "documents_out": _NUMBER,
    "bytes_out": _NUMBER,
    "dropped": pa.list_(pa.struct({"reason": _TEXT, "documents": _NUMBER, "bytes": _NUMBER})),
    "replaced": pa.list_(pa.struct({"kind": _TEXT, "count": _NUMBER})),
}
_SCHEMA = pa.schema(
    {
        "key": _TEXT,
        "attempt": _TEXT,
        "sources": pa.list_(pa.struct(_SOURCE)),
        "files": pa.list_(pa.struct(_DATA)),
        "rejects": pa.struct(_STORED),
        "counts": pa.struct(dict.fromkeys(Counts.__struct_fields__, _NUMBER)),
        "lengths": _NUMBERS,
        "origins": pa.struct(_STORED),
        "lines": _NUMBER,
        "funnel": pa.list_(pa.struct(_FUNNEL)),
        "dropped": pa.struct(_STORED),
        "fates": pa.struct(_STORED),
        "hosts": pa.struct(_STORED),
        "all_dropped": pa.struct(_STORED),
        "scan_key": _TEXT,
    }
)
_ROWS_AT_ONCE = 256


def encode_index(receipts: Iterable[Receipt]) -> bytes:
    sink = io.BytesIO()
    rest = iter(receipts)
    with pq.ParquetWriter(sink, _SCHEMA, compression="zstd", write_statistics=False) as writer:
        while rows := msgspec.to_builtins(list(islice(rest, _ROWS_AT_ONCE))):
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
    return sink.getvalue()


def store_index(root: Location, receipts: Iterable[Receipt]) -> StoredFile:
    data = encode_index(receipts)
    return store(root, index_path(hashlib.sha256(data).hexdigest()), data)


def store(root: Location, path: str, data: bytes) -> StoredFile:
    """Write a small file in one request."""
    (root / path).write(data)
    return StoredFile(path, len(data), hashlib.sha256(data).hexdigest())


def open_parquet(data: bytes, read_dictionary: list[str] | None = None) -> pq.ParquetFile:
    """Open a Parquet file that is in memory.

    With `pre_buffer`, a thread of Arrow's would hold the bytes. If it let go of them as Python ended, it would abort
    the process.
    """
    return pq.ParquetFile(pa.BufferReader(data), read_dictionary=read_dictionary, pre_buffer=False)


def read_checked(root: Location, file: StoredFile) -> bytes:
    """Return the content of a small stored file, or raise if it is missing or doesn't match its checksum."""
    location = inside(root, file.path)
    try:
        data = location.read()
    except MissingError:
        raise DatasetError(f"{location} is missing. {REPAIR}") from None
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise DatasetError(f"{location} is damaged: its checksum differs. {REPAIR}")
    return data


def read_index(root: Location, manifest: Manifest, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    file = open_parquet(read_checked(root, manifest.index))
    yield from file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)


def read_receipts(root: Location, manifest: Manifest) -> Iterator[Receipt]:
    for batch in read_index(root, manifest):
        yield from msgspec.convert(batch.to_pylist(), list[Receipt])
