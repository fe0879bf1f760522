"""The order of samples: a pure function of the row groups' sizes, the seed and the stream's settings.

Saved states depend on every detail here. A change must come as a new order version beside this one.

Each epoch lays the row groups end to end, in a hashed order, to form a line of samples. The line is cut
into windows. In a window of T steps, slot s of the global batch owns the s-th run of T samples, and
delivers them in a hashed order. A rank owns consecutive slots, so it reads one stretch of each window.

A stream that was continued with other settings begins part of the way along one epoch's line.
"""

from dataclasses import dataclass

import numpy as np

from shardmill.common.text import MIB
from shardmill.format.arrays import Array, running_total

LEAST_SAMPLE_BYTES = 256
UNSHUFFLED_WINDOW = 32 * MIB
_GROUPS, _SAMPLES, _MIX = 1, 2, 3
_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def _splitmix64(values: Array) -> Array:
    values = values + _GAMMA
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = values ^ (values >> np.uint64(31))
    return mixed


def hashes(positions: Array, *context: int) -> Array:
    """SplitMix64, since NumPy's generators may change between releases."""
    key = np.zeros(1, np.uint64)
    for number in context:
        key = _splitmix64(key ^ np.uint64(number % 2**64))
    return _splitmix64(key + positions.astype(np.uint64) * _GAMMA)


def permutation(count: int, *context: int) -> Array:
    return np.argsort(hashes(np.arange(count), *context))  # the hash is one to one, so there are no ties


