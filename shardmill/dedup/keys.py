"""The keys that duplicates share, and how the earliest document with each key is found.

Each document has one key for its whole text and, with --dedup near, one for each band of its MinHash. A key is stored
as an *entry* of two uint64:

    first:   63 bits of hash | 1 bit, which is 0 for a whole text and 1 for a band
    second:  22 more bits of hash | 2 bits of rank | 40 bits of the document's number

Sorting entries brings equal keys together, with the document that wins first.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from shardmill.curate.documents import Documents
from shardmill.format.arrays import Array, from_numpy

NUMBER_BITS = 40
_RANK_AND_NUMBER_BITS = 42
_NUMBER_MASK = 2**NUMBER_BITS - 1

KINDS = ("exact", "near")
"""The kinds of duplicate, by the lowest bit of the key that they share."""


class Rank(IntEnum):
    """Of two duplicates the lower rank stays, so that training never keeps a copy of a held-out document."""

    HELD_OUT = 0
    MOVED_TO_VALIDATION = 1
    TRAINING = 2


def make_entries(documents: Documents, ranks: Array, first: int, *, near: bool) -> Array:
    """Return the documents' entries. `first` is the number of the document in row 0 of their batch."""
    numbers = (documents.rows + first).astype(np.uint64)
    ranks_and_numbers = (ranks.astype(np.uint64) << NUMBER_BITS) | numbers
    high, low = documents.hashes.T
    firsts = (high >> 1) << 1
    seconds = (low << _RANK_AND_NUMBER_BITS) | ranks_and_numbers
    whole_texts: Array = np.stack([firsts, seconds], axis=1)[documents.has_text]
    if not near:
        return whole_texts
    return np.concatenate([whole_texts, _band_entries(documents, ranks_and_numbers)])


def _band_entries(documents: Documents, ranks_and_numbers: Array) -> Array:
    from shardmill.dedup.minhash import hash_bands  # It loads numba, which --dedup exact doesn't need.

    rows, bands = hash_bands(documents.bodies)
    if documents.answers is not None:  # A long prompt that records share must not outweigh their answers.
        answered, answer_bands = hash_bands(documents.answers.take(from_numpy(rows)), band_size=1)
        bands[answered] ^= answer_bands
    entries = np.empty((*bands.shape, 2), np.uint64)
    entries[..., 0] = (bands ^ documents.salts[rows, None]) | 1
    entries[..., 1] = ranks_and_numbers[rows, None]
    return entries.reshape(-1, 2)


def document_numbers(entries: Array) -> Array:
    numbers: Array = entries[:, 1] & _NUMBER_MASK
    return numbers


def is_near(entries: Array) -> Array:
    """Return 1 for each entry of a band, and 0 for each of a whole text. A drop has its kind in the same bit."""
    bits: Array = entries[:, 0] & 1
    return bits


def sort_entries(entries: Array) -> Array:
    """Return the entries sorted by both numbers. The first alone sorts several times as fast, and leaves few ties."""
    entries = entries.take(np.argsort(entries[:, 0]), axis=0)
    ties_with_previous = np.concatenate([[False], entries[1:, 0] == entries[:-1, 0], [False]])
    tied = np.flatnonzero(ties_with_previous[1:] | ties_with_previous[:-1])
    seconds = entries[tied, 1]
    entries[tied, 1] = seconds[np.lexsort((seconds, entries[tied, 0]))]
    return entries


class Repeats(NamedTuple):
    """The entries whose key an earlier entry has. All but `is_first` have one item for each of those."""

    is_first: Array  # for every entry, whether it is the first with its key
    documents: Array
    is_near: Array
    originals: Array  # the number of the first document with the same key


def find_repeats(entries: Array) -> Repeats:
    """Compare sorted entries with their neighbours."""
    firsts, seconds = entries[:, 0], entries[:, 1]
    is_first = np.ones(len(entries), np.bool_)
    is_first[1:] = firsts[1:] != firsts[:-1]
    is_first[1:] |= (seconds[1:] ^ seconds[:-1]) >> _RANK_AND_NUMBER_BITS > 0
    is_repeat = ~is_first
    keys_of_repeats = np.cumsum(is_first, dtype=np.int32)[is_repeat] - 1
    first_entries = np.flatnonzero(is_first)[keys_of_repeats]
    return Repeats(
        is_first=is_first,
        documents=seconds[is_repeat] & _NUMBER_MASK,
        is_near=(firsts[is_repeat] & 1).astype(np.uint8),
        originals=seconds[first_entries] & _NUMBER_MASK,
    )
