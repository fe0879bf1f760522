"""Divide files into shards. These are pure functions, so any machine arrives at the same shards and keys."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

import msgspec
import xxhash

from shardmill.dedup.matchers import Verdicts
from shardmill.format.receipt import SourceRange
from shardmill.sources.files import COMPRESSED, SourceFile, partition_values
from shardmill.sources.read import FileRange

_EXPANSION = 4  # about how much larger text is than its compressed form
_MOST_FILES = 4096  # in a shard
_KEY_LENGTH = 32


class Shard(msgspec.Struct, frozen=True, gc=False):
    """The input of one task: a range of a large file, or some whole files of one split."""

    key: str
    """A hash of the recipe and the ranges. A stored receipt with this key shows that the shard is done."""
    ranges: tuple[FileRange, ...]
    token_limit: int | None = None
    """With --max-tokens, the most training tokens that it may give."""
    basis: str | None = None
    """A hash of all that decides the shard, except for its files' places and bytes."""
    verdicts: Verdicts | None = None
    """With --dedup, which of its documents to drop. That is known once all shards are scanned."""

    def limited(self, tokens: int) -> "Shard":
        """Return the start of this shard, for when only some of --max-tokens is left for it."""
        if tokens == self.token_limit:
            return self
        return Shard(derived_key(self.key, str(tokens)), self.ranges, token_limit=tokens, verdicts=self.verdicts)

    @property
    def split(self) -> str:
        """The split of its files. An archive among them may hold other splits too."""
        return self.ranges[0].file.split

    @property
    def may_hold_splits(self) -> bool:
        return any(span.file.may_hold_splits for span in self.ranges)

    @property
    def may_have_held_out(self) -> bool:
        """Whether held-out records may lie among its training ones. A scan has seen whether they do."""
        return self.may_hold_splits and (self.verdicts is None or self.verdicts.has_held_out)

    @property
    def size(self) -> int:
        return sum(span.size for span in self.ranges)

    @property
    def weight(self) -> float:
        """About how many bytes of records it holds."""
        return sum(weight(span.file) * span.size / max(span.file.size, 1) for span in self.ranges)

    @property
    def sources(self) -> list[SourceRange]:
        return [
            SourceRange(span.file.url, span.file.size, span.file.identity, span.start, span.end) for span in self.ranges
        ]

    @property
    def label(self) -> str:
        first = self.ranges[0]
        if len(self.ranges) > 1:
            return f"{first.file.name} and {len(self.ranges) - 1:,} more"
        if self.size < first.file.size:
            count = round(first.file.size / self.size)
            number = round(first.start * count / first.file.size) + 1
            return f"{first.file.name}, part {number} of {count}"
        return first.file.name


def weight(file: SourceFile) -> int:
    """Return about how many bytes of records a file holds."""
    is_compressed = file.name.lower().endswith(COMPRESSED)
    return file.size * _EXPANSION if is_compressed else file.size


def plan_shards(
    sources: Iterable[list[SourceFile]], cuttable: Mapping[str, str], recipe_hash: str, shard_size: int
) -> list[Shard]:
    """Divide each source's files. `cuttable` gives the format of each large file that can be read in ranges, by URL."""
    groups = (ranges for files in sources for ranges in _divide(files, cuttable, shard_size))
    return [new_shard(ranges, recipe_hash, shard_size) for ranges in groups]


def new_shard(ranges: list[FileRange], recipe_hash: str, shard_size: int) -> Shard:
    return Shard(_key(recipe_hash, ranges), tuple(ranges), basis=basis(ranges, recipe_hash, shard_size))


def derived_key(key: str, difference: str) -> str:
    """Return the key of a shard that is like the one with `key`, but for this difference."""
    return hashlib.sha256(f"{key} {difference}".encode()).hexdigest()[:_KEY_LENGTH]


def with_unique_keys(shards: list[Shard], kept: Mapping[str, Shard]) -> Iterator[Shard]:
    """Give another key to each new shard that has the key of a kept one.

    That happens when the kept shard now stands for a copy of its files, and the originals are listed too.
    """
    for shard in shards:
        while shard.key in kept and kept[shard.key] is not shard:
            shard = msgspec.structs.replace(shard, key=derived_key(shard.key, "again"))
        yield shard


def basis(ranges: list[FileRange], recipe_hash: str, shard_size: int) -> str:
    """Return a hash such that two shards that share it are equal if their bytes are, wherever their files lie."""
    files = [span.file for span in ranges]
    described = [
        (file.name, file.split, file.constants, file.exclusions, file.may_hold_splits, partition_values(file.url))
        for file in files
    ]
    hashed: list[object] = [recipe_hash, shard_size, described, *_card_keys(ranges)]
    details = [file.reading_details() for file in files]
    if any(details):
        hashed.append(details)
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(hashed))


def _card_keys(ranges: list[FileRange]) -> list[tuple[str, str]]:
    """Return each file's name and its card's settings, where those decide its records. Few files have any."""
    files = [span.file for span in ranges]
    return [(file.name, file.settings.key) for file in files if file.settings and file.settings.key]


def equal_ranges(start: int, end: int, shard_size: int) -> Iterator[tuple[int, int]]:
    """Cut a range into as few equal ones as fit `shard_size`."""
    size = end - start
    count = (size + shard_size - 1) // shard_size
    return pairwise(start + size * number // count for number in range(count + 1))


def _divide(files: list[SourceFile], cuttable: Mapping[str, str], shard_size: int) -> Iterator[list[FileRange]]:
    """Yield the ranges of each shard. Large files are cut, middling ones stand alone, and small ones are grouped."""
    group: list[FileRange] = []
    group_weight = 0
    for file in files:
        # Opening a file costs time too, so even an empty one weighs something.
        file_weight = max(weight(file), shard_size // _MOST_FILES)
        stands_alone = file_weight >= shard_size // 8
        if group and (stands_alone or file.split != group[0].file.split or group_weight + file_weight > shard_size):
            yield group
            group = []
            group_weight = 0
        if file.url in cuttable:
            for start, end in equal_ranges(0, file.size, shard_size):
                yield [FileRange(file, start, end, needs_cuts=cuttable[file.url] == "csv")]
            continue
        group.append(FileRange.whole(file))
        group_weight += file_weight
        if stands_alone or _ends_group(file, file_weight, shard_size):
            yield group
            group = []
            group_weight = 0
    if group:
        yield group


def _ends_group(file: SourceFile, file_weight: int, shard_size: int) -> bool:
    """Decide by a hash of the file's name, so that a new file disturbs only the group that it falls in.

    The chance grows with the file's weight, such that a group has a quarter of a shard's size on average.
    """
    draw = xxhash.xxh3_64_intdigest(file.name.encode()) / 2**64
    return draw < file_weight / (shard_size / 4)


def _key(recipe_hash: str, ranges: list[FileRange]) -> str:
    sources = []
    extras = []
    for span in ranges:
        file = span.file
        # Nothing shows that a file with no identity is unchanged, so it gets a new key every time.
        identity = file.identity or secrets.token_hex(8)
        sources.append((file.url, file.size, identity, span.start, span.end))
        extras.append((file.constants, file.exclusions, file.may_hold_splits))
    described: list[object] = [recipe_hash, ranges[0].file.split, sources]
    if any(any(extras_of_file) for extras_of_file in extras):
        described.append(extras)
    described += _card_keys(ranges)
    details = [(span.file.path, span.file.reading_details()) for span in ranges]
    if any(any(details_of_file) for details_of_file in details):
        described.append(details)
    return hashlib.sha256(msgspec.json.encode(described)).hexdigest()[:_KEY_LENGTH]
