"""Fetch, decode and check one row group of a dataset.

Parquet stores each column of a row group as one or more *chunks*, one for each *leaf* of a nested type. Only the chunks
of the wanted columns are fetched.
"""

import hashlib
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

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
from shardmill.reader.io.catalog import Catalog, ParquetFile
from shardmill.storage.location import RandomAccessFile

# Footers are kept up to this many stored bytes. Parsed, they take about ten times as much.
_MOST_FOOTER_BYTES = 4 * MIB
# Chunks that lie no further apart than this are fetched in one request.
_LARGEST_GAP = 64 * KIB
_FOOTER_LOCKS = 64  # Files share these by their hash, so that there needn't be one for each.


@dataclass
class ReadStats:
    """What the reading of one dataset has cost so far."""

    wait_seconds: float = 0.0
    bytes_read: int = 0
    retries: int = 0
    last_fault: str = ""


@dataclass(frozen=True)
class _Footer:
    metadata: pq.FileMetaData
    schema: pa.Schema
    leaves: list[str]  # The name of the column that each leaf belongs to.
    checksums: list[dict[str, str]] | None  # Of decoded values, by row group and column. Only shardmill writes them.
    chunk_checksums: list[list[str]] | None  # Of stored bytes, by row group and leaf. Only TokenWriter writes them.


class _Chunk(NamedTuple):
    start: int
    size: int


@dataclass(frozen=True)
class _Fetched:
    """Some chunks of one row group."""

    chunks: dict[int, _Chunk]  # Where each leaf's chunk lies in the file.
    ranges: dict[int, bytes]  # The bytes that were fetched, by their start in the file.

    def view(self, start: int, size: int) -> memoryview:
        """Return a range of the file, which must start within what was fetched."""
        for range_start, data in self.ranges.items():
            offset = start - range_start
            if 0 <= offset <= len(data):
                return memoryview(data)[offset : offset + size]
        raise OSError("a page lies outside its column")


