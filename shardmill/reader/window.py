"""A rank's samples over some steps, as ranges of row groups."""

from collections.abc import Callable, Container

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
        self.needed: dict[int, None] = {}  # groups, in order of first use
        for at in range(0, count, _SAMPLES_AT_ONCE):
            self._block = (at, *find(slice(at, at + _SAMPLES_AT_ONCE)))
            groups = self._block[1][0]
            self.needed |= dict.fromkeys(groups[np.sort(np.unique(groups, return_index=True)[1])].tolist())

    def spans(self, first: int, most: int) -> tuple[list[list[int]], list[int]]:
        """The groups, starts and stops of some samples' ranges, and how many ranges each has. Filling has none."""
        at, spans, edges = self._block
        if not at <= first <= min(first + most, self._count) < at + len(edges):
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
