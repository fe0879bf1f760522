"""Carry the latest version's shards over into a plan, so that a build costs only what is new.

A shard is kept, with its key, if its files still follow each other in the listing and hold the same bytes.
The rows are therefore in the order that a first build gives them, although shards may end elsewhere.

A local file whose times have changed may still hold the same bytes. Finding that out means reading it, which is work
for the workers. So such a shard is kept for now, as *unconfirmed*, and `compare_sources.py` has the last word.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from shardmill.errors import SourceError
from shardmill.format.receipt import Receipt, SourceRange
from shardmill.sources.columns import ReadRequest
from shardmill.sources.content import CHUNK, HEAD, SourceBytes
from shardmill.sources.detect import detect
from shardmill.sources.files import SourceFile
from shardmill.sources.read import FileRange, can_cut
from shardmill.storage import Location
from shardmill.tasks.plan.shards import Shard, basis, equal_ranges, new_shard, weight

_SMALLEST_GROUP = 256
"""A group of files is not ended early until it has one part in this many of a shard's size."""

SourceDigests = Mapping[tuple[SourceRange, ...], str | None]
"""What `digest_sources` has given, by the ranges that it read."""


class _BuiltShard(NamedTuple):
    """What planning needs of a receipt."""

    key: str
    sources: list[SourceRange]
    basis: str | None
    source_digest: str | None


@dataclass(slots=True)
class _Chain:
    """Built shards that share a file, as the ranges of a large one do. They are kept together or not at all.

    Most chains have a single shard.
    """

    shards: list[_BuiltShard] = field(default_factory=list)

    @property
    def key(self) -> str:
        return self.shards[0].key

    @property
    def first_url(self) -> str:
        return self.shards[0].sources[0].url

    @property
    def last_range(self) -> SourceRange:
        return self.shards[-1].sources[-1]

    @property
    def file_count(self) -> int:
        return sum(source.start == 0 for shard in self.shards for source in shard.sources)


def digest_sources(ranges: Iterable[FileRange]) -> str | None:
    """Return a hash of the bytes of local ranges, or None for remote ones.

    A local file's times change with chmod or a copy, so its bytes have the last word. Object stores give ETags.
    """
    digest = xxhash.xxh3_128()
    for span in ranges:
        location = Location(span.file.url)
        if not location.is_local:
            return None
        for start in range(span.start, span.end, CHUNK):
            digest.update(location.read_range(start, min(start + CHUNK, span.end)))
    return digest.hexdigest()


