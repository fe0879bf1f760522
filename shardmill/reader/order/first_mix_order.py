"""Order version 1 of a Mix. Only saved states that have it use this module, and they depend on every detail.

In this order each slot of the global batch draws from every part, at a pace of its own. So each rank reads every
part, and many ranks together fetch far too much. New streams get order version 2, from blend.py.
"""

from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from shardmill.reader.batch.samples import Samples
from shardmill.reader.io.feed import Feed, FeedSettings
from shardmill.reader.order.blend import WEIGHT_SCALE, whole_weights
from shardmill.reader.order.hashing import FIRST_MIX_SALT, permutation
from shardmill.reader.order.numbered_groups import NumberedGroups
from shardmill.reader.order.part import Part
from shardmill.reader.order.schedule import PartSpan, SampleSource, Schedule, spans_of_sample
from shardmill.reader.state import PartProgress, Settings, State


class Draw(NamedTuple):
    """What one slot draws at one step."""

    part: int
    part_step: int  # The step of that part's own order whose sample the slot gets.


class _Level(NamedTuple):
    """One part's claim on the steps that heavier parts have left. Its numbers are fractions of `WEIGHT_SCALE`."""

    part: int
    share: int
    offsets: list[int]  # One for each slot.


class FirstMixOrder:
    """The part that each of some `slots` draws from at each step, worked out in whole numbers.

    After t steps a slot has drawn floor(t * share + offset) samples from the heaviest part. The steps that remain
    are divided among the other parts in the same way. Methods count slots from the first of `slots`.
    """

    def __init__(self, weights: list[float], seed: int, global_batch: int, slots: range) -> None:
        whole = whole_weights(weights)
        heaviest_first = sorted(range(len(whole)), key=lambda part: -whole[part])
        weight_left = sum(whole)
        self._levels = []
        for depth, part in enumerate(heaviest_first):
            # Evenly spaced offsets cancel each other's rounding, so a global batch has almost exact shares.
            places = permutation(global_batch, seed, depth, FIRST_MIX_SALT)[slots.start : slots.stop].tolist()
            offsets = [(2 * place + 1) * WEIGHT_SCALE // (2 * global_batch) for place in places]
            self._levels.append(_Level(part, share=whole[part] * WEIGHT_SCALE // weight_left, offsets=offsets))
            weight_left -= whole[part]
        self._slot_count = len(slots)

    def draw(self, step: int, slot: int) -> Draw:
        for part, share, offsets in self._levels:
            drawn, fraction = divmod(step * share + offsets[slot], WEIGHT_SCALE)
            if fraction + share >= WEIGHT_SCALE:
                return Draw(part, drawn)
            step -= drawn
        raise AssertionError("the last part takes every step that is left")

    def drawn_before(self, step: int) -> list[list[int]]:
        """Return how many samples have been drawn before a step, as [part][slot]."""
        drawn: list[list[int]] = [[] for _ in self._levels]
        for slot in range(self._slot_count):
            steps_left = step
            for part, share, offsets in self._levels:
                count = (steps_left * share + offsets[slot]) // WEIGHT_SCALE
                drawn[part].append(count)
                steps_left -= count
        return drawn


class FirstMixSchedule(Schedule):
    """The schedule of a Mix in order version 1. Each part is read as if it were alone, through a feed of its own."""

    def __init__(self, parts: list[Part], settings: Settings, slots: range) -> None:
        super().__init__(parts, slots)
        self._order = FirstMixOrder([part.weight for part in parts], settings.seed, settings.global_batch_size, slots)

    def memory_needed(self, step: int) -> int:
        return sum(self._memory_by_part(step))

    def epochs_done(self, step: int) -> list[float]:
        ranks = self._global_batch // len(self._slots)
        drawn = self._order.drawn_before(step)
        return [part.epochs_by_batch(sum(by_slot) * ranks) for part, by_slot in zip(self._parts, drawn, strict=True)]

    def open(self, feed_settings: FeedSettings, step: int, stop: int | None) -> SampleSource:
        limit = feed_settings.memory_limit
        needs = self._memory_by_part(step)
        source = _FeedForEachPart(self._order)
        try:
            for part, by_slot, need in zip(self._parts, self._order.drawn_before(step), needs, strict=True):
                share_of_limit = None if limit is None else limit * need // sum(needs)
                feed = Feed(
                    NumberedGroups([part]),
                    partial(part.window, slots=self._slots),
                    replace(feed_settings, memory_limit=share_of_limit),
                    first=min(by_slot),
                    stop=None,
                )
                source.feeds.append(feed)
        except BaseException:
            source.close()
            raise
        return source

    def spans(self, step: int) -> list[list[PartSpan]]:
        draws = [self._order.draw(step, slot) for slot in range(len(self._slots))]
        found: list[list[PartSpan]] = [[] for _ in draws]
        # Slots that make the same draw share a window, which is then laid out only once.
        slots_by_draw = sorted(range(len(draws)), key=lambda slot: draws[slot])
        for draw, slots in groupby(slots_by_draw, key=lambda slot: draws[slot]):
            part = self._parts[draw.part]
            window = part.window(draw.part_step, self._slots)
            for slot in slots:
                found[slot] = spans_of_sample(window, slot, NumberedGroups([part]))
        return found

    def _memory_by_part(self, step: int) -> list[int]:
        pairs = zip(self._parts, self._order.drawn_before(step), strict=True)
        return [part.memory_needed(min(by_slot), self._slots) for part, by_slot in pairs]


class _FeedForEachPart:
    """A source of samples that takes each one from the feed of its part."""

    def __init__(self, order: FirstMixOrder) -> None:
        self._order = order
        self.feeds: list[Feed] = []

    def draw(self, step: int, first_slot: int, batch_size: int, most_batches: int) -> Samples:
        """Return one batch, however many are allowed."""
        if first_slot == 0:
            for feed, by_slot in zip(self.feeds, self._order.drawn_before(step), strict=True):
                feed.advance(min(by_slot))
        batch = Samples(spans=[], counts=[])
        for slot in range(first_slot, first_slot + batch_size):
            part, part_step = self._order.draw(step, slot)
            sample = self.feeds[part].samples(part_step, slot, 1)
            batch.spans.extend(sample.spans)
            batch.counts.extend(sample.counts)
        return batch

    def close(self) -> None:
        for feed in self.feeds:
            feed.close()


def first_mix_progress(state: State) -> list[PartProgress]:
    """Return how far a state of this order has come in each part, so that a stream can continue from it."""
    settings = state.settings
    weights = [part.weight for part in state.data]
    order = FirstMixOrder(weights, settings.seed, settings.global_batch_size, range(settings.global_batch_size))
    drawn = order.drawn_before(state.step - state.continuation.step)
    return [
        PartProgress(part=part, place=place, settings=settings, steps=max(by_slot), samples=sum(by_slot))
        for part, place, by_slot in zip(state.data, state.continuation.places, drawn, strict=True)
    ]
