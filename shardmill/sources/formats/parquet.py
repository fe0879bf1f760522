"""Read Parquet a few rows at a time, so that a huge row group needs no more memory than a small one.

Encodings hide the true size of rows: a dictionary's long value may be repeated in every row, at a few bits each.
So pyarrow is first asked for one row, and then for as many more at a time as have proved safe.
"""

import math
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import KIB, MIB
from shardmill.format.arrays import row_bytes
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import CHUNK, Dialect, SourceBytes
from shardmill.sources.formats.columnar import ColumnSelection, damage_reported
from shardmill.sources.formats.parquet_pages import DecodingSurge, PageMonitor
from shardmill.storage.location import RandomAccessFile

# These limit the rows that pyarrow decodes in one call.
_MOST_ROWS = 16384
_CAREFUL_ROWS = 64  # This is for where long rows may follow short ones.
_FASTEST_GROWTH = 16

# Each column has a read buffer of its own.
_ALL_BUFFERS = 32 * MIB
_SMALLEST_BUFFER = 64 * KIB
_LARGEST_BUFFER = 4 * MIB

# A dictionary is searched for its longest value only if it is small, and if that may allow far more rows at a time.
_LARGEST_SEARCHED_DICTIONARY = 4 * MIB
_GAIN_WORTH_A_SEARCH = 8


