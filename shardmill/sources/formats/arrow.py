"""Arrow streams and files, a record batch at a time. pyarrow decompresses a batch whole, so each is measured first."""

import struct
from collections.abc import Iterator

import pyarrow as pa

from shardmill.options.budget import BATCH_COPIES
from shardmill.sources.columnar import Selection, damage_reported
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import ChunkFile, Dialect, SourceBytes
from shardmill.storage.location import RandomAccessFile

_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_CONTINUATION = b"\xff\xff\xff\xff"
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


def read_arrow_stream(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    with damage_reported(content.url, "Arrow"):
        file, row = ChunkFile(content.decompressed(content.chunks(), dialect.compression)), 1
        while not file.at_end():  # streams may have been joined end to end
            reader = pa.ipc.open_stream(ChunkFile(_messages(content, file)), options=_OPTIONS)
            selection = Selection(content.url, request, reader.schema)
            for batch in reader:
                yield from selection.records(batch, "row", row)
                row += batch.num_rows


def _messages(content: SourceBytes, file: ChunkFile) -> Iterator[bytes]:
    """One stream's bytes, in the pieces that pyarrow asks for."""
    while prefix := file.read(4):
        length = file.read(4) if prefix == _CONTINUATION else b""
        yield prefix + length
        if not (size := struct.unpack("<I", length or prefix)[0]):
            return
        _check_fits(content, size)
        yield (metadata := file.read(size))
        _check_fits(content, size := _Table.root(metadata).number(3, "<q"))
        body = file.read(size)
        _check_fits(content, size, _decompressed_size(metadata, body) if len(body) == size else 0)
        yield body


def read_arrow_file(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """The same share of the file's batches as [start, end) is of its bytes."""
    size, read = content.random_access(dialect.compression)
    held_at, held = 0, memoryview(b"")

    def fetch(at: int, metadata_size: int, body_size: int) -> int:
        """Hold a message for pyarrow to read. Returns its size once decompressed."""
        nonlocal held_at, held
        if not 0 <= at <= at + metadata_size + body_size <= size:
            raise OSError("a batch lies outside the file")
        _check_fits(content, body_size)
        held_at, held = at, memoryview(read(at, metadata_size + body_size))
        return _decompressed_size(held[8 if held[:4] == _CONTINUATION else 4 : metadata_size], held[metadata_size:])

    def read_held(at: int, count: int) -> bytes | memoryview:
        is_held = held_at <= at and at + count <= held_at + len(held)
        return held[at - held_at : at - held_at + count] if is_held else read(at, count)

    with damage_reported(content.url, "Arrow"):
        reader = pa.ipc.open_file(RandomAccessFile(size, read_held), options=_OPTIONS)
        selection = Selection(content.url, request, reader.schema)
        (footer_size,) = struct.unpack("<I", read(size - 10, 4))
        footer = _Table.root(read(size - 10 - footer_size, footer_size))
        dictionaries = sum(fetch(*block) + block[2] for block in footer.structs(2, "<qi4xq"))
        blocks, stored = footer.structs(3, "<qi4xq"), max(content.file.size, 1)
        count = len(blocks)
        for number in range(count * start // stored, count if end >= content.file.size else count * end // stored):
            _check_fits(content, blocks[number][2], dictionaries + fetch(*blocks[number]))
            yield from selection.records(reader.get_batch(number), f"batch {number + 1}, row", 1)


def _check_fits(content: SourceBytes, stored: int, decompressed: int = 0) -> None:
    memory = BATCH_COPIES * (stored + decompressed)
    content.check_fits("a record batch", max(stored, decompressed), memory, "save it in smaller batches")


def _decompressed_size(metadata: bytes | memoryview, body: bytes | memoryview) -> int:
    """0 unless it is compressed. Then each buffer starts with its size. Field numbers are those of Message.fbs."""
    message = _Table.root(metadata)
    kind, batch = message.number(1, "<B"), message.table(2)
    batch = batch.table(1) if batch and kind == _DICTIONARY_BATCH else batch
    if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH) or batch is None or batch.table(3) is None:
        return 0
    return sum(max(struct.unpack_from("<q", body, at)[0], 0) for at, size in batch.structs(2, "<qq") if size)


class _Table:
    """As much of a FlatBuffers table as it takes to find those sizes, which pyarrow doesn't tell."""

    def __init__(self, data: bytes | memoryview, pointer: int) -> None:
        self._data, self._at = data, pointer + struct.unpack_from("<I", data, pointer)[0]

    @classmethod
    def root(cls, data: bytes | memoryview) -> "_Table":
        return cls(data, 0)

    def number(self, field: int, form: str) -> int:
        return int(struct.unpack_from(form, self._data, at)[0]) if (at := self._find(field)) else 0

    def table(self, field: int) -> "_Table | None":
        return _Table(self._data, at) if (at := self._find(field)) else None

    def structs(self, field: int, form: str) -> list[tuple[int, ...]]:
        if not (at := self._find(field)):
            return []
        at += self.number(field, "<I")
        size = struct.unpack_from("<I", self._data, at)[0] * struct.calcsize(form)
        return list(struct.iter_unpack(form, self._data[at + 4 : at + 4 + size]))

    def _find(self, field: int) -> int:
        """Where a field is, or 0 if it is absent."""
        fields = self._at - struct.unpack_from("<i", self._data, self._at)[0]
        (size,), entry = struct.unpack_from("<H", self._data, fields), 4 + 2 * field
        offset = struct.unpack_from("<H", self._data, fields + entry)[0] if entry < size else 0
        return int(offset and self._at + offset)
