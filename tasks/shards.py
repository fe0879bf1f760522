"""Divide files into shards. A pure function of the listing, so any machine arrives at the same keys."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

import msgspec
import xxhash

from shardmill.format.receipt import SourceRange
from shardmill.sources.compression import SUFFIXES
from shardmill.sources.listing import SourceFile
from shardmill.sources.read import Piece

_EXPANSION = 4
"""About how much larger text is than its compressed form."""
_MOST_FILES = 4096


class Shard(msgspec.Struct, frozen=True):
    key: str
    split: str
    pieces: tuple[Piece, ...]

    @property
    def size(self) -> int:
        return sum(piece.end - piece.start for piece in self.pieces)

    @property
    def weight(self) -> float:
        return sum(weight(p.file) * (p.end - p.start) / max(p.file.size, 1) for p in self.pieces)

    @property
    def sources(self) -> list[SourceRange]:
        return [SourceRange(p.file.url, p.file.size, p.file.identity, p.start, p.end) for p in self.pieces]

    @property
    def label(self) -> str:
        first = self.pieces[0]
        if len(self.pieces) > 1:
            return f"{first.file.name} and {len(self.pieces) - 1:,} more"
        if self.size < first.file.size:
            parts = round(first.file.size / self.size)
            return f"{first.file.name}, part {round(first.start * parts / first.file.size) + 1} of {parts}"
        return first.file.name


def weight(file: SourceFile) -> int:
    """About how many bytes of records a file holds."""
    return file.size * (_EXPANSION if file.name.lower().endswith(SUFFIXES) else 1)


def plan_shards(
    sources: Iterable[list[SourceFile]], splittable: Mapping[str, str], recipe: str, shard_size: int
) -> list[Shard]:
    """`splittable` gives the format of each large file that can be read in ranges, by URL."""
    groups = (pieces for files in sources for pieces in _divide(files, splittable, shard_size))
    return [Shard(_key(recipe, pieces), pieces[0].file.split, tuple(pieces)) for pieces in groups]


def _divide(files: list[SourceFile], splittable: Mapping[str, str], shard_size: int) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    group_weight = 0
    for file in files:
        # Opening a file costs time too, so even an empty one weighs something.
        size = max(weight(file), shard_size // _MOST_FILES)
        alone = size >= shard_size // 8
        if group and (alone or file.split != group[0].file.split or group_weight + size > shard_size):
            yield group
            group, group_weight = [], 0
        if file.url in splittable:
            parts = -(-file.size // shard_size)
            edges = [file.size * part // parts for part in range(parts + 1)]
            yield from ([Piece(file, *span, needs_cuts=splittable[file.url] == "csv")] for span in pairwise(edges))
            continue
        group.append(Piece.whole(file))
        group_weight += size
        # The name decides where a group ends, so a new file disturbs only the group that it falls in.
        draw = xxhash.xxh3_64_intdigest(file.name.encode()) / 2**64
        if alone or draw < size / (shard_size / 4):
            yield group
            group, group_weight = [], 0
    if group:
        yield group


def _key(recipe: str, pieces: list[Piece]) -> str:
    # Nothing shows that a file with no identity is unchanged, so it gets a new key every time.
    ranges = [(p.file.url, p.file.size, p.file.identity or secrets.token_hex(8), p.start, p.end) for p in pieces]
    return hashlib.sha256(msgspec.json.encode([recipe, pieces[0].file.split, ranges])).hexdigest()[:32]
