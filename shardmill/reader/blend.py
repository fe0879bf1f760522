"""Order 2 of a Mix: which dataset each slot of the global batch draws from. Saved states depend on every detail.

Steps are taken a period at a time. The datasets' shares of a period's samples are laid end to end, and cut into a lane
for each slot. So most lanes have one dataset, and a rank reads long stretches of a few, however many there are. A slot
takes turns at a few neighbouring lanes, and gets others in the next period.
"""

from itertools import accumulate

import numpy as np

from shardmill.format.arrays import Array
from shardmill.reader.order import hashes

_SCALE = 1 << 32
_SHARED_STRETCHES = 64  # Turns at more lanes give a rank more datasets. Each turn costs a row group for each dataset.
_LANES = 4


class Blend:
    def __init__(self, weights: list[float], seed: int, global_batch: int, period: int) -> None:
        self._weights = [max(round(weight / max(weights) * _SCALE), 1) for weight in weights]
        self._seed, self._batch, self.period = seed, global_batch, period
        self._turns = max(min(_SHARED_STRETCHES // len(weights), global_batch), 1)
        self._last: tuple[int, Array] | None = None

    def before_period(self, number: int) -> list[int]:
        """How many samples of each dataset all slots together have drawn."""
        return _apportion(number * self.period * self._batch, self._weights)

    def before_step(self, step: int) -> list[int]:
        number, within = divmod(step, self.period)
        counts = np.bincount(self.parts(number)[:within].ravel(), minlength=len(self._weights))
        return [before + count for before, count in zip(self.before_period(number), counts.tolist(), strict=True)]

    def parts(self, number: int) -> Array:
        """The dataset of each sample of a period, as [step, slot]."""
        if self._last is None or self._last[0] != number:
            first = int(hashes(np.array([number]), self._seed, _LANES)[0]) % self._batch
            steps = np.arange(self.period, dtype=np.int32)[:, None]
            lanes = (np.arange(self._batch, dtype=np.int32) + (first + steps % self._turns)) % self._batch
            self._last = number, self._lanes(number)[lanes, steps]
        return self._last[1]

    def most_parts(self, slots: int) -> int:
        """That so many neighbouring slots draw from in a period: one at each end, and those that fit between."""
        room, total = (slots + self._turns - 1) * self.period, self._batch * self.period
        least = sorted(max(weight * total // sum(self._weights) - 4, 0) for weight in self._weights)
        return 2 + sum(size <= room for size in accumulate(least))

    def _lanes(self, number: int) -> Array:
        counts = np.array([b - a for a, b in zip(*map(self.before_period, (number, number + 1)), strict=True)])
        kind = np.min_scalar_type(len(counts))
        lanes = np.repeat(np.arange(len(counts), dtype=kind), counts).reshape(self._batch, self.period)
        for lane in np.flatnonzero(lanes[:, 0] != lanes[:, -1]):
            lanes[lane] = _interleave(*np.unique(lanes[lane], return_counts=True))
        return lanes


def _apportion(total: int, weights: list[int]) -> list[int]:
    """Whole shares, none of which ever falls as the total grows."""
    if len(weights) == 1:
        return [total]
    half = _halfway(weights)
    first = (2 * total * sum(weights[:half]) + sum(weights)) // (2 * sum(weights))
    return _apportion(first, weights[:half]) + _apportion(total - first, weights[half:])


def _interleave(values: Array, counts: Array) -> Array:
    """So many of each value, spread evenly."""
    if len(values) == 1:
        return np.repeat(values, counts)
    half, total = _halfway(counts.tolist()), int(counts.sum())
    is_first = np.diff((2 * np.arange(total + 1) * int(counts[:half].sum()) + total) // (2 * total)) > 0
    spread = np.empty(total, values.dtype)
    spread[is_first] = _interleave(values[:half], counts[:half])
    spread[~is_first] = _interleave(values[half:], counts[half:])
    return spread


def _halfway(weights: list[int]) -> int:
    """Where to divide them. With equal halves, rounding errors halve at each level, and so never add up."""
    *sums, total = accumulate(weights)
    return min(range(len(sums)), key=lambda place: abs(2 * sums[place] - total)) + 1
