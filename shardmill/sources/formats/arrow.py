"""Arrow streams and files, a record batch at a time."""

import pyarrow as pa

from shardmill.sources.columnar import Selection, damage_reported
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import ChunkFile, Dialect, SourceBytes

_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


def read_arrow_stream(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    with damage_reported(content.url, "Arrow"):
        chunks = content.decompressed(content.chunks(), dialect.compression)
        reader = pa.ipc.open_stream(ChunkFile(content, chunks), options=_OPTIONS)
        selection, row = Selection(content.url, request, reader.schema), 1
        for batch in reader:
            yield from selection.records(batch, "row", row)
            row += batch.num_rows


def read_arrow_file(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """The same share of the file's batches as [start, end) is of its bytes."""
    with damage_reported(content.url, "Arrow"):
        reader = pa.ipc.open_file(content.random_access(dialect.compression), options=_OPTIONS)
        selection = Selection(content.url, request, reader.schema)
        count, size = reader.num_record_batches, content.file.size
        for number in range(count * start // max(size, 1), count if end >= size else count * end // size):
            yield from selection.records(reader.get_batch(number), f"batch {number + 1}, row", 1)
