"""Write and read Parquet files whose columns are all lists of int32 or of booleans, none of them null or empty.

Parquet gives every value of a list two *levels*: a repetition level, which says whether it starts a row, and a
definition level, which says whether it is null. pyarrow works out, counts and encodes both for every value, which takes
as long as zstd does. For our columns the levels follow from the row offsets, so this module makes the pages itself.

A file is a series of row groups, and then a footer. A row group has a *column chunk* for each column, which is a series
of pages. A page has a header, and a compressed body of levels and values. With the encoding BYTE_STREAM_SPLIT, the
values are stored as four *byte planes*: first the lowest byte of every value, then the next byte of every value, and so
on. The numbers of the fields and the constants are those of parquet.thrift.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from shardmill.format.arrays import Array, compact, offsets, to_numpy
from shardmill.format.thrift import Long, Struct, decode_numbers, encode, varint

CHUNKS_KEY = b"shardmill.chunks"
"""The footer has each column chunk's checksum under this key, by row group. TokenColumn can read a file that has it.

A file with booleans lacks the key, since a reader would take them for ids.
"""

_MAGIC = b"PAR1"
_PAGE_VALUES = 1 << 19
_VALUE_BYTES = 4
_LENGTH_BYTES = 4  # The footer and each kind of level are stored with their length.
_ZSTD_LEVEL = 1
_TWO_ZERO_PLANES = bytes(2 * _PAGE_VALUES)
_NO_ROW_STARTS = 0xFF  # This is a byte of repetition levels in which no row starts.
_PRESENT = 3  # This is the definition level of a value that isn't null, in a list that isn't null.

_FORMAT_VERSION = 2
_TYPE_BOOLEAN = 0
_TYPE_INT32 = 1
_TYPE_LIST = 3  # This is both the converted type and the field of logicalType that says LIST.
_OPTIONAL = 1
_REPEATED = 2
_CODEC_ZSTD = 6
_DATA_PAGE = 0
_PLAIN = 0
_RLE = 3
_BYTE_STREAM_SPLIT = 9


class _WrittenChunk(NamedTuple):
    footer_entry: Struct
    uncompressed_size: int
    checksum: str


class TokenWriter:
    """Writes one Parquet file to the function `write`, with each batch as a row group.

    It has those methods of pyarrow's ParquetWriter that shardmill uses, so that either can write a data file.
    """

    def __init__(self, write: Callable[[bytes], object], schema: pa.Schema, parquet_encoding: str) -> None:
        self._write = write
        self._types = {
            column.name: _TYPE_BOOLEAN if column.type.value_type == pa.bool_() else _TYPE_INT32 for column in schema
        }
        self._encoding_of_ids = _BYTE_STREAM_SPLIT if parquet_encoding == "split" else _PLAIN
        self._codec = pa.Codec("zstd", _ZSTD_LEVEL)
        self._row_groups: list[Struct] = []
        self._metadata: list[Struct] = []
        self._checksums: list[list[str]] = []
        self._chunk_hash = xxhash.xxh3_64()
        self._position = 0
        self._rows = 0
        self._append(_MAGIC)

    def write_batch(self, batch: pa.RecordBatch, row_group_size: int) -> None:
        assert row_group_size == batch.num_rows
        start = self._position
        chunks = [self._write_chunk(name, batch[name]) for name in self._types]
        row_group: Struct = {
            1: [chunk.footer_entry for chunk in chunks],  # columns
            2: Long(sum(chunk.uncompressed_size for chunk in chunks)),  # total_byte_size
            3: Long(batch.num_rows),  # num_rows
            5: Long(start),  # file_offset
            6: Long(self._position - start),  # total_compressed_size
        }
        self._row_groups.append(row_group)
        self._checksums.append([chunk.checksum for chunk in chunks])
        self._rows += batch.num_rows

    def add_key_value_metadata(self, metadata: dict[bytes, bytes]) -> None:
        for key, value in metadata.items():
            self._metadata.append({1: key, 2: value})

    def close(self) -> None:
        if _TYPE_BOOLEAN not in self._types.values():
            self.add_key_value_metadata({CHUNKS_KEY: msgspec.json.encode(self._checksums)})
        file_metadata: Struct = {
            1: _FORMAT_VERSION,  # version
            2: _schema(self._types),  # schema
            3: Long(self._rows),  # num_rows
            4: self._row_groups,  # row_groups
            5: self._metadata,  # key_value_metadata
            6: "shardmill",  # created_by
        }
        footer = encode(file_metadata)
        self._append(footer + _length_of(footer) + _MAGIC)

    def _write_chunk(self, name: str, column: pa.Array) -> _WrittenChunk:
        edges = offsets(column)
        flat = column.values[edges[0] : edges[-1]]
        assert not column.null_count and not flat.null_count
        assert (edges[1:] > edges[:-1]).all()
        values = to_numpy(flat)
        encoding = _PLAIN if self._types[name] == _TYPE_BOOLEAN else self._encoding_of_ids
        row_starts = edges[:-1] - edges[0]

        start = self._position
        uncompressed_size = 0
        self._chunk_hash.reset()
        for page_start in range(0, len(values), _PAGE_VALUES):
            page_stop = page_start + _PAGE_VALUES
            first_row, stop_row = row_starts.searchsorted((page_start, page_stop))
            starts_in_page = row_starts[first_row:stop_row] - page_start
            uncompressed_size += self._write_page(values[page_start:page_stop], starts_in_page, encoding)

        column_metadata: Struct = {
            1: self._types[name],  # type
            2: [_RLE, encoding],  # encodings
            3: [name, "list", "element"],  # path_in_schema
            4: _CODEC_ZSTD,  # codec
            5: Long(len(values)),  # num_values
            6: Long(uncompressed_size),  # total_uncompressed_size
            7: Long(self._position - start),  # total_compressed_size
            9: Long(start),  # data_page_offset
        }
        column_chunk: Struct = {
            2: Long(0),  # file_offset, which is deprecated
            3: column_metadata,  # meta_data
        }
        return _WrittenChunk(column_chunk, uncompressed_size, self._chunk_hash.hexdigest())

    def _write_page(self, values: Array, row_starts: Array, encoding: int) -> int:
        """Write one page, and return its size before compression, header included."""
        body = _page_body(values, row_starts, encoding)
        compressed = self._codec.compress(body, asbytes=True)

        data_page_header: Struct = {
            1: len(values),  # num_values
            2: encoding,  # encoding
            3: _RLE,  # definition_level_encoding
            4: _RLE,  # repetition_level_encoding
        }
        page_header: Struct = {
            1: _DATA_PAGE,  # type
            2: len(body),  # uncompressed_page_size
            3: len(compressed),  # compressed_page_size
            4: _signed_crc32(compressed),  # crc
            5: data_page_header,  # data_page_header
        }
        header = encode(page_header)
        self._append(header)
        self._append(compressed)
        return len(header) + len(body)

    def _append(self, data: bytes) -> None:
        self._write(data)
        self._chunk_hash.update(data)
        self._position += len(data)


class _PageHeader(NamedTuple):
    """The numbers in the header of a page that TokenWriter wrote, in their order."""

    page_type: int
    uncompressed_size: int
    compressed_size: int
    crc: int
    value_count: int
    encoding: int
    definition_level_encoding: int
    repetition_level_encoding: int


class TokenColumn:
    """One column chunk that TokenWriter wrote, checked and decoded. `values` has its ids, and `edges()` its rows.

    Each large NumPy call gives up the GIL, and getting it back from a training loop costs more than the call.
    So this makes few of them.
    """

    def __init__(self, chunk: memoryview, checksum: str) -> None:
        if xxhash.xxh3_64_hexdigest(chunk) != checksum:
            raise OSError("a column has the wrong checksum")
        self._pages: list[tuple[_PageHeader, Array]] = []
        page_values = []
        position = 0
        while position < len(chunk):
            numbers, position = decode_numbers(chunk, position)
            header = _PageHeader._make(numbers)
            compressed = chunk[position : position + header.compressed_size]
            body = np.frombuffer(pa.decompress(compressed, header.uncompressed_size, "zstd"), np.uint8)
            page_values.append(_decode_values(header, body))
            self._pages.append((header, body))
            position += header.compressed_size
        self.values: Array = page_values[0] if len(page_values) == 1 else np.concatenate(page_values)
        """The values of all rows, end to end. They are uint16 if they fit."""

    def edges(self) -> Array:
        """Return where each row starts in `values`, and where the last one ends."""
        row_starts = []
        values_before = 0
        for header, body in self._pages:
            row_starts.append(_decode_row_starts(header.value_count, body) + values_before)
            values_before += header.value_count
        return np.concatenate([*row_starts, [values_before]])


def _schema(types: dict[str, int]) -> list[Struct]:
    """Return the schema's tree, depth first. A list takes three elements: the column, its repetition and its values."""
    # The fields are 1 type, 3 repetition_type, 4 name, 5 num_children, 6 converted_type and 10 logicalType.
    elements: list[Struct] = [{4: "schema", 5: len(types)}]
    for name, value_type in types.items():
        elements.append({3: _OPTIONAL, 4: name, 5: 1, 6: _TYPE_LIST, 10: {_TYPE_LIST: {}}})
        elements.append({3: _REPEATED, 4: "list", 5: 1})
        elements.append({1: value_type, 3: _OPTIONAL, 4: "element"})
    return elements