@dataclass(frozen=True)
class OrderSettings:
    seed: int
    shuffle: bool
    window: int
    global_batch: int
    sample_size: int  # in the units that the row groups are counted in: tokens for sequences, else 1 row
    drop_last: bool

    def samples(self, units: int) -> int:
        return units // self.sample_size if self.drop_last else -(-units // self.sample_size)

    def weights(self, units: Array, sizes: Array) -> Array:
        """What each row group takes of a window."""
        weights: Array = np.maximum(sizes, units * LEAST_SAMPLE_BYTES // self.sample_size)
        return weights

    def steps(self, units: int, passed: int = 0) -> int:
        """In an epoch, or in what is left of it after so many samples."""
        samples = max(self.samples(units) - passed, 0)
        return samples // self.global_batch if self.drop_last else -(-samples // self.global_batch)


@dataclass(frozen=True)
class Start:
    """Where a dataset's samples begin."""

    epoch: int = 0
    passed: int = 0  # samples of that epoch
    shuffles_fully: bool = False  # whether those are the first of a full shuffle, or else the first on the line


@dataclass(frozen=True)
class Epochs:
    """Which steps each epoch has. Only the first may be short."""

    steps: int
    first: int
    first_steps: int
    begin: int = 0  # the first step

    def start_of(self, epoch: int) -> int:
        return self.begin + (self.first_steps + (epoch - self.first - 1) * self.steps if epoch > self.first else 0)

    def locate(self, step: int) -> tuple[int, int]:
        """The epoch, and the step within it."""
        if step - self.begin < self.first_steps:
            return self.first, step - self.begin
        later, within = divmod(step - self.begin - self.first_steps, self.steps)
        return self.first + 1 + later, within


class EpochOrder:
    def __init__(
        self, units: Array, sizes: Array, settings: OrderSettings, epoch: int, start: Start | None = None
    ) -> None:
        """`units` and `sizes` hold each row group's tokens (or rows) and decoded bytes."""
        self._settings, self._epoch = settings, epoch
        self.passed = start.passed if start and start.epoch == epoch else 0
        shuffled = settings.shuffle
        self.groups = permutation(len(units), settings.seed, epoch, _GROUPS) if shuffled else np.arange(len(units))
        self.starts = running_total(units[self.groups])
        """Where on the line each of `groups` starts, and where the last ends."""
        total = int(self.starts[-1])
        self.samples, self.steps = settings.samples(total), settings.steps(total, self.passed)
        weights = settings.weights(units, sizes)
        fits_window = int(weights.sum()) <= settings.window
        self.shuffles_fully = start.shuffles_fully if start and self.passed else shuffled and fits_window
        self.edges = self._cut(running_total(weights[self.groups]), int(weights.max()))
        """The step at which each window starts, and `steps`."""

    def _cut(self, weights: Array, heaviest: int) -> Array:
        settings = self._settings
        if self.shuffles_fully:
            return np.array([0, self.steps])
        window = settings.window if settings.shuffle else min(settings.window, UNSHUFFLED_WINDOW)
        total = int(weights[-1])
        count = min(-(-total // max(window - heaviest, window // 2, 1)), len(self.groups))
        cuts = np.searchsorted(weights, np.arange(count) * (total // count))
        ahead = (self.starts[cuts] - self.passed * settings.sample_size).clip(min=0)
        steps = ahead // (settings.sample_size * settings.global_batch)
        # A last step that has filling is a window of its own, so that the filling isn't spread about.
        full_steps = min((self.samples - self.passed) // settings.global_batch, self.steps)
        return np.unique(np.concatenate([steps, [full_steps, self.steps]]))

    def window_at(self, step: int) -> int:
        return int(np.searchsorted(self.edges, step, side="right")) - 1

    def window_samples(self, window: int, slots: range) -> Array:
        """Positions on the line, as [step, slot]. One at or past `samples` is filling."""
        first, steps = int(self.edges[window]), int(self.edges[window + 1] - self.edges[window])
        settings, batch = self._settings, self._settings.global_batch
        if self.shuffles_fully:
            everything = permutation(self.samples, settings.seed, self._epoch, _SAMPLES)
            filled = np.append(everything[self.passed :], np.arange(self.samples, self.passed + steps * batch))
            return filled[: steps * batch].reshape(steps, batch)[:, slots.start : slots.stop]
        begin = self.passed + first * batch
        if not settings.shuffle:
            return np.arange(begin, begin + steps * batch).reshape(steps, batch)[:, slots.start : slots.stop]
        runs = begin + np.array(slots)[:, None] * steps + np.arange(steps)
        order = np.argsort(hashes(runs, settings.seed, self._epoch, _SAMPLES), axis=1)
        return np.take_along_axis(runs, order, axis=1).T

    def deal(self, first: int, slots: Array) -> Array:
        """For a Mix: the positions of the samples drawn after the `first`, by these slots. Each slot gets a stretch."""
        settings, drawn = self._settings, self.passed + first + np.arange(len(slots))
        if self.shuffles_fully:
            return permutation(self.samples, settings.seed, self._epoch, _SAMPLES)[drawn]
        if not settings.shuffle:
            return drawn
        order = np.argsort(hashes(drawn, settings.seed, self._epoch, _SAMPLES))
        positions = np.empty_like(drawn)
        positions[order[np.argsort(slots[order], kind="stable")]] = drawn
        return positions

    def stretch(self, samples: Array) -> tuple[Array, Array]:
        """A copy of as much of `starts` and `groups` as these samples lie on."""
        size = self._settings.sample_size
        low = min(int(self.starts.searchsorted(samples.min() * size, side="right")), len(self.groups)) - 1
        high = int(self.starts.searchsorted((samples.max() + 1) * size))
        return self.starts[low : high + 1].copy(), self.groups[low:high].copy()

    def most_bytes(self, sizes: Array, slots: range) -> int:
        """The most decoded bytes that these slots need of any one window."""
        if self.shuffles_fully:
            return int(sizes.sum())
        settings, steps = self._settings, np.diff(self.edges)
        edges = self.passed + self.edges * settings.global_batch
        first, last = edges[:-1], edges[1:]
        if settings.shuffle:
            first, last = first + slots.start * steps, first + slots.stop * steps
        low = np.searchsorted(self.starts, first * settings.sample_size, side="right") - 1
        high = np.searchsorted(self.starts, last * settings.sample_size).clip(max=len(self.groups))
        total = running_total(sizes[self.groups])
        return int((total[high] - total[low]).max())


class MixOrder:
    """Order 1 of a Mix: which part each slot of the global batch draws from at each step, in whole numbers.

    After t steps a slot has drawn floor(t * share + offset) samples from the heaviest part. What remains
    is divided among the other parts in the same way.
    """

    _SCALE = 1 << 32

    def __init__(self, weights: list[float], seed: int, global_batch: int, slots: range) -> None:
        whole = [max(round(weight / max(weights) * self._SCALE), 1) for weight in weights]
        self._ranking = sorted(range(len(whole)), key=lambda part: -whole[part])
        self._shares, self._offsets = [], []
        for level, part in enumerate(self._ranking):
            self._shares.append(whole[part] * self._SCALE // sum(whole[p] for p in self._ranking[level:]))
            # Evenly spaced offsets cancel each other's rounding, so a global batch has almost exact shares.
            places = permutation(global_batch, seed, level, _MIX)[slots.start : slots.stop].tolist()
            self._offsets.append([(2 * place + 1) * self._SCALE // (2 * global_batch) for place in places])

    def draw(self, step: int, slot: int) -> tuple[int, int]:
        """The part, and the step within that part's own order. `slot` counts from this rank's first."""
        for part, share, offsets in zip(self._ranking, self._shares, self._offsets, strict=True):
            drawn, fraction = divmod(step * share + offsets[slot], self._SCALE)
            if fraction + share >= self._SCALE:
                return part, drawn
            step -= drawn
        raise AssertionError("the last part takes every step that is left")

    def drawn(self, step: int, slot: int) -> dict[int, int]:
        """How many samples a slot has drawn from each part before a step."""
        counts = {}
        for part, share, offsets in zip(self._ranking, self._shares, self._offsets, strict=True):
            counts[part] = (step * share + offsets[slot]) // self._SCALE
            step -= counts[part]
        return counts
