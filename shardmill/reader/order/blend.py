"""Which part of a Mix each sample comes from. This is order version 2, and saved states depend on every detail.

A step delivers one global batch, and a slot is one place in that batch. Steps are taken a *period* at a time. The
parts' shares of a period's samples are laid end to end, and cut into as many *lanes* as there are slots, each with one
sample for every step. With weights of 2, 5 and 3, three slots and a period of five steps, the lanes are:

    0 1 0 1 0
    1 1 1 1 1
    2 2 1 2 2

So most lanes have one part, and a rank reads long stretches of a few parts, however many there are. A slot takes turns
at a few neighbouring lanes, and gets others in the next period.
"""

from itertools import accumulate
from typing import TypeVar

import numpy as np

from shardmill.format.arrays import Array
from shardmill.reader.order.hashing import LANES_SALT, hashes

WEIGHT_SCALE = 1 << 32

# Turns at more lanes give a rank more parts, but each turn costs a row group for each part.
# So the turns of a slot, times the number of parts, are kept to this.
_MOST_SHARED_STRETCHES = 64
# Rounding may leave a part this many samples short of its exact share of a period.
_MOST_ROUNDING_LOSS = 4

_Whole = TypeVar("_Whole", int, Array)


class Blend:
    """The choice of a part for each slot of each step, as a pure function of the weights and the seed.

    `parts` gives the choices of one period. `before_period` and `before_step` count the samples drawn up to any point,
    without going through earlier periods.
    """

    def __init__(self, weights: list[float], seed: int, global_batch: int, period: int) -> None:
        self.period = period
        self._weights = whole_weights(weights)
        self._seed = seed
        self._global_batch = global_batch
        self._turns = max(min(_MOST_SHARED_STRETCHES // len(weights), global_batch), 1)
        self._cached_period: int | None = None
        self._cached_parts: Array = np.empty(0)

    def before_period(self, number: int) -> list[int]:
        """Return how many samples all slots together have drawn from each part before a period."""
        return _apportion(number * self.period * self._global_batch, self._weights)

    def before_step(self, step: int) -> list[int]:
        """Return how many samples all slots together have drawn from each part before a step."""
        number, within = divmod(step, self.period)
        in_this_period = np.bincount(self.parts(number)[:within].ravel(), minlength=len(self._weights)).tolist()
        return [earlier + recent for earlier, recent in zip(self.before_period(number), in_this_period, strict=True)]

    def parts(self, number: int) -> Array:
        """Return the part of each sample of a period, as [step, slot]."""
        if self._cached_period != number:
            first_lane = int(hashes(np.array([number]), self._seed, LANES_SALT)[0]) % self._global_batch
            steps = np.arange(self.period, dtype=np.int32)[:, None]
            slots = np.arange(self._global_batch, dtype=np.int32)
            lane_of_slot_0 = first_lane + steps % self._turns
            lanes = (slots + lane_of_slot_0) % self._global_batch
            self._cached_parts = self._lanes(number)[lanes, steps]
            self._cached_period = number
        return self._cached_parts

    def most_parts(self, slots: int) -> int:
        """Return the most parts that so many neighbouring slots can draw from in one period."""
        lanes_visited = slots + self._turns - 1
        room = lanes_visited * self.period
        period_samples = self._global_batch * self.period
        shares = [weight * period_samples // sum(self._weights) for weight in self._weights]
        least_shares = sorted(max(share - _MOST_ROUNDING_LOSS, 0) for share in shares)
        wholly_inside = len([total for total in accumulate(least_shares) if total <= room])
        # One more part may reach in at each end.
        return wholly_inside + 2

    def _lanes(self, number: int) -> Array:
        """Return the part of each sample of a period, as [lane, step]."""
        totals = zip(self.before_period(number), self.before_period(number + 1), strict=True)
        shares = np.array([after - before for before, after in totals])
        part_numbers = np.arange(len(shares), dtype=np.min_scalar_type(len(shares)))
        lanes = np.repeat(part_numbers, shares).reshape(self._global_batch, self.period)
        has_several_parts = lanes[:, 0] != lanes[:, -1]
        for lane in np.flatnonzero(has_several_parts):
            parts, counts = np.unique(lanes[lane], return_counts=True)
            lanes[lane] = _interleave(parts, counts)
        return lanes


def whole_weights(weights: list[float]) -> list[int]:
    """Return the weights as positive integers, with which every machine computes the same shares."""
    heaviest = max(weights)
    return [max(round(weight / heaviest * WEIGHT_SCALE), 1) for weight in weights]


def _apportion(total: int, weights: list[int]) -> list[int]:
    """Divide a total into whole shares by weight. No share ever falls as the total grows."""
    if len(weights) == 1:
        return [total]
    half = _halfway(weights)
    first_share = _divide_to_nearest(total * sum(weights[:half]), sum(weights))
    return _apportion(first_share, weights[:half]) + _apportion(total - first_share, weights[half:])


def _interleave(values: Array, counts: Array) -> Array:
    """Return an array with so many of each value, spread evenly."""
    if len(values) == 1:
        return np.repeat(values, counts)
    half = _halfway(counts.tolist())
    total = int(counts.sum())
    in_first_half = int(counts[:half].sum())
    # The first half of the values gets each place at which its rounded share of the places so far rises.
    share_so_far = _divide_to_nearest(np.arange(total + 1) * in_first_half, total)
    is_first_half = np.diff(share_so_far) > 0
    spread = np.empty(total, values.dtype)
    spread[is_first_half] = _interleave(values[:half], counts[:half])
    spread[~is_first_half] = _interleave(values[half:], counts[half:])
    return spread


def _halfway(weights: list[int]) -> int:
    """Return the index that divides the weights most evenly.

    With equal halves, rounding errors halve at each level of a recursion, and so never add up.
    """
    sums_before = list(accumulate(weights, initial=0))
    total = sums_before[-1]
    return min(range(1, len(weights)), key=lambda index: abs(2 * sums_before[index] - total))


def _divide_to_nearest(dividend: _Whole, divisor: int) -> _Whole:
    """Divide in whole numbers, and round a half up."""
    quotient: _Whole = (2 * dividend + divisor) // (2 * divisor)
    return quotient
