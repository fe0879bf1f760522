"""Find the documents that a version dropped: an even sample of each reason, or all of them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import msgspec

from shardmill.common.threads import map_ahead
from shardmill.explore import OnProgress, no_progress
from shardmill.explore.originals import Original, OriginalFinder
from shardmill.explore.upstream import Upstreams
from shardmill.explore.version import Place, StoredShard, Version
from shardmill.format.dropped import EXAMPLES, Dropped, Evidence, read_all_dropped, read_examples
from shardmill.format.fates import KEPT, Fate, read_fates
from shardmill.format.funnel import with_transform
from shardmill.format.matched_items import MatchedItems, read_matched_items
from shardmill.format.origins import within_of
from shardmill.format.receipt import Receipt


@dataclass(frozen=True)
class Example:
    """A dropped document, with all that shows why."""

    dropped: Dropped
    place: Place
    original: Original | None = None  # for a duplicate, the document that it repeats
    test_item: str | None = None  # for a contaminated document, the item that it matches

    @property
    def evidence(self) -> Evidence:
        return self.dropped.evidence or Evidence()

    def as_json(self) -> dict[str, Any]:
        dropped = self.dropped
        fields: dict[str, Any] = {
            "stage": dropped.stage,
            "reason": dropped.reason,
            "file": self.place.file,
            "position": self.place.position,
            "content": dropped.content,
        }
        optional = {
            "url": dropped.url,
            "id": dropped.id,
            "columns": dropped.columns,
            "evidence": msgspec.to_builtins(self.evidence),
            "test_item": self.test_item,
            "repeats": self.original.as_json() if self.original else None,
        }
        return fields | {name: value for name, value in optional.items() if value}


Sampled = tuple[StoredShard, Dropped]


class DroppedFinder:
    """Reads what one version has stored of its drops."""

    def __init__(self, version: Version) -> None:
        self._version = version
        self._upstreams = Upstreams()
        self._originals = OriginalFinder(version, self._upstreams)

    def sample(self, fates: list[Fate], most: int = EXAMPLES) -> list[Sampled]:
        """Return up to `most` examples of each fate. Each shard gives its share, so few shards are read."""
        shards = [shard for shard in self._version.shards if shard.receipt.dropped]
        counts = [drop_counts(shard.receipt) for shard in shards]
        turns = {fate: _turns([count[fate] for count in counts], most) for fate in fates}
        needed = sorted({number for numbers in turns.values() for number in numbers})
        stored: dict[tuple[int, Fate], list[Dropped]] = {}
        for number, examples in zip(needed, map_ahead(self._read, (shards[n] for n in needed)), strict=True):
            for dropped in examples:
                fate = Fate(dropped.stage, dropped.reason)
                if len(stored.setdefault((number, fate), [])) < turns.get(fate, []).count(number):
                    stored[number, fate].append(dropped)
        return [
            (shards[number], stored[number, fate].pop(0))
            for fate, numbers in turns.items()
            for number in numbers
            if stored.get((number, fate))
        ]

    def explain(self, shard: StoredShard, dropped: Dropped) -> Example:
        """Return an example with what is known only of the whole version: its original, or its test item."""
        passage = dropped.evidence.passage if dropped.evidence else ""
        return Example(
            dropped,
            self._upstreams.raw_place(self._version, _place_of(shard, dropped)),
            original=self._originals.find(shard, dropped),
            test_item=self._matched_items.get(passage),
        )

    def stored_at(self, shard: StoredShard, place: Place) -> Example | None:
        """Return the dropped document from this place, if it is stored with its text."""
        if shard.receipt.all_dropped:
            documents: Iterator[Dropped] = read_all_dropped(self._version.root, shard.receipt.all_dropped)
        else:
            documents = iter(self._read(shard))
        return next((self.explain(shard, one) for one in documents if _place_of(shard, one)[:2] == place[:2]), None)

    def all(self, fates: list[Fate], on_progress: OnProgress = no_progress) -> Iterator[Example]:
        """Yield every document of these fates, shard by shard. Without --keep-dropped, each has only its origin."""
        root = self._version.root
        wanted = set(fates) - {KEPT}
        shards = [shard for shard in self._version.shards if shard.receipt.fates]
        files = [shard.receipt.all_dropped or shard.receipt.fates for shard in shards]
        sizes = [file.size for file in files if file]
        total = sum(sizes)
        for shard, file, done in zip(shards, files, accumulate(sizes), strict=True):
            assert file
            documents = read_all_dropped(root, file) if shard.receipt.all_dropped else self._without_texts(shard)
            for dropped in documents:
                if (dropped.stage, dropped.reason) not in wanted:
                    continue
                if shard.receipt.all_dropped:
                    yield self.explain(shard, dropped)
                else:
                    yield Example(dropped, self._upstreams.raw_place(self._version, _place_of(shard, dropped)))
            on_progress(done, total)

    def _without_texts(self, shard: StoredShard) -> Iterator[Dropped]:
        assert shard.receipt.fates
        blank = partial(Dropped, file="", position="", content="", document=0)
        for batch in read_fates(self._version.root, shard.receipt.fates):
            for row in batch.to_pylist():
                yield blank(row["stage"], row["reason"], within=within_of(row), number=row["number"])

    def _read(self, shard: StoredShard) -> list[Dropped]:
        return read_examples(self._version.root, shard.receipt.dropped) if shard.receipt.dropped else []

    @cached_property
    def _matched_items(self) -> MatchedItems:
        file = self._version.manifest.matched_items
        return read_matched_items(self._version.root, file) if file else {}


def drop_counts(receipt: Receipt) -> Counter[Fate]:
    funnel = with_transform(receipt.funnel, receipt.counts.transform_in, receipt.counts.transform_out)
    return Counter({Fate(row.stage, loss.reason): loss.documents for row in funnel for loss in row.dropped})


def unrecorded_drops(version: Version) -> int:
    """Return how many documents were dropped by shards that store no fates, as those of earlier releases don't."""
    return sum(drop_counts(shard.receipt).total() for shard in version.shards if not shard.receipt.fates)


def _turns(counts: list[int], most: int) -> list[int]:
    """Return the shard of each of `most` drops that lie at even steps through all drops.

    They are in an order in which any first few are spread out too.
    """
    ends = list(accumulate(counts))
    total = sum(counts)
    taken = min(most, total)
    steps = sorted(range(taken), key=lambda step: f"{step:020b}"[::-1])
    return [bisect_left(ends, (2 * step + 1) * total // (2 * taken) + 1) for step in steps]


def _place_of(shard: StoredShard, dropped: Dropped) -> Place:
    return shard.place(dropped.within, dropped.number) if dropped.within else Place((dropped.file,), dropped.position)
