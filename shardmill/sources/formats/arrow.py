"""Read Arrow streams and files, a record batch at a time.

pyarrow decompresses a batch whole, whatever its size. So each *message*, which holds a schema, a dictionary or a batch,
is measured here before pyarrow gets it.
"""

import struct
from collections.abc import Iterator

import pyarrow as pa

from shardmill.options.budget import BATCH_COPIES
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import ChunkFile, Dialect, SourceBytes
from shardmill.sources.formats.arrow_metadata import Footer, MessagePlace, body_size, decompressed_size, parse_footer
from shardmill.sources.formats.columnar import ColumnSelection, damage_reported
from shardmill.storage.location import RandomAccessFile

_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
# A message starts with this marker, which old writers left out, and then with the size of its metadata in four bytes.
_CONTINUATION = b"\xff\xff\xff\xff"
# A file ends with the size of its footer in four bytes, and then with "ARROW1".
_TRAILER_SIZE = 10


def read_arrow_stream(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield the records of a whole file, which may be several streams end to end."""
    with damage_reported(content.url, "Arrow"):
        file = ChunkFile(content.decompressed(content.chunks(), dialect.compression))
        row = 1
        while not file.at_end():
            reader = pa.ipc.open_stream(ChunkFile(_measured_stream(content, file)), options=_OPTIONS)
            selection = ColumnSelection(content, request, reader.schema)
            for batch in reader:
                yield from selection.records(batch, unit="row", first_position=row)
                row += batch.num_rows


def _measured_stream(content: SourceBytes, file: ChunkFile) -> Iterator[bytes]:
    """Yield one stream's bytes in the pieces that pyarrow asks for, and refuse any that is too large."""
    while prefix := file.read(4):
        if prefix == _CONTINUATION:
            prefix += file.read(4)
        yield prefix
        (metadata_size,) = struct.unpack("<I", prefix[4:] or prefix)
        if metadata_size == 0:  # That marks the end of a stream.
            return
        _check_fits(content, stored=metadata_size)
        metadata = file.read(metadata_size)
        yield metadata

        stored = body_size(metadata)
        _check_fits(content, stored=stored)
        body = file.read(stored)
        if len(body) == stored:  # Otherwise it is cut off, and pyarrow will say so.
            _check_fits(content, stored=stored, decompressed=decompressed_size(metadata, body))
        yield body


def read_arrow_file(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield the records of the same share of the file's batches as [start, end) is of its bytes."""
    file = _ArrowFile(content, dialect.compression)
    with damage_reported(content.url, "Arrow"):
        reader = pa.ipc.open_file(RandomAccessFile(file.size, file.read), options=_OPTIONS)
        selection = ColumnSelection(content, request, reader.schema)
        footer = file.footer()
        # Dictionaries are held throughout.
        dictionary_bytes = sum(file.load(place) + place.body_size for place in footer.dictionaries)

        count = len(footer.batches)
        file_size = max(content.file.size, 1)
        first = count * start // file_size
        stop = count if end >= content.file.size else count * end // file_size
        for number in range(first, stop):
            place = footer.batches[number]
            decompressed = file.load(place)
            _check_fits(content, stored=place.body_size, decompressed=dictionary_bytes + decompressed)
            # The rows of earlier batches aren't known without reading them, so rows count from each batch's start.
            yield from selection.records(reader.get_batch(number), unit=f"batch {number + 1}, row", first_position=1)


class _ArrowFile:
    """The bytes of an Arrow file. The message that was measured last is held, so that pyarrow needn't fetch it."""

    def __init__(self, content: SourceBytes, compression: str | None) -> None:
        self._content = content
        self.size, self._fetch = content.random_access(compression)
        self._held = memoryview(b"")
        self._held_offset = 0

    def footer(self) -> Footer:
        end = self.size - _TRAILER_SIZE
        (footer_size,) = struct.unpack("<I", self._fetch(end, 4))
        return parse_footer(self._fetch(end - footer_size, footer_size))

    def load(self, place: MessagePlace) -> int:
        """Fetch and hold a message. Return its decompressed size, or 0 if it isn't compressed."""
        size = place.metadata_size + place.body_size
        if place.offset < 0 or size < 0 or place.offset + size > self.size:
            raise OSError("a batch lies outside the file")
        _check_fits(self._content, stored=place.body_size)
        message = memoryview(self._fetch(place.offset, size))
        self._held = message
        self._held_offset = place.offset
        prefix_size = 8 if message[:4] == _CONTINUATION else 4
        return decompressed_size(message[prefix_size : place.metadata_size], body=message[place.metadata_size :])

    def read(self, offset: int, size: int) -> bytes | memoryview:
        start = offset - self._held_offset
        if start >= 0 and start + size <= len(self._held):
            return self._held[start : start + size]
        return self._fetch(offset, size)


def _check_fits(content: SourceBytes, *, stored: int, decompressed: int = 0) -> None:
    content.check_fits(
        "a record batch",
        size=max(stored, decompressed),
        memory=BATCH_COPIES * (stored + decompressed),
        remedy="save it in smaller batches",
    )
