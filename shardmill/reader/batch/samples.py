"""Samples as spans of decoded row groups, and the copying of one of their columns into an array."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from shardmill.format.arrays import Array, to_python
from shardmill.reader.io.decoding import DecodedGroup

# A row group, and the start and stop of a run in it. This is a plain tuple, because every sample makes one.
Span = tuple[DecodedGroup, int, int]


@dataclass(frozen=True)
class Samples:
    """Some consecutive samples, whose data still lies in the row groups.

    A sample that is a row has one span, of one row. A sequence has a span of tokens for each row group that it reaches
    into. The samples that fill up an epoch's last batch have none.
    """

    spans: list[Span]  # The spans of all the samples, in order.
    counts: list[int]  # How many of the spans each sample has.

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def lengths(self) -> list[int]:
        """The length of each sample's spans together."""
        length_before = [0, *accumulate(stop - start for _, start, stop in self.spans)]
        span_edges = accumulate(self.counts, initial=0)
        return [length_before[stop] - length_before[first] for first, stop in pairwise(span_edges)]

    def document_starts(self, width: int) -> list[int]:
        """Return where documents start in the flattened batch, if each sample of tokens is padded to this width.

        The beginning of a sample counts as a start, and so does the beginning of its padding. A start may be repeated.
        """
        spans = iter(self.spans)
        starts = []
        for sample, count in enumerate(self.counts):
            position = sample * width
            starts.append(position)
            for group, start, stop in islice(spans, count):
                documents = group.documents
                number = bisect_left(documents, start)
                while number < len(documents) and documents[number] < stop:
                    starts.append(position + documents[number] - start)
                    number += 1
                position += stop - start
            if position < (sample + 1) * width:
                starts.append(position)
        return starts

    def values_of(self, name: str) -> "Samples":
        """Turn samples that are rows into spans of their values in a list column."""
        spans = []
        for group, start, stop in self.spans:
            edges = group.edges[name]
            spans.append((group, int(edges[start]), int(edges[stop])))
        return Samples(spans, self.counts)

    def stacked(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        """Return a column that has a value of this `shape` in each row. Filling gets zeros or an empty string."""
        stacked = np.empty((len(self), *shape), dtype)
        holds_objects = dtype.kind == "O"
        spans = iter(self.spans)
        for sample, count in enumerate(self.counts):
            if not count:
                stacked[sample] = "" if holds_objects else 0
                continue
            group, row, _ = next(spans)
            column = group.values[name]
            stacked[sample] = to_python(column[row : row + 1])[0] if holds_objects else column[row]
        return stacked

    def padded(self, name: str, dtype: np.dtype[Any], length: int | None, pad: int) -> Array:
        """Return each sample's spans end to end, padded to `length` or to the longest.

        The result may have a narrower type than `dtype`, if that is how the row groups are held.
        """
        length = length or max(1, *self.lengths)
        runs: list[Any] = [group.values[name][start:stop] for group, start, stop in self.spans]
        if sum(map(len, runs)) != length * len(self):
            runs = self._with_padding(runs, dtype, length, pad)
        if len({run.dtype for run in runs}) > 1:
            runs = [run.astype(dtype, copy=False) for run in runs]
        # Joining bytes keeps the GIL. NumPy would give it up for each copy, and wait for a decoding thread.
        joined = bytearray().join(runs)
        return np.frombuffer(joined, runs[0].dtype).reshape(len(self), length)

    def _with_padding(self, runs: list[Array], dtype: np.dtype[Any], length: int, pad: int) -> list[Array]:
        remaining = iter(runs)
        padding = np.full(length, pad, dtype)
        padded: list[Array] = []
        for count, sample_length in zip(self.counts, self.lengths, strict=True):
            padded.extend(islice(remaining, count))
            padded.append(padding[sample_length:])
        return padded