def read_parquet(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield the records of the row groups that start in [start, end)."""
    with damage_reported(content.url, "Parquet"):
        size, fetch = content.random_access(dialect.compression)
        pages = PageMonitor(content, size, fetch)
        source = RandomAccessFile(size, pages.read)
        footer = pq.ParquetFile(source, pre_buffer=False)
        selection = ColumnSelection(content, request, footer.schema_arrow)
        reader = _RowGroupReader(
            source,
            footer.metadata,
            leaves=_leaves_under(footer, selection.needed_paths),
            pages=pages,
            most_bytes=content.budget.decoded_batch,
        )

        # Offsets in a file that was compressed as a whole may lie past its stored size.
        stop = end if end < content.file.size else math.inf
        row = 1
        for number in range(footer.num_row_groups):
            group = footer.metadata.row_group(number)
            row_after_group = row + group.num_rows
            offset = group.column(0).data_page_offset
            if group.num_rows and start <= offset < stop:
                for batch in reader.read(number):
                    yield from selection.records(batch, unit="row", first_position=row)
                    row += batch.num_rows
                if row != row_after_group:
                    raise OSError(f"row group {number} has other rows than its footer counts")
            row = row_after_group


def _leaves_under(file: pq.ParquetFile, paths: Collection[tuple[str, ...]]) -> list[int]:
    """Return the numbers of the leaves of some columns or fields. Parquet stores a nested column as several."""
    leaves = []
    for number, leaf_path in enumerate(file.reader.column_paths):
        if any(tuple(leaf_path[:depth]) in paths for depth in range(1, len(leaf_path) + 1)):
            leaves.append(number)
    return leaves


class _RowGroupReader:
    """A reader of some `leaves` of a file, in batches of about a chunk. No batch may decode to over `most_bytes`."""

    def __init__(
        self,
        source: RandomAccessFile,
        metadata: pq.FileMetaData,
        *,
        leaves: list[int],
        pages: PageMonitor,
        most_bytes: int,
    ) -> None:
        self._source = source
        self._metadata = metadata
        self._leaves = leaves
        self._pages = pages
        self._most_bytes = most_bytes
        self._reader = self._open()

    def read(self, number: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a row group."""
        delivered = 0
        try:
            for batch in self._batches(number, most_rows=_MOST_ROWS, surge_bytes=2 * self._most_bytes):
                delivered += batch.num_rows
                yield batch
        except DecodingSurge:
            # pyarrow can't go on from there. So the row group is read again, a few rows at a time.
            to_skip = delivered
            for batch in self._batches(number, most_rows=_CAREFUL_ROWS, surge_bytes=math.inf):
                skipped = min(to_skip, batch.num_rows)
                to_skip -= skipped
                yield batch[skipped:]

    def _open(self, as_dictionaries: list[int] | None = None) -> pq.ParquetReader:
        even_share = _ALL_BUFFERS // max(len(self._leaves), 1)
        file = pq.ParquetFile(
            self._source,
            metadata=self._metadata,
            read_dictionary=as_dictionaries,
            pre_buffer=False,
            buffer_size=min(max(even_share, _SMALLEST_BUFFER), _LARGEST_BUFFER),
            page_checksum_verification=True,
        )
        return file.reader

    def _batches(self, number: int, *, most_rows: int, surge_bytes: float) -> Iterator[pa.RecordBatch]:
        group = self._metadata.row_group(number)
        chunks = [group.column(leaf) for leaf in self._leaves]
        most_rows = min(most_rows, _most_rows_by_footer(group, chunks))
        self._pages.watch(chunks, surge_bytes)

        safe_rows = None
        waiting = []
        waiting_bytes = 0
        for batch in self._reader.iter_batches(1, [number], self._leaves, use_threads=False):
            if safe_rows is None:  # The first row has brought the dictionaries.
                safe_rows = self._most_rows_by_dictionaries(number, chunks, wanted=most_rows)
            self._pages.recent_bytes = 0
            batch_bytes = max(batch.get_total_buffer_size(), 1)
            rows_in_a_chunk = CHUNK * batch.num_rows // batch_bytes
            next_rows = min(most_rows, safe_rows, rows_in_a_chunk, _FASTEST_GROWTH * batch.num_rows)
            self._reader.set_batch_size(max(next_rows, 1))

            waiting.append(batch)
            waiting_bytes += batch_bytes
            if waiting_bytes >= CHUNK // 2:
                yield pa.concat_batches(waiting) if len(waiting) > 1 else batch
                waiting = []
                waiting_bytes = 0
        if waiting:
            yield pa.concat_batches(waiting)

    def _most_rows_by_dictionaries(self, number: int, chunks: list[pq.ColumnChunkMetaData], wanted: int) -> int:
        """Return how many rows would fit even if each repeated the longest value of every dictionary."""
        # No value is longer than its whole dictionary.
        longest_row = self._pages.text_dictionary_bytes
        allows_too_few = longest_row * wanted > _GAIN_WORTH_A_SEARCH * self._most_bytes
        if allows_too_few and longest_row < _LARGEST_SEARCHED_DICTIONARY:
            exact = self._longest_dictionary_values(number, chunks)
            if exact is not None:
                longest_row = exact
        return max(self._most_bytes // max(longest_row, 1), 1)

    def _longest_dictionary_values(self, number: int, chunks: list[pq.ColumnChunkMetaData]) -> int | None:
        """Return the sum of each dictionary's longest value, or None if pyarrow doesn't give them all as such."""
        leaves = [
            leaf
            for leaf, chunk in zip(self._leaves, chunks, strict=True)
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
        ]
        reader = self._open(as_dictionaries=leaves)
        first_row = next(reader.iter_batches(1, [number], leaves, use_threads=False))
        if not first_row.columns or not all(map(pa.types.is_dictionary, first_row.schema.types)):
            return None
        return sum(int(row_bytes(column.dictionary).max(initial=0)) for column in first_row.columns)


def _most_rows_by_footer(group: pq.RowGroupMetaData, chunks: list[pq.ColumnChunkMetaData]) -> int:
    """Return the rows that make a chunk, if they are all of the mean size that the footer gives."""
    size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
    rows: int = min(max(CHUNK * group.num_rows // max(size, 1), 1), group.num_rows)
    if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in chunks):
        # In that encoding a value may repeat the one before it, at almost no stored size.
        return min(rows, _CAREFUL_ROWS)
    return rows
