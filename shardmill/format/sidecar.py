"""The files of deduplication. Each is a row of pieces: arrays that are read by range, each with a checksum."""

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
from shardmill.format.manifest import Manifest
from shardmill.format.receipt import Slice, StoredFile
from shardmill.format.writer import HashedUpload
from shardmill.storage import Location

DIGIT_BITS = 6  # a run has a piece for each value of one such digit of its entries' first number
_CHECKSUM = 8


class SidecarWriter:
    def __init__(self, root: Location, path: str) -> None:
        self._path, self._upload = path, HashedUpload(root, path)
        self.commit, self.discard = self._upload.commit, self._upload.discard

    def write(self, pieces: Iterable[Array]) -> Slice:
        edges = [self._upload.size]
        for piece in pieces:
            if data := piece.tobytes():
                self._upload.write(data + xxhash.xxh3_64_digest(data))
            edges.append(self._upload.size)
        return Slice(self._path, edges[0], np.diff(edges).astype("<u4").tobytes())

    def write_run(self, entries: Array, depth: int) -> Slice:
        """`depth` is the number of the digit, from the highest."""
        digits = (entries[:, 0] << DIGIT_BITS * depth >> 64 - DIGIT_BITS).astype(np.uint8)
        order, ends = np.argsort(digits, kind="stable"), np.bincount(digits, minlength=1 << DIGIT_BITS).cumsum()
        return self.write(entries.take(rows, axis=0) for rows in np.split(order, ends[:-1]))


def piece_sizes(part: Slice) -> Array:
    return np.frombuffer(part.sizes, "<u4")


def narrowed(part: Slice, start: int, stop: int) -> Slice:
    """Only these of its pieces."""
    sizes = piece_sizes(part)
    return Slice(part.path, part.offset + int(sizes[:start].sum()), sizes[start:stop].tobytes())


def read_slice(root: Location, part: Slice, dtype: str) -> Array:
    """Its pieces end to end, from one request."""
    location, edges = (
        paths.inside(root, part.path),
        list(accumulate(filter(None, piece_sizes(part).tolist()), initial=0)),
    )
    try:
        data = memoryview(location.read_range(part.offset, part.offset + edges[-1]))
    except MissingError:
        raise MissingSidecar(f"{location} is missing. {REPAIR}") from None
    pieces = [data[start : end - _CHECKSUM] for start, end in pairwise(edges)]
    if [xxhash.xxh3_64_digest(piece) for piece in pieces] != [data[end - _CHECKSUM : end] for end in edges[1:]]:
        raise DatasetError(f"{location} is damaged: a checksum differs. {REPAIR}")
    return np.frombuffer(bytearray().join(pieces), dtype)


class MissingSidecar(DatasetError):
    """Another build may have finished with it."""


class Verdicts(msgspec.Struct, frozen=True, gc=False):
    """What a build needs to know of one shard's scan."""

    scan_key: str
    marks: list[Slice]
    drops: list[Slice]


class ScannedShard(msgspec.Struct, gc=False):
    key: str  # of its scan
    documents: int
    files: list[StoredFile]  # its scan's
    origins: StoredFile | None
    drops: list[Slice]  # In order. A drop is twice its document's number, plus 1 if near, and then what it repeats.
    digest: int  # of the drops' first numbers


class Duplicates(msgspec.Struct):
    """The outcome of comparing a version's scans."""

    key: str  # of the scans
    shards: list[ScannedShard]
    files: list[StoredFile]  # that hold the drops


def store_duplicates(root: Location, duplicates: Duplicates) -> StoredFile:
    data = gzip.compress(msgspec.json.encode(duplicates), compresslevel=1, mtime=0)
    return store(root, paths.curation_path(hashlib.sha256(data).hexdigest(), "json.gz"), data)


def read_duplicates(root: Location, file: StoredFile) -> Duplicates:
    return msgspec.json.decode(gzip.decompress(read_checked(root, file)), type=Duplicates)


def curation_files(root: Location, manifest: Manifest) -> tuple[list[StoredFile], list[str]]:
    """The files of a version that no row of its index names, and the keys of its scans."""
    files = list(filter(None, [manifest.eval_index, manifest.duplicates]))
    if manifest.duplicates is None:
        return files, []
    duplicates = read_duplicates(root, manifest.duplicates)
    files += [*duplicates.files, *(file for shard in duplicates.shards for file in shard.files)]
    return files, [shard.key for shard in duplicates.shards]
