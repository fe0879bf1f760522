"""Many documents' ids in one flat array, so that no step needs Python work for each token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.format.arrays import Array, byte_values, running_total


@dataclass(frozen=True)
class Tokens:
    ids: Array
    edges: Array  # where each document starts in `ids`, and where the last one ends
    mask: Array | None = None

    @classmethod
    def of(cls, documents: Sequence[Array], masks: Sequence[Array] | None = None) -> "Tokens":
        edges = running_total(np.fromiter(map(len, documents), np.int64, len(documents)))
        ids = np.concatenate([np.empty(0, np.int32), *documents], dtype=np.int32, casting="unsafe")
        return cls(ids, edges, None if masks is None else np.concatenate([np.empty(0, np.bool_), *masks]))

    @classmethod
    def join(cls, parts: Sequence["Tokens"]) -> "Tokens":
        if len(parts) == 1:
            return parts[0]
        masks = [part.mask for part in parts if part.mask is not None]
        edges = running_total(np.concatenate([part.lengths for part in parts]))
        return cls(np.concatenate([part.ids for part in parts]), edges, np.concatenate(masks) if masks else None)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def document(self, row: int) -> Array:
        return self.ids[self.edges[row] : self.edges[row + 1]]

    @property
    def lengths(self) -> Array:
        return np.diff(self.edges)

    def equals(self, other: "Tokens") -> bool:
        return np.array_equal(self.edges, other.edges) and np.array_equal(self.ids, other.ids)

    def __getitem__(self, rows: slice | Array) -> "Tokens":
        """A slice of the documents, or those that an array numbers."""
        if isinstance(rows, slice):
            edges = self.edges[rows.start : rows.stop + 1]
            span = slice(edges[0], edges[-1])
            return Tokens(self.ids[span], edges - edges[0], None if self.mask is None else self.mask[span])
        lengths = self.lengths[rows]
        if (np.diff(rows) > 0).all():  # a mask is faster for many short documents, but can't reorder them
            chosen = np.zeros(len(self), np.bool_)
            chosen[rows] = True
            return self._keeping(np.repeat(chosen, self.lengths), lengths)
        spans = list(map(slice, self.edges[rows].tolist(), self.edges[rows + 1].tolist()))
        masks = None if self.mask is None else [self.mask[span] for span in spans]
        return Tokens.of([self.ids[span] for span in spans], masks)

    def replaced(self, rows: Array, others: "Tokens") -> "Tokens":
        order = np.arange(len(self))
        order[rows] = len(self) + np.arange(len(others))
        return Tokens.join([self, others])[order]

    def truncated(self, most: int, closing: int = 0) -> "Tokens":
        """At most `most` tokens a document, of which `closing` come from its end."""
        lengths = self.lengths
        if not (lengths > most).any():
            return self
        kept = np.minimum(lengths, most)
        tail = np.where(lengths > most, closing, 0)
        runs = np.stack([kept - tail, lengths - kept, tail], axis=1).ravel()
        return self._keeping(np.repeat(np.tile([True, False, True], len(self)), runs), kept)

    def wrapped(self, prefix: Sequence[int], suffix: Sequence[int]) -> "Tokens":
        """With the same ids before and after every document."""
        if not prefix and not suffix:
            return self
        edges = self.edges + np.arange(len(self.edges)) * (len(prefix) + len(suffix))
        # Arrow joins byte strings with one copy a document. NumPy would test a mask for every token.
        before, after, between = (_as_bytes(Tokens.of([np.array(ids)]))[0] for ids in (prefix, suffix, ()))
        joined = pc.binary_join_element_wise(before, _as_bytes(self), after, between)
        return Tokens(byte_values(joined).view(np.int32), edges)

    def _keeping(self, keep: Array, lengths: Array) -> "Tokens":
        return Tokens(self.ids[keep], running_total(lengths), None if self.mask is None else self.mask[keep])


def _as_bytes(tokens: Tokens) -> pa.Array:
    buffers = [None, pa.py_buffer(tokens.edges.astype(np.int64) * 4), pa.py_buffer(tokens.ids)]
    return pa.Array.from_buffers(pa.large_binary(), len(tokens), buffers)
