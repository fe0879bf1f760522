"""Write and read Parquet whose columns are all lists of int32, none null or empty.

pyarrow works out, counts and encodes two levels for every value, which takes as long as zstd does.
For such columns the levels follow from the row offsets. Field numbers are those of parquet.thrift.
"""

import zlib
from collections.abc import Callable

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from shardmill.format.arrays import Array, compact, offsets, to_numpy
from shardmill.format.thrift import Long, Struct, decode_numbers, encode, varint

CHUNKS_KEY = b"shardmill.chunks"
"""In the footer: each column chunk's checksum, by row group. It says that TokenColumn can read the file."""
_MAGIC = b"PAR1"
_PAGE_VALUES = 1 << 19
_ZEROS = bytes(2 * _PAGE_VALUES)
_INT32, _LIST, _ZSTD, _DATA_PAGE = 1, 3, 6, 0
_OPTIONAL, _REPEATED = 1, 2
_PLAIN, _RLE, _BYTE_STREAM_SPLIT = 0, 3, 9
_PRESENT = 3  # the definition level of a value that isn't null, in a list that isn't


class TokenWriter:
    """With the methods of pyarrow's ParquetWriter that shardmill uses. Each batch is a row group."""

    def __init__(self, write: Callable[[bytes], object], names: list[str], parquet_encoding: str) -> None:
        self._write, self._names = write, names
        self._page_encoding = _BYTE_STREAM_SPLIT if parquet_encoding == "split" else _PLAIN
        self._codec = pa.Codec("zstd", 1)
        self._groups: list[Struct] = []
        self._metadata: list[Struct] = []
        self._checksums: list[list[str]] = []
        self._chunk_hash = xxhash.xxh3_64()
        self._at = self._rows = 0
        self._put(_MAGIC)

    def write_batch(self, batch: pa.RecordBatch, row_group_size: int) -> None:
        assert row_group_size == batch.num_rows
        start = self._at
        chunks, sizes, checksums = zip(*(self._write_column(name, batch[name]) for name in self._names), strict=True)
        self._checksums.append(list(checksums))
        stored = Long(self._at - start)
        self._groups.append({1: list(chunks), 2: Long(sum(sizes)), 3: Long(batch.num_rows), 5: Long(start), 6: stored})
        self._rows += batch.num_rows

    def add_key_value_metadata(self, metadata: dict[bytes, bytes]) -> None:
        self._metadata += [{1: key, 2: value} for key, value in metadata.items()]

    def close(self) -> None:
        self.add_key_value_metadata({CHUNKS_KEY: msgspec.json.encode(self._checksums)})
        schema: list[Struct] = [{4: "schema", 5: len(self._names)}]
        for name in self._names:
            schema.append({3: _OPTIONAL, 4: name, 5: 1, 6: _LIST, 10: {_LIST: {}}})
            schema.append({3: _REPEATED, 4: "list", 5: 1})
            schema.append({1: _INT32, 3: _OPTIONAL, 4: "element"})
        footer = encode({1: 2, 2: schema, 3: Long(self._rows), 4: self._groups, 5: self._metadata, 6: "shardmill"})
        self._put(footer + len(footer).to_bytes(4, "little") + _MAGIC)

    def _write_column(self, name: str, column: pa.Array) -> tuple[Struct, int, str]:
        """The chunk's entry for the footer, its size before compression, and its checksum."""
        edges = offsets(column)
        values = column.values[edges[0] : edges[-1]]
        assert not column.null_count and not values.null_count and (edges[1:] > edges[:-1]).all()
        ids, firsts, start, size = to_numpy(values), edges[:-1] - edges[0], self._at, 0
        self._chunk_hash.reset()
        for at in range(0, len(ids), _PAGE_VALUES):
            low, high = firsts.searchsorted((at, at + _PAGE_VALUES))
            size += self._write_page(ids[at : at + _PAGE_VALUES], firsts[low:high] - at)
        details: Struct = {1: _INT32, 2: [_RLE, self._page_encoding], 3: [name, "list", "element"], 4: _ZSTD}
        details |= {5: Long(len(ids)), 6: Long(size), 7: Long(self._at - start), 9: Long(start)}
        return {2: Long(0), 3: details}, size, self._chunk_hash.hexdigest()

    def _write_page(self, ids: Array, firsts: Array) -> int:
        levels = _levels(len(ids), firsts)
        page = np.empty(len(levels) + ids.nbytes, np.uint8)
        page[: len(levels)] = np.frombuffer(levels, np.uint8)
        if self._page_encoding == _PLAIN:
            page[len(levels) :] = ids.view(np.uint8)
        else:
            _to_planes(ids.view(np.uint32), page[len(levels) :].reshape(4, -1))
        body = self._codec.compress(page, asbytes=True)
        crc = (zlib.crc32(body) ^ 1 << 31) - (1 << 31)  # as a signed number
        details: Struct = {1: len(ids), 2: self._page_encoding, 3: _RLE, 4: _RLE}
        header = encode({1: _DATA_PAGE, 2: len(page), 3: len(body), 4: crc, 5: details})
        self._put(header)
        self._put(body)
        return len(header) + len(page)

    def _put(self, data: bytes) -> None:
        self._write(data)
        self._chunk_hash.update(data)
        self._at += len(data)


class TokenColumn:
    """A column chunk that TokenWriter wrote.

    Each large NumPy call gives up the GIL, and getting it back from a training loop costs more than the call.
    So this makes few of them.
    """

    def __init__(self, chunk: memoryview, checksum: str) -> None:
        if xxhash.xxh3_64_hexdigest(chunk) != checksum:
            raise OSError("a column has the wrong checksum")
        self._pages: list[tuple[int, Array]] = []
        parts, at = [], 0
        while at < len(chunk):
            (_, size, stored, _, count, encoding, _, _), at = decode_numbers(chunk, at)
            page = np.frombuffer(pa.decompress(chunk[at : at + stored], size, "zstd"), np.uint8)
            data = page[size - 4 * count :]
            parts.append(compact(data.view(np.int32)) if encoding == _PLAIN else _from_planes(data.reshape(4, -1)))
            self._pages.append((count, page))
            at += stored
        self.values: Array = parts[0] if len(parts) == 1 else np.concatenate(parts)
        """The rows end to end, as uint16 if they fit."""

    def edges(self) -> Array:
        """Where each row starts, and where the last one ends."""
        firsts, total = [], 0
        for count, page in self._pages:
            firsts.append(_firsts(count, page) + total)
            total += count
        return np.concatenate([*firsts, [total]])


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


def _to_planes(ids: Array, planes: Array) -> None:
    """A shift and a narrowing cast are vectorised. A strided copy isn't."""
    used = max(-(-int(ids.max()).bit_length() // 8), 1)
    np.copyto(planes[0], ids, casting="unsafe")
    for plane in range(1, used):
        np.right_shift(ids, 8 * plane, out=planes[plane], casting="unsafe")
    planes[used:] = 0


def _from_planes(planes: Array) -> Array:
    top = next((top for top in (1, 2) if _ZEROS.startswith(planes[top + 1 :].data)), 3)
    ids: Array = np.left_shift(planes[top], 8, dtype=np.uint16 if top == 1 else np.int32)
    for plane in range(top - 1, 0, -1):
        ids |= planes[plane]
        ids <<= 8
    ids |= planes[0]
    return ids
