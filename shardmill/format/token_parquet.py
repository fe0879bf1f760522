"""Write and read Parquet whose columns are all lists of int32, none null or empty.

pyarrow works out, counts and encodes two levels for every value, which takes as long as zstd does.
For such columns the levels follow from the row offsets. Field numbers are those of parquet.thrift.
"""

import zlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, list_array, offsets, to_numpy
from shardmill.format.thrift import Long, Struct, decode_numbers, encode, varint

CREATED_BY = "shardmill"
"""In a footer, it says that `read_column` can read the file. A writer of other pages needs another name."""
_MAGIC = b"PAR1"
_PAGE_VALUES = 1 << 19
_INT32, _LIST, _ZSTD, _DATA_PAGE = 1, 3, 6, 0
_OPTIONAL, _REPEATED = 1, 2
_PLAIN, _RLE, _BYTE_STREAM_SPLIT = 0, 3, 9
_PRESENT = 3
"""The definition level of a value that isn't null, in a list that isn't."""


class TokenWriter:
    """With the methods of pyarrow's ParquetWriter that shardmill uses. Each batch is a row group."""

    def __init__(self, write: Callable[[bytes], object], names: list[str], *, split: bool) -> None:
        self._write, self._names = write, names
        self._encoding = _BYTE_STREAM_SPLIT if split else _PLAIN
        self._codec = pa.Codec("zstd", 1)
        self._groups: list[Struct] = []
        self._metadata: list[Struct] = []
        self._at = self._rows = 0
        self._put(_MAGIC)

    def write_batch(self, batch: pa.RecordBatch, row_group_size: int) -> None:
        assert row_group_size == batch.num_rows
        start = self._at
        chunks, sizes = zip(*(self._write_column(name, batch[name]) for name in self._names), strict=True)
        stored = Long(self._at - start)
        self._groups.append({1: list(chunks), 2: Long(sum(sizes)), 3: Long(batch.num_rows), 5: Long(start), 6: stored})
        self._rows += batch.num_rows

    def add_key_value_metadata(self, metadata: dict[bytes, bytes]) -> None:
        self._metadata += [{1: key, 2: value} for key, value in metadata.items()]

    def close(self) -> None:
        schema: list[Struct] = [{4: "schema", 5: len(self._names)}]
        for name in self._names:
            schema.append({3: _OPTIONAL, 4: name, 5: 1, 6: _LIST, 10: {_LIST: {}}})
            schema.append({3: _REPEATED, 4: "list", 5: 1})
            schema.append({1: _INT32, 3: _OPTIONAL, 4: "element"})
        footer = encode({1: 2, 2: schema, 3: Long(self._rows), 4: self._groups, 5: self._metadata, 6: CREATED_BY})
        self._put(footer + len(footer).to_bytes(4, "little") + _MAGIC)

    def _write_column(self, name: str, column: pa.Array) -> tuple[Struct, int]:
        """The chunk's entry for the footer, and its size before compression."""
        edges = offsets(column)
        values = column.values[edges[0] : edges[-1]]
        assert not column.null_count and not values.null_count and (edges[1:] > edges[:-1]).all()
        ids, firsts, start, size = to_numpy(values), edges[:-1] - edges[0], self._at, 0
        for at in range(0, len(ids), _PAGE_VALUES):
            low, high = firsts.searchsorted((at, at + _PAGE_VALUES))
            size += self._write_page(ids[at : at + _PAGE_VALUES], firsts[low:high] - at)
        details: Struct = {1: _INT32, 2: [_RLE, self._encoding], 3: [name, "list", "element"], 4: _ZSTD}
        details |= {5: Long(len(ids)), 6: Long(size), 7: Long(self._at - start), 9: Long(start)}
        return {2: Long(0), 3: details}, size

    def _write_page(self, ids: Array, firsts: Array) -> int:
        levels = _levels(len(ids), firsts)
        page = np.empty(len(levels) + ids.nbytes, np.uint8)
        page[: len(levels)] = np.frombuffer(levels, np.uint8)
        if self._encoding == _PLAIN:
            page[len(levels) :] = ids.view(np.uint8)
        else:
            _split_bytes(ids.view(np.uint32), page[len(levels) :].reshape(4, -1))
        body = self._codec.compress(page, asbytes=True)
        crc = (zlib.crc32(body) ^ 1 << 31) - (1 << 31)  # as a signed number
        details: Struct = {1: len(ids), 2: self._encoding, 3: _RLE, 4: _RLE}
        header = encode({1: _DATA_PAGE, 2: len(page), 3: len(body), 4: crc, 5: details})
        self._put(header)
        self._put(body)
        return len(header) + len(page)

    def _put(self, data: bytes) -> None:
        self._write(data)
        self._at += len(data)


def read_column(chunk: memoryview) -> pa.Array:
    """A column chunk that TokenWriter wrote. Damage raises OSError, or changes the values."""
    pages, firsts, count, at = [], [], 0, 0
    try:
        while at < len(chunk):
            (_, size, stored, _, values, encoding, _, _), at = decode_numbers(chunk, at)
            if not 0 < 4 * values < size < 5 * _PAGE_VALUES or stored <= 0:
                raise ValueError("a page has an impossible size")
            page = np.frombuffer(pa.decompress(chunk[at : at + stored], size, "zstd"), np.uint8)
            data = page[size - 4 * values :]
            pages.append(data.view(np.int32) if encoding == _PLAIN else _join_bytes(data.reshape(4, -1)))
            firsts.append(_firsts(values, page) + count)
            count, at = count + values, at + stored
        return list_array(np.concatenate([*firsts, [count]]), pages[0] if len(pages) == 1 else np.concatenate(pages))
    except (ValueError, IndexError) as error:
        raise OSError(str(error)) from error


def _levels(count: int, firsts: Array) -> bytes:
    """Repetition levels as one run of bits, 0 where a row starts. Then definition levels, all the same."""
    bits = np.full(-(-count // 8), 0xFF, np.uint8)
    np.subtract.at(bits, firsts >> 3, (1 << (firsts & 7)).astype(np.uint8))
    runs = (varint(len(bits) << 1 | 1) + bits.tobytes(), varint(count << 1) + bytes([_PRESENT]))
    return b"".join(len(run).to_bytes(4, "little") + run for run in runs)


def _firsts(count: int, levels: Array) -> Array:
    size = -(-count // 8)
    bits = levels[4 + len(varint(size << 1 | 1)) :][:size]
    marked = np.flatnonzero(bits != 0xFF)
    zeros = np.flatnonzero(np.unpackbits(~bits[marked], bitorder="little"))
    firsts: Array = marked[zeros >> 3] * 8 + (zeros & 7)
    return firsts


def _split_bytes(ids: Array, planes: Array) -> None:
    """A shift and a narrowing cast are vectorised. A strided copy isn't."""
    used = max(-(-int(ids.max()).bit_length() // 8), 1)
    np.copyto(planes[0], ids, casting="unsafe")
    for plane in range(1, used):
        np.right_shift(ids, 8 * plane, out=planes[plane], casting="unsafe")
    planes[used:] = 0


def _join_bytes(planes: Array) -> Array:
    top = 3 if planes[2:].max() else 1
    ids: Array = np.left_shift(planes[top], 8, dtype=np.uint32)
    for plane in range(top - 1, 0, -1):
        ids |= planes[plane]
        ids <<= 8
    ids |= planes[0]
    return ids.view(np.int32)