def _length_of(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES, "little")


def _signed_crc32(data: bytes) -> int:
    from isal import isal_zlib  # It is faster than zlib, but an install for reading alone lacks it.

    crc = isal_zlib.crc32(data)
    return crc if crc < 2**31 else crc - 2**32


def _page_body(values: Array, row_starts: Array, encoding: int) -> Array:
    """Return the bytes of a page before compression: its levels, and then its values."""
    levels = np.frombuffer(_encode_levels(len(values), row_starts), np.uint8)
    if values.dtype == np.bool_:
        return np.concatenate([levels, np.packbits(values, bitorder="little")])
    if encoding == _PLAIN:
        return np.concatenate([levels, values.view(np.uint8)])
    body = np.empty(len(levels) + values.nbytes, np.uint8)
    body[: len(levels)] = levels
    _split_into_planes(values.view(np.uint32), body[len(levels) :].reshape(_VALUE_BYTES, -1))
    return body


def _encode_levels(value_count: int, row_starts: Array) -> bytes:
    """Return the levels of a page.

    The repetition levels are one run of bits, with a 0 for each value that starts a row. The definition levels are all
    the same, and so are one run of a repeated value.
    """
    bits = np.full(_bytes_for_bits(value_count), _NO_ROW_STARTS, np.uint8)
    byte_numbers = row_starts >> 3
    bit_values = (1 << (row_starts & 7)).astype(np.uint8)
    np.subtract.at(bits, byte_numbers, bit_values)
    repetition = _bit_run_header(len(bits)) + bits.tobytes()
    definition = _repeated_run_header(value_count) + bytes([_PRESENT])
    return _length_of(repetition) + repetition + _length_of(definition) + definition


