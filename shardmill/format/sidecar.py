"""Sidecars: the files of deduplication.

A sidecar is a row of *pieces*. Each piece is an array followed by its checksum, so it can be read alone, by range.
A *run* holds entries of two or more uint64 each, in 64 pieces: one for each value of a 6-bit digit of their first
number.
"""

import gzip
import hashlib
from collections.abc import Iterable
from itertools import accumulate, pairwise

import msgspec
import numpy as np
import xxhash

from shardmill.errors import DatasetError, MissingError
from shardmill.format import paths
from shardmill.format.arrays import Array
from shardmill.format.index import REPAIR, read_checked, store
from shardmill.format.receipt import Slice, StoredFile
from shardmill.format.writer import HashedUpload
from shardmill.storage import Location

DIGIT_BITS = 6
_CHECKSUM_BYTES = 8


class MissingSidecar(DatasetError):
    """A sidecar is gone. Another build may have finished with it and removed it."""


class SidecarWriter:
    """Streams pieces to a new sidecar, and says where each one went."""

    def __init__(self, root: Location, path: str) -> None:
        self._path = path
        self._upload = HashedUpload(root, path)

    def write(self, pieces: Iterable[Array]) -> Slice:
        edges = [self._upload.size]
        for piece in pieces:
            data = piece.tobytes()
            if data:  # An empty piece takes no room, not even a checksum's.
                self._upload.write(data + xxhash.xxh3_64_digest(data))
            edges.append(self._upload.size)
        return Slice(self._path, offset=edges[0], sizes=np.diff(edges).astype("<u4").tobytes())

    def write_run(self, entries: Array, depth: int) -> Slice:
        """Write entries as a run. `depth` chooses the digit that divides them, counting from the highest."""
        without_higher_digits = entries[:, 0] << (DIGIT_BITS * depth)
        digits = (without_higher_digits >> (64 - DIGIT_BITS)).astype(np.uint8)
        order = np.argsort(digits, kind="stable")
        ends = np.bincount(digits, minlength=2**DIGIT_BITS).cumsum()
        return self.write(entries.take(rows, axis=0) for rows in np.split(order, ends[:-1]))

    def commit(self) -> StoredFile:
        return self._upload.commit()

    def discard(self) -> None:
        self._upload.discard()


def piece_sizes(pieces: Slice) -> Array:
    return np.frombuffer(pieces.sizes, "<u4")


def narrowed(pieces: Slice, start: int, stop: int) -> Slice:
    """Return the slice that has only the pieces from `start` up to `stop`."""
    sizes = piece_sizes(pieces)
    return Slice(pieces.path, offset=pieces.offset + int(sizes[:start].sum()), sizes=sizes[start:stop].tobytes())


def read_slice(root: Location, pieces: Slice, dtype: str) -> Array:
    """Return the pieces as one array. They are fetched in one request, and each is checked."""
    location = paths.inside(root, pieces.path)
    sizes = [size for size in piece_sizes(pieces).tolist() if size]
    try:
        data = memoryview(location.read_range(pieces.offset, pieces.offset + sum(sizes)))
    except MissingError:
        raise MissingSidecar(f"{location} is missing. {REPAIR}") from None
    values = bytearray()
    for start, end in pairwise(accumulate(sizes, initial=0)):
        piece = data[start : end - _CHECKSUM_BYTES]
        if xxhash.xxh3_64_digest(piece) != data[end - _CHECKSUM_BYTES : end]:
            raise DatasetError(f"{location} is damaged: a checksum differs. {REPAIR}")
        values += piece
    return np.frombuffer(values, dtype)


def read_entries(root: Location, pieces: Slice, width: int = 2) -> Array:
    """Return the pieces of a run, or of a list of drops or sketches, with a row of `width` numbers for each entry."""
    return read_slice(root, pieces, "<u8").reshape(-1, width)


class ScannedShard(msgspec.Struct, gc=False):
    """One shard's share of a version's duplicates."""

    key: str  # its scan's key
    documents: int
    files: list[StoredFile]  # the files of its scan
    origins: StoredFile | None
    drops: list[Slice]  # In the order of the documents. `dedup/drops.py` says how a drop is packed.
    digest: int  # a hash of which documents are dropped, and as which kind of duplicate


class Duplicates(msgspec.Struct):
    """The outcome of comparing a version's scans."""

    key: str  # a hash of the scans that were compared
    shards: list[ScannedShard]
    files: list[StoredFile]  # the sidecars that hold the drops


def store_duplicates(root: Location, duplicates: Duplicates) -> StoredFile:
    data = gzip.compress(msgspec.json.encode(duplicates), compresslevel=1, mtime=0)
    return store(root, paths.curation_path(hashlib.sha256(data).hexdigest(), "json.gz"), data)


def read_duplicates(root: Location, file: StoredFile) -> Duplicates:
    return msgspec.json.decode(gzip.decompress(read_checked(root, file)), type=Duplicates)
