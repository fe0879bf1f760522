"""Carry the latest version's shards over into a plan, so that a build costs only what is new.

A shard is kept, with its key, if its files still follow each other in the listing and hold the same bytes.
The rows are therefore in the order that a first build gives them, although shards may end elsewhere.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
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
from shardmill.tasks.plan.shards import Shard, basis, equal_parts, new_shard, weight

_SMALLEST_PIECE = 256  # of a shard's size: no group is ended early before it has this share


class _Built(NamedTuple):
    """What planning needs of a receipt."""

    key: str
    sources: list[SourceRange]
    basis: str | None
    source_digest: str | None


Chain = list[_Built]
"""Shards that share files, such as the parts of one. They are kept together or not at all."""


def digest_sources(ranges: Iterable[FileRange]) -> str | None:
    """A local file's times change with chmod or a copy, so its bytes have the last word. Stores give ETags."""
    digest = xxhash.xxh3_128()
    for span in ranges:
        if not (location := Location(span.file.url)).is_local:
            return None
        for at in range(span.start, span.end, CHUNK):
            digest.update(location.read_range(at, min(at + CHUNK, span.end)))
    return digest.hexdigest()


class EarlierShards:
    def __init__(
        self,
        receipts: Iterable[Receipt],
        recipe: str,
        shard_size: int,
        request: ReadRequest,
        open_file: Callable[[SourceFile], SourceBytes],
    ) -> None:
        self._recipe, self._shard_size, self._request, self._open = recipe, shard_size, request, open_file
        self._chains: list[Chain] = []
        self._sizes: dict[str, int] = {}
        for receipt in receipts:
            if receipt.sources[0].start == 0:
                self._chains.append([])
            self._chains[-1].append(_Built(receipt.key, receipt.sources, receipt.basis, receipt.source_digest))
            self._sizes.update((source.url, source.size) for source in receipt.sources)
        self._by_url = {chain[0].sources[0].url: chain for chain in self._chains}
        self._by_name: dict[int, dict[str, list[Chain]]] = {}  # for names of each depth
        self.kept: dict[str, Shard] = {}

    def carry_over(self, files: list[SourceFile]) -> Iterator[Shard | list[SourceFile]]:
        """One source in order: its shards that are settled, and between them the runs of files to divide."""
        at = run_start = 0
        while at < len(files) and self._chains:
            chain = self._chain_from(files[at])
            if chain and (shards := self._keep(chain, files, at)):
                yield from self._split(files[run_start:at])
                yield from shards
                at = run_start = at + _file_count(chain)
            else:
                at += 1
        yield from self._split(files[run_start:]) if self._chains else [files]

    def _chain_from(self, file: SourceFile) -> Chain | None:
        """The one that began with this file, or with one of its name before the corpus was moved."""
        if file.url in self._sizes:
            return self._by_url.get(file.url)
        if (depth := file.name.count("/")) not in self._by_name:
            self._by_name[depth] = self._group_by_name(depth)
        namesakes = self._by_name[depth].get(file.name)
        while namesakes and namesakes[-1][0].key in self.kept:
            namesakes.pop()
        return namesakes[-1] if namesakes else None

    def _group_by_name(self, depth: int) -> dict[str, list[Chain]]:
        found: dict[str, list[Chain]] = defaultdict(list)
        for url, chain in reversed(self._by_url.items()):  # the next to be used is the last
            found["/".join(url.split("/")[-1 - depth :])].append(chain)
        return found

    def _keep(self, chain: Chain, files: list[SourceFile], first: int) -> list[Shard]:
        last, last_at = chain[-1].sources[-1], first + _file_count(chain) - 1
        if chain[0].key in self.kept or last.end < last.size or last_at >= len(files):
            return []
        shards, at = [], first - 1
        for receipt in chain:
            ranges = []
            for source in receipt.sources:
                at += source.start == 0
                is_part = len(receipt.sources) == 1 and source.end - source.start < files[at].size
                ranges.append(FileRange(files[at], source.start, source.end, needs_cuts=is_part))
                has_grown = at == last_at and files[at].size > source.size
                if files[at].size != source.size and not has_grown:
                    return []
            if receipt.basis != basis(ranges, self._recipe, self._shard_size):
                return []
            shards.append(Shard(receipt.key, tuple(ranges), basis=receipt.basis))
        file = files[at]
        if (file.size > last.end and not self._goes_on_at(file, last.end)) or not all(map(_is_same, shards, chain)):
            return []
        self.kept |= {shard.key: shard for shard in shards}
        added = equal_parts(last.end, file.size, self._shard_size) if file.size > last.end else ()
        return shards + [new_shard([FileRange(file, *span)], self._recipe, self._shard_size) for span in added]

    def _goes_on_at(self, file: SourceFile, offset: int) -> bool:
        """Whether what follows an offset can't change how the bytes before it are read."""
        if offset <= HEAD or not Location(file.url).is_local:  # the head decides the format
            return False
        try:
            dialect = detect(content := self._open(file), self._request)
        except SourceError:
            return False
        is_lines = dialect.format in ("jsonl", "text") and can_cut(dialect, self._request)
        return is_lines and content.read(offset - 1, offset) == dialect.newline

    def _split(self, files: list[SourceFile]) -> Iterator[list[SourceFile]]:
        """End a group where something was added, so that the next addition there disturbs nothing."""
        start = size = 0
        for end, file in enumerate(files, 1):
            size += weight(file)
            before = self._sizes.get(file.url)
            is_last_new = before is None and end < len(files) and files[end].url in self._sizes
            has_grown = before is not None and file.size > before
            if end == len(files) or ((is_last_new or has_grown) and size >= self._shard_size // _SMALLEST_PIECE):
                yield files[start:end]
                start, size = end, 0


def _file_count(chain: Chain) -> int:
    return sum(source.start == 0 for receipt in chain for source in receipt.sources)


def _is_same(shard: Shard, receipt: _Built) -> bool:
    if shard.sources == receipt.sources and all(source.identity for source in receipt.sources):
        return True
    return receipt.source_digest is not None and receipt.source_digest == digest_sources(shard.ranges)