class GroupReader:
    """A reader of one dataset's row groups, which raises a `DatasetError` for any that is damaged.

    A `group` is a row group's number over all the dataset's files, and a `number` is that within its own file.
    It is safe to call from several threads.

    Args:
        stats: Where to count the bytes and retries.
        timeout: The seconds for which a request that fails is tried again.
    """

    def __init__(self, catalog: Catalog, stats: ReadStats | None = None, timeout: float = 30.0) -> None:
        self._catalog = catalog
        self._stats = stats or ReadStats()
        self._timeout = timeout
        self._abandoned = False
        self._footers: OrderedDict[ParquetFile, _Footer] = OrderedDict()  # The one used longest ago comes first.
        self._footer_bytes = 0
        self._lock = threading.Lock()
        self._footer_locks = [threading.Lock() for _ in range(_FOOTER_LOCKS)]

    def abandon(self) -> None:
        """Make reads that are backing off give up."""
        self._abandoned = True

    def schema(self) -> pa.Schema:
        return self._footer(self._catalog.files[0]).schema

    def read(self, group: int, columns: Sequence[str]) -> dict[str, pa.Array]:
        """Return some columns of a row group as Arrow arrays."""
        file, number = self._catalog.locate(group)
        footer = self._footer(file)
        with self._decoding(file, number):
            fetched = self._fetch_chunks(file, footer, number, columns)
            reader = pq.ParquetReader()
            source = RandomAccessFile(file.size, fetched.view)
            checks_pages = footer.checksums is None
            # `open_parquet` says why nothing is pre-buffered.
            reader.open(source, metadata=footer.metadata, pre_buffer=False, page_checksum_verification=checks_pages)
            table = reader.read_row_group(number, list(fetched.chunks), use_threads=False)
            arrays = {name: one_array(table[name]) for name in columns}
        if any(len(array) != self._catalog.rows[group] for array in arrays.values()):
            raise self._damaged(file, f"row group {number} has the wrong number of rows")
        # Page checksums leave out the page headers. These cover the values as we got them.
        if footer.checksums and any(checksum(arrays[name]) != footer.checksums[number][name] for name in columns):
            raise self._damaged(file, f"row group {number} has the wrong checksum")
        return arrays

    def read_for_stream(self, group: int, columns: Sequence[str]) -> Mapping[str, pa.Array | TokenColumn]:
        """Return some columns of a row group, without going through Arrow if shardmill's token writer made them."""
        file, number = self._catalog.locate(group)
        footer = self._footer(file)
        if footer.chunk_checksums is None:
            return self.read(group, columns)
        with self._decoding(file, number):
            fetched = self._fetch_chunks(file, footer, number, columns)
            checksums = footer.chunk_checksums[number]
            return {
                footer.leaves[leaf]: TokenColumn(fetched.view(chunk.start, chunk.size), checksums[leaf])
                for leaf, chunk in fetched.chunks.items()
            }

    def _damaged(self, file: ParquetFile, cause: str) -> DatasetError:
        remedy = REPAIR if self._catalog.manifest else "Restore it, or open the dataset again if it was replaced."
        return DatasetError(f"{file.location} is damaged: {cause}. {remedy}")

    @contextmanager
    def _decoding(self, file: ParquetFile, number: int) -> Iterator[None]:
        """Report any fault in decoding a row group as damage to its file."""
        try:
            yield
        except MemoryError:  # Arrow's is an ArrowException too.
            raise
        except (pa.ArrowException, OSError, KeyError, IndexError) as error:
            raise self._damaged(file, f"row group {number} can't be decoded ({str(error).strip()})") from error

    def _fetch_chunks(self, file: ParquetFile, footer: _Footer, number: int, columns: Sequence[str]) -> _Fetched:
        group_metadata = footer.metadata.row_group(number)
        leaves = [leaf for leaf, name in enumerate(footer.leaves) if name in columns]
        chunks = {leaf: _find_chunk(group_metadata.column(leaf), file.size) for leaf in leaves}
        requests = _join_neighbours(sorted(chunks.values()))
        return _Fetched(chunks, ranges={start: self._fetch(file, start, end) for start, end in requests})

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
            raise self._missing(file) from None
        except TransientError:
            raise
        except StorageError:
            # A store refuses a range that lies past the end of a file that was cut off.
            entry = file.location.stat()
            if entry is None or entry.size == file.size:
                raise
            raise self._damaged(file, f"it has {entry.size:,} bytes, not {file.size:,}") from None
        with self._lock:
            self._stats.bytes_read += len(data)
        return data

    def _missing(self, file: ParquetFile) -> DatasetError:
        root = self._catalog.root
        version = self._catalog.version
        if version and not (root / manifest_path(version)).stat():
            return DatasetError(
                f"version {version} of {root} was removed by gc, and with it {file.location}. Start again on a "
                "newer version, and give gc a --keep-versions that outlasts your longest training run."
            )
        return self._damaged(file, "it is missing")

    def _footer(self, file: ParquetFile) -> _Footer:
        # Threads that want the same footer take the same lock, so that only one of them fetches it.
        with self._footer_locks[hash(file) % _FOOTER_LOCKS]:
            with self._lock:
                if file in self._footers:
                    self._footers.move_to_end(file)
                    return self._footers[file]
            data = self._fetch(file, file.size - file.footer_size, file.size)
            footer = self._parse_footer(file, data)
            self._keep_footer(file, footer)
            return footer

    def _keep_footer(self, file: ParquetFile, footer: _Footer) -> None:
        with self._lock:
            self._footers[file] = footer
            self._footer_bytes += file.footer_size
            while self._footer_bytes > _MOST_FOOTER_BYTES and len(self._footers) > 1:
                oldest, _ = self._footers.popitem(last=False)
                self._footer_bytes -= oldest.footer_size

    def _parse_footer(self, file: ParquetFile, data: bytes) -> _Footer:
        # It is checked before it is parsed, because some damaged footers make Arrow abort the process.
        if hashlib.sha256(data).hexdigest() != file.footer_sha256:
            raise self._damaged(file, "its footer has the wrong checksum")
        parquet = pq.ParquetFile(pa.BufferReader(data))
        checksums = None
        chunk_checksums = None
        if self._catalog.manifest:
            notes = parquet.metadata.metadata
            checksums = msgspec.json.decode(notes[CHECKSUMS_KEY])
            if CHUNKS_KEY in notes:
                chunk_checksums = msgspec.json.decode(notes[CHUNKS_KEY])
        return _Footer(
            metadata=parquet.metadata,
            schema=parquet.schema_arrow,
            leaves=[path[0] for path in parquet.reader.column_paths],
            checksums=checksums,
            chunk_checksums=chunk_checksums,
        )


def _find_chunk(metadata: pq.ColumnChunkMetaData, file_size: int) -> _Chunk:
    start = metadata.data_page_offset
    if metadata.dictionary_page_offset:
        start = min(start, metadata.dictionary_page_offset)
    size = metadata.total_compressed_size
    if start < 0 or size < 0 or start + size > file_size:
        raise OSError("a column lies outside the file")
    return _Chunk(start, size)


def _join_neighbours(chunks: list[_Chunk]) -> list[tuple[int, int]]:
    """Return the start and end of each request that it takes to fetch these chunks, which are in order."""
    requests: list[tuple[int, int]] = []
    for chunk in chunks:
        start = chunk.start
        if requests and start - requests[-1][1] <= _LARGEST_GAP:
            start, _ = requests.pop()
        requests.append((start, chunk.start + chunk.size))
    return requests
