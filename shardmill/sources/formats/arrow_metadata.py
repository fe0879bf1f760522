"""The sizes and places that Arrow's metadata records, and that pyarrow doesn't tell before it reads a batch.

The metadata is in FlatBuffers. The numbers of fields are those of Message.fbs and File.fbs in Arrow's format.
"""

import struct
from typing import NamedTuple

Bytes = bytes | memoryview

_MESSAGE_HEADER_TYPE = 1
_MESSAGE_HEADER = 2
_MESSAGE_BODY_LENGTH = 3
_DICTIONARY_BATCH_DATA = 1
_RECORD_BATCH_BUFFERS = 2
_RECORD_BATCH_COMPRESSION = 3
_FOOTER_DICTIONARIES = 2
_FOOTER_RECORD_BATCHES = 3

# These are two values of a message's header type.
_IS_DICTIONARY_BATCH = 2
_IS_RECORD_BATCH = 3


class MessagePlace(NamedTuple):
    """Where a message lies in an Arrow file. Its metadata comes first, and then its body."""

    offset: int
    metadata_size: int
    body_size: int


class Footer(NamedTuple):
    """Where the messages of an Arrow file lie, as the end of the file lists them."""

    dictionaries: list[MessagePlace]
    batches: list[MessagePlace]


def parse_footer(data: Bytes) -> Footer:
    footer = _Table(data, 0)

    def places(field: int) -> list[MessagePlace]:
        return [MessagePlace(*block) for block in footer.structs(field, "<qi4xq")]

    return Footer(dictionaries=places(_FOOTER_DICTIONARIES), batches=places(_FOOTER_RECORD_BATCHES))


def body_size(metadata: Bytes) -> int:
    """Return the stored size of the body that follows a message's metadata."""
    return _Table(metadata, 0).number(_MESSAGE_BODY_LENGTH, "<q")


def decompressed_size(metadata: Bytes, body: Bytes) -> int:
    """Return the size of a message's body once it is decompressed, or 0 if it isn't compressed."""
    message = _Table(metadata, 0)
    header_type = message.number(_MESSAGE_HEADER_TYPE, "<B")
    if header_type not in (_IS_DICTIONARY_BATCH, _IS_RECORD_BATCH):
        return 0
    batch = message.table(_MESSAGE_HEADER)
    if batch is not None and header_type == _IS_DICTIONARY_BATCH:
        batch = batch.table(_DICTIONARY_BATCH_DATA)
    if batch is None or batch.table(_RECORD_BATCH_COMPRESSION) is None:
        return 0
    # Each buffer starts with its decompressed size, or with -1 if it was left as it was.
    buffers = batch.structs(_RECORD_BATCH_BUFFERS, "<qq")
    return sum(max(_unpack("<q", body, offset), 0) for offset, stored_size in buffers if stored_size)


class _Table:
    """The FlatBuffers table that the offset at `pointer` leads to. A `form` is a format of the `struct` module."""

    def __init__(self, data: Bytes, pointer: int) -> None:
        self._data = data
        self._start = self._follow(pointer)

    def number(self, field: int, form: str) -> int:
        position = self._find(field)
        return 0 if position is None else _unpack(form, self._data, position)

    def table(self, field: int) -> "_Table | None":
        position = self._find(field)
        return None if position is None else _Table(self._data, position)

    def structs(self, field: int, form: str) -> list[tuple[int, ...]]:
        position = self._find(field)
        if position is None:
            return []
        # A vector is its length, in four bytes, and then its items.
        vector = self._follow(position)
        start = vector + 4
        size = _unpack("<I", self._data, vector) * struct.calcsize(form)
        return list(struct.iter_unpack(form, self._data[start : start + size]))

    def _follow(self, pointer: int) -> int:
        return pointer + _unpack("<I", self._data, pointer)

    def _find(self, field: int) -> int | None:
        """Return where a field is, or None if it is absent."""
        # A table starts with the way back to its vtable. That has its own size, the table's size, and then the offset
        # of each field, all in two bytes each.
        vtable = self._start - _unpack("<i", self._data, self._start)
        entry = 4 + 2 * field
        if entry >= _unpack("<H", self._data, vtable):
            return None
        offset = _unpack("<H", self._data, vtable + entry)
        return self._start + offset if offset else None


def _unpack(form: str, data: Bytes, position: int) -> int:
    (number,) = struct.unpack_from(form, data, position)
    return int(number)
