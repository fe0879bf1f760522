"""Samples as ranges of decoded row groups, and the copying of one column of them into an array."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from shardmill.format.arrays import Array, to_python


@dataclass(frozen=True, slots=True)
class Group:
    """A decoded row group."""

    values: dict[str, Any]
    """For a list of numbers, all its values end to end. For any other column, one for each row: in an Arrow array
    if they are to become Python objects."""
    edges: dict[str, Array]  # where each row starts in a list column's values
    documents: Sequence[int]  # Where each document starts in the ids. It is a memoryview, which is quick to search.


Span = tuple[Group, int, int]


@dataclass(frozen=True)
class Samples:
    spans: list[Span]  # ranges of tokens for sequences, or else ranges of one row
    counts: list[int]  # How many of the spans each sample has. Filling has none.

    @classmethod
    def join(cls, parts: Iterable["Samples"]) -> "Samples":
        joined = cls([], [])
        for part in parts:
            joined.spans.extend(part.spans)
            joined.counts.extend(part.counts)
        return joined

    def __len__(self) -> int:
        return len(self.counts)

    def each(self) -> list[list[Span]]:
        spans = iter(self.spans)
        return [list(islice(spans, count)) for count in self.counts]

    def lengths(self) -> list[int]:
        ends = [0, *accumulate(stop - start for _, start, stop in self.spans)]
        return [ends[last] - ends[first] for first, last in pairwise(accumulate(self.counts, initial=0))]

    def document_starts(self, width: int) -> list[int]:
        """Their places in rows of this width, end to end. Each row starts one, and so does its padding."""
        spans, starts = iter(self.spans), []
        for row, count in enumerate(self.counts):
            starts.append(at := row * width)
            for group, start, stop in islice(spans, count):
                documents = group.documents
                number = bisect_left(documents, start)
                while number < len(documents) and documents[number] < stop:
                    starts.append(documents[number] + at - start)
                    number += 1
                at += stop - start
            if at < (row + 1) * width:
                starts.append(at)
        return starts

    def values_of(self, name: str) -> "Samples":
        """For samples that are rows: the ranges of their values in a list column."""
        spans = [(group, int(group.edges[name][a]), int(group.edges[name][b])) for group, a, b in self.spans]
        return Samples(spans, self.counts)

    def stacked(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        out = np.empty((len(self), *shape), dtype)
        for row, spans in enumerate(self.each()):
            if not spans:
                out[row] = "" if dtype.kind == "O" else 0
                continue
            group, start, stop = spans[0]
            out[row] = to_python(group.values[name][start:stop])[0] if dtype.kind == "O" else group.values[name][start]
        return out

    def padded(self, name: str, dtype: np.dtype[Any], length: int | None, pad: int) -> Array:
        """Each sample's spans end to end, padded to `length` or to the longest. Its type may be a narrower one."""
        length = length or max(1, *self.lengths())
        parts: list[Any] = [group.values[name][start:stop] for group, start, stop in self.spans]
        if sum(map(len, parts)) != length * len(self):
            rest, parts = iter(parts), []
            for count, real in zip(self.counts, self.lengths(), strict=True):
                parts += [*islice(rest, count), np.full(length - real, pad, dtype)]
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(dtype, copy=False) for part in parts]
        # Joining bytes keeps the GIL. NumPy would give it up for each copy, and wait for a decoding thread.
        return np.frombuffer(bytearray().join(parts), parts[0].dtype).reshape(len(self), length)