def _decode_row_starts(value_count: int, body: Array) -> Array:
    """Return the positions of the zero bits in a page's repetition levels."""
    size = _bytes_for_bits(value_count)
    start = _LENGTH_BYTES + len(_bit_run_header(size))
    bits = body[start : start + size]
    # Few bytes have a zero bit, so only those are unpacked.
    marked_bytes = np.flatnonzero(bits != _NO_ROW_STARTS)
    zero_bits = np.flatnonzero(np.unpackbits(~bits[marked_bytes], bitorder="little"))
    row_starts: Array = marked_bytes[zero_bits >> 3] * 8 + (zero_bits & 7)
    return row_starts


def _bytes_for_bits(count: int) -> int:
    return (count + 7) // 8


def _bit_run_header(size: int) -> bytes:
    """Return the header of `size` bytes of packed levels. An odd header says that the run is packed."""
    return varint(2 * size + 1)


def _repeated_run_header(count: int) -> bytes:
    """Return the header of a level that is repeated `count` times. An even header says that the run is a repeat."""
    return varint(2 * count)


def _decode_values(header: _PageHeader, body: Array) -> Array:
    data = body[header.uncompressed_size - _VALUE_BYTES * header.value_count :]
    if header.encoding == _PLAIN:
        return compact(data.view(np.int32))
    return _join_planes(data.reshape(_VALUE_BYTES, -1))


def _split_into_planes(ids: Array, planes: Array) -> None:
    """Fill in the byte planes. NumPy vectorises a shift and a narrowing cast, but not a strided copy."""
    used_planes = max(_bytes_for_bits(int(ids.max()).bit_length()), 1)
    np.copyto(planes[0], ids, casting="unsafe")
    for plane in range(1, used_planes):
        np.right_shift(ids, 8 * plane, out=planes[plane], casting="unsafe")
    planes[used_planes:] = 0


def _join_planes(planes: Array) -> Array:
    """Return the ids in the byte planes, as uint16 if they fit. High planes that are all zero are passed over."""
    used_planes = _count_used_planes(planes)
    dtype = np.uint16 if used_planes == 2 else np.int32
    ids: Array = np.left_shift(planes[used_planes - 1], 8, dtype=dtype)
    for plane in range(used_planes - 2, 0, -1):
        ids |= planes[plane]
        ids <<= 8
    ids |= planes[0]
    return ids


def _count_used_planes(planes: Array) -> int:
    """Return how many planes hold the ids, which is at least 2. Comparing bytes keeps the GIL, as NumPy would not."""
    for count in (2, 3):
        rest_is_zero = _TWO_ZERO_PLANES.startswith(planes[count:].data)
        if rest_is_zero:
            return count
    return _VALUE_BYTES
