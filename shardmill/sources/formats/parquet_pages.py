"""Follow the page headers in what pyarrow reads of a Parquet file, to refuse a page before it is decompressed.

pyarrow decompresses a page of any size, and doesn't tell the size beforehand. A row group has a *column chunk* for each
column. That is a series of pages, the first of which may be a dictionary.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow.parquet as pq

from shardmill.common.text import KIB, MIB
from shardmill.format.thrift import decode_numbers
from shardmill.options.budget import PAGE_COPIES
from shardmill.sources.content import SourceBytes

_DICTIONARY_PAGE = 2
_LARGEST_UNMEASURED_READ = 8 * MIB
# If a header isn't among the bytes at hand, these sizes are fetched in turn. Statistics may make a header long.
_HEADER_READS = (16 * KIB, 16 * MIB)
_NOTHING = memoryview(b"")


class DecodingSurge(Exception):
    """Far more is about to be decoded than the rows so far suggested."""


class _PageHeader(NamedTuple):
    is_dictionary: bool
    decompressed_size: int
    stored_size: int  # This includes the header itself.


@dataclass(kw_only=True)
class _ColumnChunk:
    """One column of the row group that is being read, and what its pages have shown so far."""

    start: int
    end: int
    next_page: int  # The offset of the first page that has not been measured.
    holds_bytes: bool  # Whether its values are strings or binary, and so may be of any length.
    dictionary_size: int = 0
    largest_page: int = 0

    @property
    def held_size(self) -> int:
        """The most that pyarrow holds of it at once, decompressed."""
        return self.dictionary_size + self.largest_page


class PageMonitor:
    """The source of a Parquet file's bytes for pyarrow. It measures the pages of the columns that it is told to watch.

    Attributes:
        text_dictionary_bytes: The size of the watched dictionaries of strings or binary values, together.
        recent_bytes: The decompressed size of the pages that were read since the caller last set this to 0.
    """

    def __init__(self, content: SourceBytes, file_size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._content = content
        self._file_size = file_size
        self._fetch = fetch
        self.watch([])

    def watch(self, chunks: list[pq.ColumnChunkMetaData], surge_bytes: float = math.inf) -> None:
        """Begin to watch some columns of a row group. `read` raises `DecodingSurge` once `recent_bytes` is too much."""
        self._chunks = sorted(map(_unmeasured_chunk, chunks), key=lambda chunk: chunk.start)
        self._surge_bytes = surge_bytes
        self._held_size = 0
        self.text_dictionary_bytes = 0
        self.recent_bytes = 0

    def read(self, offset: int, size: int) -> bytes:
        # Pages are measured before a large read is made, and otherwise from what the read has fetched.
        data = self._fetch(offset, size) if size <= _LARGEST_UNMEASURED_READ else b""
        chunks_before = bisect_right(self._chunks, offset, key=lambda chunk: chunk.start)
        if chunks_before:
            chunk = self._chunks[chunks_before - 1]
            self._measure(chunk, stop=offset + size, data=memoryview(data), data_offset=offset)
            self._check_fits()
            if self.recent_bytes > self._surge_bytes:
                raise DecodingSurge
        return data or self._fetch(offset, size)

    def _check_fits(self) -> None:
        if self._content.budget.has_room(PAGE_COPIES * self._held_size):
            return
        # The rest is measured too, so that the memory which the error names is enough for all of the row group.
        for chunk in self._chunks:
            self._measure(chunk, stop=chunk.end)
        self._content.check_fits(
            "pages",
            size=self._held_size,
            memory=PAGE_COPIES * self._held_size,
            remedy="save it with a smaller write_batch_size",
        )

    def _measure(self, chunk: _ColumnChunk, *, stop: int, data: memoryview = _NOTHING, data_offset: int = 0) -> None:
        """Take note of the pages that start before `stop`. Headers that lie in `data` needn't be fetched."""
        while chunk.next_page < min(stop, chunk.end):
            page = self._page_header(chunk.next_page, at_hand=data[max(chunk.next_page - data_offset, 0) :])
            chunk.next_page += page.stored_size
            self.recent_bytes += page.decompressed_size

            held_before = chunk.held_size
            if page.is_dictionary:
                chunk.dictionary_size = page.decompressed_size
                if chunk.holds_bytes:
                    self.text_dictionary_bytes += page.decompressed_size
            else:
                chunk.largest_page = max(chunk.largest_page, page.decompressed_size)
            self._held_size += chunk.held_size - held_before

    def _page_header(self, offset: int, at_hand: memoryview) -> _PageHeader:
        if header := _parse_page_header(at_hand):
            return header
        for size in _HEADER_READS:
            data = self._fetch(offset, min(size, self._file_size - offset))
            if header := _parse_page_header(memoryview(data)):
                return header
        raise OSError("a page header can't be read")


def _unmeasured_chunk(metadata: pq.ColumnChunkMetaData) -> _ColumnChunk:
    start = metadata.data_page_offset
    if metadata.dictionary_page_offset:
        start = min(start, metadata.dictionary_page_offset)
    return _ColumnChunk(
        start=start,
        end=start + metadata.total_compressed_size,
        next_page=start,
        holds_bytes=metadata.physical_type == "BYTE_ARRAY",
    )


def _parse_page_header(data: memoryview) -> _PageHeader | None:
    """Return the header that `data` starts with, or None if that is cut off or invalid."""
    try:
        numbers, header_size = decode_numbers(data, 0)
        page_type, decompressed_size, compressed_size = numbers[:3]
    except (IndexError, ValueError):
        return None
    if compressed_size < 0:
        return None
    return _PageHeader(
        is_dictionary=page_type == _DICTIONARY_PAGE,
        decompressed_size=decompressed_size,
        stored_size=header_size + compressed_size,
    )
