"""Many documents' ids in one flat array, so that no step needs Python work for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.format.arrays import Array, byte_values, running_total

_BYTES_PER_ID = 4


class Wrapping(NamedTuple):
    """The ids that go before and after every document, such as its end token."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()


NO_WRAPPING = Wrapping()


@dataclass(frozen=True)
class Tokens:
    """The token ids of a batch of documents. Document i is `ids[edges[i] : edges[i + 1]]`.

    Its length is the number of documents. No method changes the arrays, and a result may share them.
    """

    ids: Array  # They are int32.
    edges: Array  # Where each document starts in `ids`, and where the last one ends. The first is 0.
    mask: Array | None = None  # For each id, whether it is trained on.

    @classmethod
    def of(cls, documents: Sequence[Array], masks: Sequence[Array] | None = None) -> "Tokens":
        """Gather documents that each have an array of their own."""
        lengths = np.fromiter(map(len, documents), np.int64, len(documents))
        # NumPy refuses to concatenate nothing, so an empty array comes first.
        ids = np.concatenate([np.empty(0, np.int32), *documents], dtype=np.int32, casting="unsafe")
        mask = None if masks is None else np.concatenate([np.empty(0, np.bool_), *masks])
        return cls(ids, running_total(lengths), mask)

    @classmethod
    def of_wrapped(cls, documents: Sequence[Array], wrapping: Wrapping) -> "Tokens":
        """Do what `of` and then `wrapped` do, with one copy in place of two. The documents' ids must have 32 bits."""
        prefix = np.array(wrapping.prefix, np.int32).tobytes()
        suffix = np.array(wrapping.suffix, np.int32).tobytes()
        pieces: list[Any] = [piece for document in documents for piece in (prefix, document, suffix)]
        lengths = np.fromiter(map(len, documents), np.int64, len(documents))
        added = len(wrapping.prefix) + len(wrapping.suffix)
        return cls(np.frombuffer(bytearray().join(pieces), np.int32), running_total(lengths + added))

    @classmethod
    def join(cls, batches: Sequence["Tokens"]) -> "Tokens":
        """Concatenate one or more batches. Either all of them have a mask, or none has."""
        if len(batches) == 1:
            return batches[0]
        ids = np.concatenate([batch.ids for batch in batches])
        lengths = np.concatenate([batch.lengths for batch in batches])
        masks = [batch.mask for batch in batches if batch.mask is not None]
        return cls(ids, running_total(lengths), np.concatenate(masks) if masks else None)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def document(self, row: int) -> Array:
        return self.ids[self.edges[row] : self.edges[row + 1]]

    @property
    def lengths(self) -> Array:
        return np.diff(self.edges)

    def equals(self, other: "Tokens") -> bool:
        """Return whether the documents have the same ids. Masks are not compared."""
        return np.array_equal(self.edges, other.edges) and np.array_equal(self.ids, other.ids)

    def __getitem__(self, rows: slice | Array) -> "Tokens":
        """Return some documents, by a slice that has a start and a stop, or by an array of row numbers."""
        if isinstance(rows, slice):
            edges = self.edges[rows.start : rows.stop + 1]
            span = slice(edges[0], edges[-1])
            return Tokens(self.ids[span], edges - edges[0], None if self.mask is None else self.mask[span])

        is_in_order = (np.diff(rows) > 0).all()
        if is_in_order:  # Filtering is faster for many short documents, but can't reorder or repeat them.
            is_chosen = np.zeros(len(self), np.bool_)
            is_chosen[rows] = True
            return self._filtered(np.repeat(is_chosen, self.lengths), new_lengths=self.lengths[rows])

        spans = list(map(slice, self.edges[rows].tolist(), self.edges[rows + 1].tolist()))
        masks = None if self.mask is None else [self.mask[span] for span in spans]
        return Tokens.of([self.ids[span] for span in spans], masks)

    def replaced(self, rows: Array, replacements: "Tokens") -> "Tokens":
        """Return the batch with the documents at `rows` exchanged for the `replacements`."""
        order = np.arange(len(self))
        order[rows] = len(self) + np.arange(len(replacements))
        return Tokens.join([self, replacements])[order]

    def truncated(self, most: int, closing: int = 0) -> "Tokens":
        """Cut each document to `most` tokens. One that is cut keeps its last `closing` tokens among them."""
        lengths = self.lengths
        is_too_long = lengths > most
        if not is_too_long.any():
            return self
        new_lengths = np.minimum(lengths, most)
        # Each document is three runs of tokens: a head that is kept, a middle that is cut, and a tail that is kept.
        tails = np.where(is_too_long, closing, 0)
        heads = new_lengths - tails
        middles = lengths - new_lengths
        run_lengths = np.stack([heads, middles, tails], axis=1).ravel()
        run_is_kept = np.tile([True, False, True], len(self))
        return self._filtered(np.repeat(run_is_kept, run_lengths), new_lengths)

    def wrapped(self, prefix: Sequence[int], suffix: Sequence[int]) -> "Tokens":
        """Put the same ids before and after every document. This is for batches that have no mask."""
        if not prefix and not suffix:
            return self
        added_before_edge = np.arange(len(self.edges)) * (len(prefix) + len(suffix))
        # Arrow joins byte strings with one copy a document. NumPy would test a mask for every token.
        separator = _as_byte_string(())
        joined = pc.binary_join_element_wise(
            _as_byte_string(prefix), _as_byte_strings(self), _as_byte_string(suffix), separator
        )
        return Tokens(byte_values(joined).view(np.int32), self.edges + added_before_edge)

    def _filtered(self, is_kept: Array, new_lengths: Array) -> "Tokens":
        """Return the tokens for which `is_kept` is true, as documents of the `new_lengths`."""
        mask = None if self.mask is None else self.mask[is_kept]
        return Tokens(self.ids[is_kept], running_total(new_lengths), mask)


def _as_byte_strings(tokens: Tokens) -> pa.Array:
    """Return an Arrow view of the ids, in which each document is one binary value."""
    byte_offsets = tokens.edges.astype(np.int64) * _BYTES_PER_ID
    buffers = [None, pa.py_buffer(byte_offsets), pa.py_buffer(tokens.ids)]
    return pa.Array.from_buffers(pa.large_binary(), len(tokens), buffers)


def _as_byte_string(ids: Sequence[int]) -> pa.Scalar:
    return _as_byte_strings(Tokens.of([np.array(ids)]))[0]
