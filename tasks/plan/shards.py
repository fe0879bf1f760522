"""Divide files into shards. These are pure functions, so any machine arrives at the same keys."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

import msgspec
import xxhash

from shardmill.format.receipt import SourceRange
from shardmill.format.sidecar import Verdicts
from shardmill.sources.files import COMPRESSED, SourceFile, partition_values
from shardmill.sources.read import FileRange

_EXPANSION = 4  # about how much larger text is than its compressed form
_MOST_FILES = 4096


class Shard(msgspec.Struct, frozen=True, gc=False):
    key: str
    ranges: tuple[FileRange, ...]
    token_limit: int | None = None
    basis: str | None = None
    verdicts: Verdicts | None = None  # with --dedup, once all shards are scanned

    def limited(self, tokens: int) -> "Shard":
        """The start of this shard, where less than --max-tokens is left for it."""
        key = hashlib.sha256(f"{self.key} {tokens}".encode()).hexdigest()[:32]
        return self if tokens == self.token_limit else Shard(key, self.ranges, tokens, verdicts=self.verdicts)

    @property
    def size(self) -> int:
        return sum(r.end - r.start for r in self.ranges)

    @property
    def weight(self) -> float:
        return sum(weight(r.file) * (r.end - r.start) / max(r.file.size, 1) for r in self.ranges)

    @property
    def sources(self) -> list[SourceRange]:
        return [SourceRange(r.file.url, r.file.size, r.file.identity, r.start, r.end) for r in self.ranges]

    @property
    def label(self) -> str:
        first = self.ranges[0]
        if len(self.ranges) > 1:
            return f"{first.file.name} and {len(self.ranges) - 1:,} more"
        if self.size < first.file.size:
            parts = round(first.file.size / self.size)
            return f"{first.file.name}, part {round(first.start * parts / first.file.size) + 1} of {parts}"
        return first.file.name


def weight(file: SourceFile) -> int:
    """About how many bytes of records a file holds."""
    return file.size * (_EXPANSION if file.name.lower().endswith(COMPRESSED) else 1)


def plan_shards(
    sources: Iterable[list[SourceFile]], cuttable: Mapping[str, str], recipe: str, shard_size: int
) -> list[Shard]:
    """`cuttable` gives the format of each large file that can be read in ranges, by URL."""
    groups = (ranges for files in sources for ranges in _divide(files, cuttable, shard_size))
    return [new_shard(ranges, recipe, shard_size) for ranges in groups]


def new_shard(ranges: list[FileRange], recipe: str, shard_size: int) -> Shard:
    return Shard(_key(recipe, ranges), tuple(ranges), basis=basis(ranges, recipe, shard_size))


def with_unique_keys(shards: list[Shard], kept: Mapping[str, Shard]) -> Iterator[Shard]:
    """A kept shard's key may have gone to a copy of its files, and the originals would now get the same."""
    for shard in shards:
        while kept.get(shard.key, shard) is not shard:
            shard = msgspec.structs.replace(shard, key=hashlib.sha256(f"{shard.key} again".encode()).hexdigest()[:32])
        yield shard


def basis(ranges: list[FileRange], recipe: str, shard_size: int) -> str:
    """Shards with one basis are equal if their bytes are."""
    files = [
        (f.name, f.split, f.constants, f.exclusions, f.may_hold_splits, partition_values(f.url))
        for f in (span.file for span in ranges)
    ]
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode([recipe, shard_size, files]))


def equal_parts(start: int, end: int, shard_size: int) -> Iterator[tuple[int, int]]:
    parts = -(-(end - start) // shard_size)
    return pairwise(start + (end - start) * part // parts for part in range(parts + 1))


def _divide(files: list[SourceFile], cuttable: Mapping[str, str], shard_size: int) -> Iterator[list[FileRange]]:
    group: list[FileRange] = []
    group_weight = 0
    for file in files:
        # Opening a file costs time too, so even an empty one weighs something.
        size = max(weight(file), shard_size // _MOST_FILES)
        alone = size >= shard_size // 8
        if group and (alone or file.split != group[0].file.split or group_weight + size > shard_size):
            yield group
            group, group_weight = [], 0
        if file.url in cuttable:
            spans = equal_parts(0, file.size, shard_size)
            yield from ([FileRange(file, *span, needs_cuts=cuttable[file.url] == "csv")] for span in spans)
            continue
        group.append(FileRange.whole(file))
        group_weight += size
        # The name decides where a group ends, so a new file disturbs only the group that it falls in.
        draw = xxhash.xxh3_64_intdigest(file.name.encode()) / 2**64
        if alone or draw < size / (shard_size / 4):
            yield group
            group, group_weight = [], 0
    if group:
        yield group


def _key(recipe: str, ranges: list[FileRange]) -> str:
    # Nothing shows that a file with no identity is unchanged, so it gets a new key every time.
    sources = [(r.file.url, r.file.size, r.file.identity or secrets.token_hex(8), r.start, r.end) for r in ranges]
    extras = [(r.file.constants, r.file.exclusions, r.file.may_hold_splits) for r in ranges]
    described = [recipe, ranges[0].file.split, sources, *([extras] if any(map(any, extras)) else [])]
    return hashlib.sha256(msgspec.json.encode(described)).hexdigest()[:32]
