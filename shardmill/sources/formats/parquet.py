"""Parquet, read page by page, so that a huge row group needs no more memory than a small one."""

import pyarrow.parquet as pq

from shardmill.sources.columnar import Selection, damage_reported
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import CHUNK, Dialect, SourceBytes
from shardmill.text import KIB, MIB

_MOST_ROWS = 16384


def read_parquet(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """The row groups that start in [start, end)."""
    with damage_reported(content.url, "Parquet"):
        source = content.random_access(dialect.compression)
        footer = pq.ParquetFile(source, pre_buffer=False)
        selection = Selection(content.url, request, footer.schema_arrow)
        leaves = [
            index
            for index, leaf in enumerate(footer.reader.column_paths)
            if any(tuple(leaf[: len(path)]) == path for path in selection.paths.values())
        ]
        buffer = min(max(32 * MIB // max(len(leaves), 1), 64 * KIB), 4 * MIB)
        options = {"pre_buffer": False, "buffer_size": buffer, "page_checksum_verification": True}
        reader = pq.ParquetFile(source, metadata=footer.metadata, **options).reader
        row = 1
        for number in range(footer.num_row_groups):
            group = footer.metadata.row_group(number)
            offset = group.column(0).data_page_offset
            if group.num_rows and start <= offset and (offset < end or end >= content.file.size):
                size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
                most = min(max(CHUNK * group.num_rows // max(size, 1), 1), _MOST_ROWS)
                first = row
                # Dictionary encoding hides the true size of rows, so batches start small and adapt.
                for batch in reader.iter_batches(min(most, 16), [number], leaves, use_threads=False):
                    fitting = CHUNK * batch.num_rows // max(batch.nbytes, 1)
                    reader.set_batch_size(max(min(most, fitting, 16 * batch.num_rows), 1))
                    yield from selection.records(batch, "row", first)
                    first += batch.num_rows
            row += group.num_rows
