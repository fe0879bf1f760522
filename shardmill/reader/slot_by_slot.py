"""A Mix in order 1, for the states that have it. Each slot draws from every part, so many ranks fetch far too much."""

from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache, partial

from shardmill.reader.feed import Feed, Holdings
from shardmill.reader.order import MixOrder
from shardmill.reader.part import Part
from shardmill.reader.samples import Samples
from shardmill.reader.schedule import OpenFeed, Schedule
from shardmill.reader.state import Settings


class SlotBySlot(Schedule):
    def __init__(self, parts: list[Part], weights: list[float], settings: Settings, slots: range) -> None:
        super().__init__(parts, weights, settings, slots)
        self.order = MixOrder(weights, settings.seed, settings.global_batch_size, slots)

    def drawn(self, step: int) -> list[list[int]]:
        """For each part, how many samples each slot has drawn from it before a step."""
        by_slot = [self.order.drawn(step, slot) for slot in range(len(self._slots))]
        return [[counts[number] for counts in by_slot] for number in range(len(self.parts))]

    def most_bytes(self, step: int) -> int:
        return sum(self._needs(step))

    def _needs(self, step: int) -> list[int]:
        return [p.most_bytes(min(drawn), self._slots) for p, drawn in zip(self.parts, self.drawn(step), strict=True)]

    def epochs_done(self, step: int) -> list[float]:
        ranks = self._settings.global_batch_size // len(self._slots)
        return [p.epochs_done(sum(drawn) * ranks) for p, drawn in zip(self.parts, self.drawn(step), strict=True)]

    def open(self, open_feed: OpenFeed, step: int, stop: int | None) -> "_Feeds":
        needs, feeds = self._needs(step), _Feeds(self)
        try:
            for part, drawn, need in zip(self.parts, self.drawn(step), needs, strict=True):
                windows = partial(part.window, slots=self._slots)
                feeds.each.append(open_feed(Holdings([part]), windows, min(drawn), Fraction(need, sum(needs)), None))
        except BaseException:
            feeds.close()
            raise
        return feeds

    def ranges(self, step: int) -> Iterator[list[tuple[Part, int, int, int]]]:
        window = lru_cache(8)(lambda number, at: self.parts[number].window(at, self._slots))
        found = {}
        for (number, at), slot in sorted((self.order.draw(step, slot), slot) for slot in range(len(self._slots))):
            spans = zip(*window(number, at).spans(slot, 1)[0], strict=True)
            found[slot] = [(self.parts[number], group, start, stop) for group, start, stop in spans]
        return (found[slot] for slot in sorted(found))


class _Feeds:
    """A feed for each part."""

    def __init__(self, schedule: SlotBySlot) -> None:
        self._schedule = schedule
        self.each: list[Feed] = []

    def close(self) -> None:
        for feed in self.each:
            feed.close()

    def draw(self, step: int, first: int, size: int, batches: int) -> Samples:
        """Always one batch."""
        if first == 0:
            for feed, drawn in zip(self.each, self._schedule.drawn(step), strict=True):
                feed.advance(min(drawn))
        draws = [(slot, *self._schedule.order.draw(step, slot)) for slot in range(first, first + size)]
        return Samples.join(self.each[part].samples(at, slot, 1) for slot, part, at in draws)
