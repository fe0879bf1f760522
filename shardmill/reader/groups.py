"""Fetch, decode and check one row group. Safe to call from several threads."""

import hashlib
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import KIB, MIB
from shardmill.errors import DatasetError, MissingError, StorageError, TransientError
from shardmill.format.arrays import checksum, one_array
from shardmill.format.index import REPAIR
from shardmill.format.paths import manifest_path
from shardmill.format.token_parquet import CHUNKS_KEY, TokenColumn
from shardmill.format.writer import CHECKSUMS_KEY
from shardmill.reader.catalog import Catalog, ParquetFile
from shardmill.storage.location import RandomAccessFile

_FOOTER_BYTES = 4 * MIB  # Of stored footers to keep. Parsed, they are about ten times that.
_GAP = 64 * KIB


@dataclass
class ReadStats:
    wait_seconds: float = 0.0
    bytes_read: int = 0
    retries: int = 0
    last_fault: str = ""


@dataclass(frozen=True)
class _Footer:
    metadata: pq.FileMetaData
    schema: pa.Schema
    leaves: list[str]  # the top-level column of each Parquet column
    checksums: list[dict[str, str]] | None
    chunk_checksums: list[list[str]] | None


class GroupReader:
    def __init__(self, catalog: Catalog, stats: ReadStats | None = None, timeout: float = 30.0) -> None:
        """`timeout` is how long a read is tried again for."""
        self._timeout = timeout
        self._catalog, self._stats = catalog, stats or ReadStats()
        self._abandoned = False
        self._footers: OrderedDict[ParquetFile, _Footer] = OrderedDict()
        self._footer_bytes = 0
        self._lock = threading.Lock()
        self._file_locks = [threading.Lock() for _ in range(64)]

    def abandon(self) -> None:
        """Make reads that are backing off give up."""
        self._abandoned = True

    def schema(self) -> pa.Schema:
        return self._footer(self._catalog.files[0]).schema

    def read_for_stream(self, group: int, columns: Sequence[str]) -> Mapping[str, pa.Array | TokenColumn]:
        """`read`, but without Arrow where shardmill's own writer made the pages."""
        file, number = self._catalog.locate(group)
        footer = self._footer(file)
        if footer.chunk_checksums is None:
            return self.read(group, columns)
        with self._decoding(file, number):
            spans, chunks = self._fetch_columns(file, footer, number, columns)
            checksums = footer.chunk_checksums[number]
            return {footer.leaves[leaf]: TokenColumn(_view(spans, *at), checksums[leaf]) for leaf, at in chunks.items()}

    def read(self, group: int, columns: Sequence[str]) -> dict[str, pa.Array]:
        file, number = self._catalog.locate(group)
        footer = self._footer(file)
        with self._decoding(file, number):
            spans, chunks = self._fetch_columns(file, footer, number, columns)
            reader, source = pq.ParquetReader(), RandomAccessFile(file.size, partial(_view, spans))
            reader.open(source, metadata=footer.metadata, page_checksum_verification=footer.checksums is None)
            table = reader.read_row_group(number, list(chunks), use_threads=False)
            arrays = {name: one_array(table[name]) for name in columns}
        if any(len(array) != self._catalog.rows[group] for array in arrays.values()):
            raise self.damaged(file, f"row group {number} has the wrong number of rows")
        # Page checksums leave out the page headers. These cover the values as we got them.
        if footer.checksums and any(checksum(arrays[name]) != footer.checksums[number][name] for name in columns):
            raise self.damaged(file, f"row group {number} has the wrong checksum")
        return arrays

    def damaged(self, file: ParquetFile, cause: str) -> DatasetError:
        remedy = REPAIR if self._catalog.manifest else "Restore it, or open the dataset again if it was replaced."
        return DatasetError(f"{file.location} is damaged: {cause}. {remedy}")

    @contextmanager
    def _decoding(self, file: ParquetFile, number: int) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, KeyError, IndexError) as error:
            raise self.damaged(file, f"row group {number} can't be decoded ({str(error).strip()})") from error

    def _fetch_columns(
        self, file: ParquetFile, footer: _Footer, number: int, columns: Sequence[str]
    ) -> tuple[dict[int, bytes], dict[int, tuple[int, int]]]:
        """The bytes, and each Parquet column's place in them."""
        leaves = [leaf for leaf, name in enumerate(footer.leaves) if name in columns]
        chunks = _chunks(footer.metadata.row_group(number), leaves, file.size)
        spans = {start: self._fetch(file, start, end) for start, end in _spans(chunks)}
        return spans, dict(zip(leaves, chunks, strict=True))

    def _fetch(self, file: ParquetFile, start: int, end: int) -> bytes:
        started = time.monotonic()

        def on_retry(error: StorageError) -> None:
            if self._abandoned:
                raise CancelledError
            self._stats.last_fault = str(error)
            if time.monotonic() - started > self._timeout:
                raise error
            with self._lock:
                self._stats.retries += 1

        try:
            data = file.location.read_range(start, end, attempts=math.inf, on_retry=on_retry)
        except MissingError:
            root, version = self._catalog.root, self._catalog.version
            if version and not (root / manifest_path(version)).stat():
                raise DatasetError(
                    f"version {version} of {root} was removed by gc, and with it {file.location}. Start again on a "
                    "newer version, and give gc a --keep-versions that outlasts your longest training run."
                ) from None
            raise self.damaged(file, "it is missing") from None
        except StorageError as error:
            if isinstance(error, TransientError) or (entry := file.location.stat()) is None or entry.size == file.size:
                raise
            raise self.damaged(file, f"it has {entry.size:,} bytes, not {file.size:,}") from None
        with self._lock:
            self._stats.bytes_read += len(data)
        return data

    def _footer(self, file: ParquetFile) -> _Footer:
        with self._file_locks[hash(file) % len(self._file_locks)]:  # so that one thread fetches it
            with self._lock:
                if footer := self._footers.get(file):
                    self._footers.move_to_end(file)
                    return footer
            footer = self._parse_footer(file, self._fetch(file, file.size - file.footer_size, file.size))
            with self._lock:
                self._footers[file] = footer
                self._footer_bytes += file.footer_size
                while self._footer_bytes > _FOOTER_BYTES and len(self._footers) > 1:
                    self._footer_bytes -= self._footers.popitem(last=False)[0].footer_size
            return footer

    def _parse_footer(self, file: ParquetFile, data: bytes) -> _Footer:
        # Checked before it is parsed: some damaged footers make Arrow abort the process.
        if hashlib.sha256(data).hexdigest() != file.footer_sha256:
            raise self.damaged(file, "its footer has the wrong checksum")
        parquet = pq.ParquetFile(pa.BufferReader(data))
        notes = parquet.metadata.metadata if self._catalog.manifest else {}
        checksums = msgspec.json.decode(notes[CHECKSUMS_KEY]) if self._catalog.manifest else None
        chunk_checksums = msgspec.json.decode(notes.get(CHUNKS_KEY, b"null"))
        leaves = [path[0] for path in parquet.reader.column_paths]
        return _Footer(parquet.metadata, parquet.schema_arrow, leaves, checksums, chunk_checksums)


def _chunks(group: pq.RowGroupMetaData, leaves: list[int], file_size: int) -> list[tuple[int, int]]:
    """Where each of some columns starts, and its stored size."""
    chunks = []
    for chunk in map(group.column, leaves):
        start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        if not 0 <= start <= start + chunk.total_compressed_size <= file_size:
            raise OSError("a column lies outside the file")
        chunks.append((start, chunk.total_compressed_size))
    return chunks


def _spans(chunks: list[tuple[int, int]]) -> list[list[int]]:
    """Byte ranges, with near neighbours joined into one request."""
    spans: list[list[int]] = []
    for start, size in sorted(chunks):
        if spans and start - spans[-1][1] <= _GAP:
            spans[-1][1] = start + size
        else:
            spans.append([start, start + size])
    return spans


def _view(spans: dict[int, bytes], at: int, size: int) -> memoryview:
    """A range of a file of which only some spans were fetched."""
    for start, data in spans.items():
        if start <= at <= start + len(data):
            return memoryview(data)[at - start : at - start + size]
    raise OSError("a page lies outside its column")
