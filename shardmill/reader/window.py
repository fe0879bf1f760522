"""A rank's samples over some steps, as ranges of row groups."""

from collections.abc import Callable, Container
from itertools import accumulate

import numpy as np

from shardmill.format.arrays import Array, running_total

_SAMPLES_AT_ONCE = 1 << 14

Spans = tuple[Array, Array]
"""The groups, starts and stops of some samples' ranges, and where each sample's begin among them."""


class Window:
    """From step `first` up to `stop`. Ranges are worked out a block at a time, to save memory."""

    def __init__(
        self, first: int, stop: int, count: int, find: Callable[[slice], Spans], kept: Container[int] = ()
    ) -> None:
        """`kept` are groups that later windows will need, so that any that has been read is worth holding."""
        self.kept = kept
        self.first, self.stop, self._count, self._find = first, stop, count, find
        self.needed: dict[int, int] = {}  # groups, in order of first use, and the sample of that use
        for at in range(0, count, _SAMPLES_AT_ONCE):
            self._block = _, spans, edges = (at, *find(slice(at, at + _SAMPLES_AT_ONCE)))
            uses = np.sort(np.unique(spans[0], return_index=True)[1])
            samples = at + edges.searchsorted(uses, side="right") - 1
            for group, sample in zip(spans[0][uses].tolist(), samples.tolist(), strict=True):
                self.needed.setdefault(group, sample)

    def shorten(self, size_of: Callable[[int], int], limit: int) -> None:
        """Stop before the step that would take its groups past the limit. The first step always stays."""
        totals = accumulate(map(size_of, self.needed))
        too_many = (sample for sample, total in zip(self.needed.values(), totals, strict=True) if total > limit)
        slots = self._count // (self.stop - self.first)
        steps = max(next(too_many, self._count) // slots, 1)
        self.stop, self._count = self.first + steps, steps * slots
        self.needed = {group: sample for group, sample in self.needed.items() if sample < self._count}

    def spans(self, first: int, most: int) -> tuple[list[list[int]], list[int]]:
        """The groups, starts and stops of some samples' ranges, and how many ranges each has. Filling has none."""
        (at, spans, edges), most = self._block, min(most, self._count - first)
        if not at <= first <= first + most < at + len(edges):
            at, spans, edges = self._block = (first, *self._find(slice(first, first + max(most, _SAMPLES_AT_ONCE))))
        edges = edges[first - at : first - at + most + 1]
        return spans[:, edges[0] : edges[-1]].tolist(), (edges[1:] - edges[:-1]).tolist()


def find_spans(begins: Array, ends: Array, starts: Array, groups: Array) -> Spans:
    """Of stretches of a line on which `groups` lie at `starts`. An empty stretch has none."""
    lows, highs = np.searchsorted(starts, begins, side="right") - 1, np.searchsorted(starts, ends)
    counts = np.where(begins < ends, highs - lows, 0)
    edges = running_total(counts)
    used = np.repeat(lows - edges[:-1], counts) + np.arange(edges[-1])
    first, last = np.repeat(begins, counts), np.repeat(ends, counts)
    within = np.stack([np.maximum(first, starts[used]), np.minimum(last, starts[used + 1])]) - starts[used]
    return np.stack([groups[used], *within]), edges
