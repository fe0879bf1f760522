"""What one rank reads at each step: of one dataset, or of a Mix. Steps count from 0."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Protocol

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.reader.blend import Blend
from shardmill.reader.feed import Feed, Holdings
from shardmill.reader.order import UNSHUFFLED_WINDOW
from shardmill.reader.part import Part
from shardmill.reader.samples import Samples
from shardmill.reader.state import Settings
from shardmill.reader.window import Window, find_spans

_MOST_EPOCHS = 256  # of one dataset in a period, since each takes a moment to lay out

OpenFeed = Callable[[Holdings, Callable[[int], Window], int, Fraction, int | None], Feed]
"""It takes the windows by step, the first step, the feed's share of the memory limit, and the step to stop at."""


class Source(Protocol):
    def draw(self, step: int, first: int, size: int, batches: int) -> Samples:
        """From this rank's slot `first` on: at least one batch of this size, and up to so many."""

    def close(self) -> None: ...


class Schedule(ABC):
    period: int | None = None

    def __init__(self, parts: list[Part], weights: list[float], settings: Settings, slots: range) -> None:
        self.parts, self._weights, self._settings, self._slots = parts, weights, settings, slots

    @abstractmethod
    def most_bytes(self, step: int) -> int:
        """That a window of this step's epoch needs."""

    @abstractmethod
    def epochs_done(self, step: int) -> list[float]: ...

    @abstractmethod
    def open(self, open_feed: OpenFeed, step: int, stop: int | None) -> Source: ...

    @abstractmethod
    def ranges(self, step: int) -> Iterator[list[tuple[Part, int, int, int]]]:
        """For each slot, the part, row group, start and stop of each range of its sample."""


class _ByWindow(Schedule):
    def __init__(self, parts: list[Part], weights: list[float], settings: Settings, slots: range) -> None:
        super().__init__(parts, weights, settings, slots)
        self._holdings = Holdings(parts)

    @abstractmethod
    def window(self, step: int) -> Window:
        """From this step on."""

    def open(self, open_feed: OpenFeed, step: int, stop: int | None) -> Source:
        return open_feed(self._holdings, self.window, step, Fraction(1), stop)

    def ranges(self, step: int) -> Iterator[list[tuple[Part, int, int, int]]]:
        window = self.window(step)
        for slot in range(len(self._slots)):
            spans = zip(*window.spans(slot, 1)[0], strict=True)
            yield [(*self._holdings.locate(group), start, stop) for group, start, stop in spans]


class Single(_ByWindow):
    def window(self, step: int) -> Window:
        return self.parts[0].window(step, self._slots)

    def most_bytes(self, step: int) -> int:
        return self.parts[0].most_bytes(step, self._slots)

    def epochs_done(self, step: int) -> list[float]:
        return [self.parts[0].epochs_done(step * self._settings.global_batch_size)]


class Blended(_ByWindow):
    def __init__(
        self, parts: list[Part], weights: list[float], settings: Settings, slots: range, period: int | None
    ) -> None:
        super().__init__(parts, weights, settings, slots)
        self._blend = Blend(weights, settings.seed, settings.global_batch_size, period or self._choose_period())
        self.period = self._blend.period

    def _choose_period(self) -> int:
        """As many steps as fill the shuffle window, beside two row groups of each part that they use only some of."""
        settings, pairs = self._settings, list(zip(self.parts, self._weights, strict=True))
        window = settings.shuffle_window if settings.shuffle else min(settings.shuffle_window, UNSHUFFLED_WINDOW)
        room = max(window - 2 * sum(int(part.weights.max()) for part in self.parts), window * 3 // 4)
        fitting = room / math.fsum(weight * int(part.weights.sum()) / part.samples for part, weight in pairs)
        most = min(sum(part.samples for part in self.parts), *(_MOST_EPOCHS * p.samples / w for p, w in pairs))
        return max(int(min(fitting - 2 * len(pairs), most)) // settings.global_batch_size, 1)

    def window(self, step: int) -> Window:
        number, within = divmod(step, self._blend.period)
        parts, slots, batch = self._blend.parts(number), self._slots, self._settings.global_batch_size
        by_part = np.split(np.argsort(parts.ravel(), kind="stable"), np.bincount(parts.ravel()).cumsum()[:-1])
        begins = np.empty((len(parts) - within, len(slots)), np.int64)
        # The stretches that this rank uses, of any part's and any epoch's line, are joined into one line.
        starts, groups, length = [], [], 0
        kept: set[int] = set()
        for part, first_group, drawn, cells in zip(
            self.parts, self._holdings.firsts, self._blend.before_period(number), by_part, strict=False
        ):
            for order, own, samples in part.deal(drawn, cells, batch):
                steps, slot = np.divmod(own, batch)
                is_ours = (steps >= within) & (slot >= slots.start) & (slot < slots.stop)
                if order.shuffles_fully and first_group not in kept:
                    kept.update(range(first_group, first_group + len(order.groups)))
                if not is_ours.any():
                    continue
                line, numbers = order.stretch(samples := samples[is_ours])
                begins[steps[is_ours] - within, slot[is_ours] - slots.start] = samples * self._size + length - line[0]
                starts.append(line[:-1] + length - line[0])
                groups.append(numbers + first_group)
                length += int(line[-1] - line[0])
        flat, joined = begins.ravel(), (np.concatenate([*starts, [length]]), np.concatenate(groups))
        stop = (number + 1) * self._blend.period
        return Window(step, stop, len(flat), lambda at: find_spans(flat[at], flat[at] + self._size, *joined), kept)

    @property
    def _size(self) -> int:
        return self.parts[0].settings.sample_size

    def most_bytes(self, step: int) -> int:
        own, everyone = (self._blend.period * count for count in (len(self._slots), self._settings.global_batch_size))
        whole, shares, alone, ends = 0, 0, 0, []
        for part, weight, drawn in zip(self.parts, self._weights, self._blend.before_step(step), strict=True):
            order, total = part.order(part.by_sample.locate(drawn)[0]), int(part.sizes.sum())
            if order.shuffles_fully:
                whole += total
                continue
            two_ends, sizes = 2 * int(part.sizes.max()), running_total(part.sizes[order.groups])
            stretch = _fullest(order.starts, sizes, min(weight * everyone + 2, own) * self._size)
            # Where a period runs into the next epoch, one of several ranks gets a stretch of each.
            shares += min(stretch + two_ends * (own < everyone), total)
            alone = max(alone, _fullest(order.starts, sizes, own * self._size))
            ends.append(2 * two_ends)
        return whole + min(shares, alone + sum(sorted(ends)[-self._blend.most_parts(len(self._slots)) :]))

    def epochs_done(self, step: int) -> list[float]:
        pairs = zip(self.parts, self._blend.before_step(step), strict=True)
        return [part.place.start.epoch + (part.place.start.passed + drawn) / part.samples for part, drawn in pairs]


def _fullest(starts: Array, sizes: Array, length: float) -> int:
    """The most bytes of the row groups under a stretch of this length."""
    return int((sizes[np.searchsorted(starts, starts[1:] + length).clip(max=len(starts) - 1)] - sizes[:-1]).max())
