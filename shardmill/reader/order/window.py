"""Where one rank's samples lie in the row groups, over the steps of one window.

A *span* is a run of tokens or rows in one row group. A sample that is a row has one span. A sequence has one for each
row group that it reaches into, and the filling of an epoch's last batch has none.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.reader.order.epoch import Stretch

# Spans are worked out for this many samples at a time, to save memory.
_BLOCK_SAMPLES = 1 << 14


class Spans(NamedTuple):
    """The spans of some consecutive samples."""

    groups: list[int]  # The row group of each span.
    starts: list[int]  # Where each span starts within its row group.
    stops: list[int]
    counts: list[int]  # How many spans each sample has.


class _Block(NamedTuple):
    """The spans of many consecutive samples, as arrays."""

    first: int  # The number of its first sample in the window.
    stop: int
    table: Array  # Three rows, which hold the spans' row groups, starts and stops.
    edges: Array  # The column of `table` at which each sample's spans begin, and then the number of columns.


class Window:
    """One rank's samples from step `first` up to step `stop`, and the row groups that they need.

    Samples are numbered from 0, step by step and within a step slot by slot. `spans` tells where any of them lie.

    Args:
        first: The first step.
        begins: Where each sample begins on the `stretch`, as [step, slot]. Filling begins at or past its end.
        sample_size: The length of a sample, in tokens or rows.
        stretch: The row groups that the samples lie in.
        worth_keeping: Row groups that later windows will need, so that any that has been read is worth holding.

    Attributes:
        needed: The row groups in the order of their first use, each with the sample that first uses it.
    """

    def __init__(
        self, *, first: int, begins: Array, sample_size: int, stretch: Stretch, worth_keeping: Container[int] = ()
    ) -> None:
        steps, self._slots = begins.shape
        self.first = first
        self.stop = first + steps
        self.worth_keeping = worth_keeping
        self._begins = begins.ravel()
        self._sample_size = sample_size
        self._stretch = stretch
        self._samples = len(self._begins)
        self.needed: dict[int, int] = {}
        for first_sample in range(0, self._samples, _BLOCK_SAMPLES):
            self._block = self._find_spans(first_sample, _BLOCK_SAMPLES)
            self._note_first_uses(self._block)

    def shorten(self, size_of: Callable[[int], int], limit: int) -> None:
        """End the window before the step that would take its row groups past a limit. The first step always stays."""
        total = 0
        for group, first_use in self.needed.items():
            total += size_of(group)
            if total > limit:
                self._keep_steps(max(first_use // self._slots, 1))
                return

    def spans(self, first: int, most: int) -> Spans:
        """Return the spans of `most` samples from sample `first` on, or of as many as the window has left."""
        count = min(most, self._samples - first)
        block = self._block
        if first < block.first or first + count > block.stop:
            block = self._find_spans(first, max(count, _BLOCK_SAMPLES))
            self._block = block
        within = first - block.first
        edges = block.edges[within : within + count + 1]
        groups, starts, stops = block.table[:, edges[0] : edges[-1]].tolist()
        return Spans(groups, starts, stops, counts=(edges[1:] - edges[:-1]).tolist())

    def _keep_steps(self, steps: int) -> None:
        self.stop = self.first + steps
        self._samples = steps * self._slots
        self.needed = {group: first_use for group, first_use in self.needed.items() if first_use < self._samples}

    def _note_first_uses(self, block: _Block) -> None:
        groups = block.table[0]
        _, first_spans = np.unique(groups, return_index=True)
        first_spans.sort()
        first_uses = block.first + block.edges.searchsorted(first_spans, side="right") - 1
        for group, sample in zip(groups[first_spans].tolist(), first_uses.tolist(), strict=True):
            self.needed.setdefault(group, sample)

    def _find_spans(self, first: int, count: int) -> _Block:
        """Cut `count` samples, from sample `first` on, wherever one row group ends and the next starts."""
        starts = self._stretch.starts
        begins = self._begins[first : first + count]
        # The last sample of an epoch may be short, and filling is empty.
        ends = np.minimum(begins + self._sample_size, starts[-1])
        # These, and `indices`, count row groups along the stretch.
        first_indices = np.searchsorted(starts, begins, side="right") - 1
        stop_indices = np.searchsorted(starts, ends)
        counts = np.where(begins < ends, stop_indices - first_indices, 0)
        edges = running_total(counts)

        # From here on, each array has one entry for each span.
        indices = np.repeat(first_indices - edges[:-1], counts) + np.arange(edges[-1])
        group_starts = starts[indices]
        span_starts = np.maximum(np.repeat(begins, counts), group_starts) - group_starts
        span_stops = np.minimum(np.repeat(ends, counts), starts[indices + 1]) - group_starts
        table = np.stack([self._stretch.groups[indices], span_starts, span_stops])
        return _Block(first=first, stop=first + len(begins), table=table, edges=edges)
