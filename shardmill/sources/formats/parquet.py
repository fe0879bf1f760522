"""Parquet, read page by page, so that a huge row group needs no more memory than a small one."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import KIB, MIB
from shardmill.format.arrays import row_bytes
from shardmill.format.thrift import decode_numbers
from shardmill.options.budget import PAGE_COPIES
from shardmill.sources.columnar import Selection, damage_reported
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import CHUNK, Dialect, SourceBytes
from shardmill.storage.location import RandomAccessFile

_MOST_ROWS = 16384
_CAREFUL_ROWS = 64  # at once, where long rows follow short ones
_DICTIONARY_PAGE = 2


def read_parquet(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """The row groups that start in [start, end)."""
    with damage_reported(content.url, "Parquet"):
        size, read = content.random_access(dialect.compression)
        pages = _Pages(content, size, read)
        source = RandomAccessFile(size, pages.read)
        footer = pq.ParquetFile(source, pre_buffer=False)
        selection = Selection(content.url, request, footer.schema_arrow)
        paths = set(selection.paths.values())
        leaves = [
            index
            for index, leaf in enumerate(footer.reader.column_paths)
            if any(tuple(leaf[:depth]) in paths for depth in range(1, len(leaf) + 1))
        ]
        buffer = min(max(32 * MIB // max(len(leaves), 1), 64 * KIB), 4 * MIB)
        options = {"pre_buffer": False, "buffer_size": buffer, "page_checksum_verification": True}
        open_file = partial(pq.ParquetFile, source, metadata=footer.metadata, **options)
        groups = _RowGroups(open_file, leaves, pages, content.budget.decoded_batch)
        row = 1
        for number in range(footer.num_row_groups):
            group = footer.metadata.row_group(number)
            offset, stop = group.column(0).data_page_offset, row + group.num_rows
            if group.num_rows and start <= offset and (offset < end or end >= content.file.size):
                for batch in groups.read(number):
                    yield from selection.records(batch, "row", row)
                    row += batch.num_rows
                if row != stop:
                    raise OSError(f"row group {number} has other rows than its footer counts")
            row = stop


class _Surge(Exception):
    """Far more is about to be decoded than the rows so far suggest."""


class _RowGroups:
    """Gives about a chunk at a time. Encodings hide the true size of rows, so a step grows only as far as is safe."""

    def __init__(self, open_file: Callable[..., pq.ParquetFile], leaves: list[int], pages: "_Pages", most: int) -> None:
        self._open, self._reader, self._leaves, self._pages, self._most_bytes = (
            open_file,
            open_file().reader,
            leaves,
            pages,
            most,
        )

    def read(self, number: int) -> Iterator[pa.RecordBatch]:
        given = 0
        try:
            for batch in self._batches(number, _MOST_ROWS, surge=2 * self._most_bytes):
                given += batch.num_rows
                yield batch
        except _Surge:
            for batch in self._batches(number, _CAREFUL_ROWS, surge=math.inf):
                yield batch[min(given, batch.num_rows) :]
                given = max(given - batch.num_rows, 0)

    def _batches(self, number: int, most: int, surge: float) -> Iterator[pa.RecordBatch]:
        group, pages = self._reader.metadata.row_group(number), self._pages
        chunks = [group.column(leaf) for leaf in self._leaves]
        size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
        most = min(most, max(CHUNK * group.num_rows // max(size, 1), 1), group.num_rows)
        if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in chunks):  # a value may be the one before, again
            most = min(most, _CAREFUL_ROWS)
        pages.watch(chunks, surge)
        waiting, waiting_size, safe = [], 0, 0
        for batch in self._reader.iter_batches(1, [number], self._leaves, use_threads=False):
            safe = safe or self._safe_rows(number, chunks, most)
            batch_size, pages.recent_size = max(batch.get_total_buffer_size(), 1), 0
            self._reader.set_batch_size(
                max(min(most, safe, CHUNK * batch.num_rows // batch_size, 16 * batch.num_rows), 1)
            )
            waiting.append(batch)
            if (waiting_size := waiting_size + batch_size) >= CHUNK // 2:
                yield pa.concat_batches(waiting) if len(waiting) > 1 else batch
                waiting, waiting_size = [], 0
        if waiting:
            yield pa.concat_batches(waiting)

    def _safe_rows(self, number: int, chunks: list[pq.ColumnChunkMetaData], wanted: int) -> int:
        """Any row may repeat the longest value of a dictionary. That is looked for only if steps would be tiny."""
        longest = self._pages.dictionary_size
        if 8 * self._most_bytes < longest * wanted and longest < 4 * MIB:
            leaves = [
                n
                for n, c in zip(self._leaves, chunks, strict=True)
                if c.physical_type == "BYTE_ARRAY" and c.has_dictionary_page
            ]
            first = next(self._open(read_dictionary=leaves).reader.iter_batches(1, [number], leaves, use_threads=False))
            if first.columns and all(pa.types.is_dictionary(kind) for kind in first.schema.types):
                longest = sum(int(row_bytes(column.dictionary).max(initial=0)) for column in first.columns)
        return max(self._most_bytes // max(longest, 1), 1)


@dataclass
class _Chunk:
    start: int
    end: int
    next_page: int
    is_bytes: bool
    dictionary: int = 0
    largest_page: int = 0


class _Pages:
    """Follows the page headers in what pyarrow reads, to refuse a page before it is decompressed."""

    def __init__(self, content: SourceBytes, size: int, read: Callable[[int, int], bytes]) -> None:
        self._content, self._size, self._read = content, size, read
        self.watch([])

    def watch(self, chunks: list[pq.ColumnChunkMetaData], surge: float = math.inf) -> None:
        """Reading raises _Surge once `recent_size` is over `surge`."""
        self._chunks: list[_Chunk] = []
        for chunk in chunks:
            start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
            self._chunks.append(
                _Chunk(start, start + chunk.total_compressed_size, start, chunk.physical_type == "BYTE_ARRAY")
            )
        self._chunks.sort(key=lambda chunk: chunk.start)
        self.dictionary_size = self.recent_size = self._held = 0
        self._surge = surge

    def read(self, at: int, size: int) -> bytes:
        # Pages are measured before a large read is made, and otherwise from what it has fetched.
        data = self._read(at, size) if size <= 8 * MIB else b""
        if index := bisect_right(self._chunks, at, key=lambda chunk: chunk.start):
            self._measure(self._chunks[index - 1], at + size, at, memoryview(data))
            if not self._content.budget.has_room(PAGE_COPIES * self._held):
                for chunk in self._chunks:  # so that the memory named is enough for all of the row group
                    self._measure(chunk, chunk.end, 0, memoryview(b""))
                self._content.check_fits(
                    "pages", self._held, PAGE_COPIES * self._held, "save it with a smaller write_batch_size"
                )
            if self.recent_size > self._surge:
                raise _Surge
        return data or self._read(at, size)

    def _measure(self, chunk: _Chunk, stop: int, at: int, data: memoryview) -> None:
        while chunk.next_page < min(stop, chunk.end):
            kind, size, stored, length = self._header(chunk.next_page, data[max(chunk.next_page - at, 0) :])
            chunk.next_page += length + stored
            self.recent_size += size
            self._held -= chunk.dictionary + chunk.largest_page
            if kind == _DICTIONARY_PAGE:
                chunk.dictionary = size
                self.dictionary_size += size if chunk.is_bytes else 0
            else:
                chunk.largest_page = max(chunk.largest_page, size)
            self._held += chunk.dictionary + chunk.largest_page

    def _header(self, at: int, data: memoryview) -> tuple[int, int, int, int]:
        """A page's type, its size, its stored size, and the length of its header."""
        for more in (0, 16 * KIB, 16 * MIB):  # statistics may make a header long
            try:
                (kind, size, stored, *_), length = decode_numbers(
                    memoryview(self._read(at, min(more, self._size - at))) if more else data, 0
                )
                if stored >= 0:
                    return kind, size, stored, length
            except (IndexError, ValueError):
                continue
        raise OSError("a page header can't be read")