class EarlierShards:
    """The latest version's shards. Call `carry_over` with the files of each source in turn."""

    def __init__(
        self,
        receipts: Iterable[Receipt],
        *,
        recipe_hash: str,
        shard_size: int,
        cuts_csv: bool,
        request: ReadRequest,
        open_file: Callable[[SourceFile], SourceBytes],
        digests: SourceDigests,
    ) -> None:
        self._recipe_hash = recipe_hash
        self._shard_size = shard_size
        self._cuts_csv = cuts_csv
        self._request = request
        self._open_file = open_file
        self._digests = digests
        self._earlier_sizes: dict[str, int] = {}  # by URL
        chains: list[_Chain] = []
        for receipt in receipts:
            if receipt.sources[0].start == 0:
                chains.append(_Chain())
            chains[-1].shards.append(_BuiltShard(receipt.key, receipt.sources, receipt.basis, receipt.source_digest))
            self._earlier_sizes.update((source.url, source.size) for source in receipt.sources)
        self._chains_by_url = {chain.first_url: chain for chain in chains}
        self._chains_by_name: dict[int, dict[str, list[_Chain]]] = {}  # by the number of folders in the name
        self.kept: dict[str, Shard] = {}  # by key
        self.unconfirmed: list[Shard] = []  # those of them whose bytes have yet to be compared

    def carry_over(self, files: list[SourceFile]) -> Iterator[Shard | list[SourceFile]]:
        """Yield one source in order: the shards that are settled, and between them the files still to be divided."""
        if not self._chains_by_url:
            yield files
            return
        undivided: list[SourceFile] = []
        position = 0
        while position < len(files):
            chain = self._chain_starting_with(files[position])
            shards = self._keep(chain, files[position : position + chain.file_count]) if chain else []
            if chain and shards:
                yield from self._in_stretches(undivided)
                yield from shards
                undivided = []
                position += chain.file_count
            else:
                undivided.append(files[position])
                position += 1
        yield from self._in_stretches(undivided)

    def _chain_starting_with(self, file: SourceFile) -> _Chain | None:
        """Return the chain that began with this file, or with one of its name before the corpus was moved."""
        if file.url in self._earlier_sizes:
            return self._chains_by_url.get(file.url)
        depth = file.name.count("/")
        if depth not in self._chains_by_name:
            self._chains_by_name[depth] = self._group_by_name(depth)
        namesakes = self._chains_by_name[depth].get(file.name)
        while namesakes and namesakes[-1].key in self.kept:
            namesakes.pop()
        return namesakes[-1] if namesakes else None

    def _group_by_name(self, depth: int) -> dict[str, list[_Chain]]:
        """Group the chains by their first file's name, with `depth` folders. Each list has its earliest chain last."""
        groups: dict[str, list[_Chain]] = defaultdict(list)
        for url, chain in reversed(self._chains_by_url.items()):
            name = "/".join(url.split("/")[-1 - depth :])
            groups[name].append(chain)
        return groups

    def _keep(self, chain: _Chain, files: list[SourceFile]) -> list[Shard]:
        """Return a chain's shards if these files still hold them, with new shards for what the last file has gained."""
        last_range = chain.last_range
        reached_the_end = last_range.end == last_range.size  # With --max-tokens it may not have.
        if chain.key in self.kept or not reached_the_end or len(files) < chain.file_count:
            return []
        shards = self._lay_over(chain, files)
        if not shards:
            return []
        last_file = files[-1]
        has_grown = last_file.size > last_range.end
        if has_grown and not self._can_go_on_at(last_file, last_range.end):
            return []
        touched = [
            (shard, built) for shard, built in zip(shards, chain.shards, strict=True) if _is_touched(shard, built)
        ]
        if not all(self._may_have_same_bytes(shard, built) for shard, built in touched):
            return []

        self.unconfirmed += [shard for shard, _ in touched if tuple(shard.sources) not in self._digests]
        self.kept.update((shard.key, shard) for shard in shards)
        if has_grown:
            for start, end in equal_ranges(last_range.end, last_file.size, self._shard_size):
                shards.append(new_shard([FileRange(last_file, start, end)], self._recipe_hash, self._shard_size))
        return shards

    def _lay_over(self, chain: _Chain, files: list[SourceFile]) -> list[Shard]:
        """Return the chain's shards with these files in the place of theirs, or none if the files don't fit them."""
        shards = []
        next_files = iter(files)
        for built in chain.shards:
            ranges = []
            for source in built.sources:
                if source.start == 0:
                    file = next(next_files)
                is_grown_last_file = file is files[-1] and file.size > source.size
                if file.size != source.size and not is_grown_last_file:
                    return []
                is_range_of_file = len(built.sources) == 1 and source.end - source.start < file.size
                may_be_csv_range = is_range_of_file and self._cuts_csv  # A receipt doesn't tell the file's format.
                ranges.append(FileRange(file, source.start, source.end, needs_cuts=may_be_csv_range))
            if built.basis != basis(ranges, self._recipe_hash, self._shard_size):
                return []
            shards.append(Shard(built.key, tuple(ranges), basis=built.basis))
        return shards

    def _may_have_same_bytes(self, shard: Shard, built: _BuiltShard) -> bool:
        if built.source_digest is None or not all(Location(span.file.url).is_local for span in shard.ranges):
            return False
        return self._digests.get(tuple(shard.sources), built.source_digest) == built.source_digest

    def _can_go_on_at(self, file: SourceFile, offset: int) -> bool:
        """Return whether a record starts at this offset, and what follows can't change how the rest is read."""
        if offset <= HEAD or not Location(file.url).is_local:  # A file's head decides its format.
            return False
        try:
            content = self._open_file(file)
            dialect = detect(content, self._request)
        except SourceError:
            return False
        is_by_line = dialect.format in ("jsonl", "text") and can_cut(dialect, self._request)
        return is_by_line and content.read(offset - 1, offset) == dialect.newline

    def _in_stretches(self, files: list[SourceFile]) -> Iterator[list[SourceFile]]:
        """Yield the files in stretches that end where something was added.

        No shard spans two stretches, so the next addition in such a place disturbs nothing.
        """
        stretch: list[SourceFile] = []
        stretch_weight = 0
        for file, next_file in zip(files, [*files[1:], None], strict=False):
            stretch.append(file)
            stretch_weight += weight(file)
            is_large_enough = stretch_weight >= self._shard_size // _SMALLEST_GROUP
            if next_file is None or (is_large_enough and self._ends_an_addition(file, next_file)):
                yield stretch
                stretch = []
                stretch_weight = 0

    def _ends_an_addition(self, file: SourceFile, next_file: SourceFile) -> bool:
        earlier_size = self._earlier_sizes.get(file.url)
        if earlier_size is None:
            return next_file.url in self._earlier_sizes
        return file.size > earlier_size


def _is_touched(shard: Shard, built: _BuiltShard) -> bool:
    """Return whether the listing fails to show that a shard's files are those that it was built from."""
    return shard.sources != built.sources or not all(source.identity for source in built.sources)
