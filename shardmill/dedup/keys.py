"""The keys that duplicates share, and how the earliest document with each is found.

An entry is two 64-bit numbers. The first is a hash, whose lowest bit is 0 for a whole text and 1 for a MinHash band.
The second is 22 more bits of hash, 2 of rank and 40 of the document's number, so that sorting puts the winner first.
"""

import numpy as np

from shardmill.curate.documents import Documents
from shardmill.format.arrays import Array, from_numpy

HELD_OUT, MOVED_TO_VALIDATION, TRAIN = range(3)  # the ranks
KINDS = ("exact", "near")
NUMBER_BITS, _ORDER_BITS = 40, 42


def make_entries(documents: Documents, ranks: Array, first: int, *, near: bool) -> Array:
    """`first` is the number of the document in row 0."""
    orders = ranks.astype(np.uint64) << NUMBER_BITS | (documents.rows + first).astype(np.uint64)
    high, low = documents.hashes.T
    entries = np.stack([high >> 1 << 1, low << _ORDER_BITS | orders], axis=1)[documents.has_text]
    if not near:
        return entries
    from shardmill.dedup.minhash import hash_bands

    rows, bands = hash_bands(documents.bodies)
    if documents.answers is not None:  # a long prompt that records share must not outweigh their answers
        answered, answer_bands = hash_bands(documents.answers.take(from_numpy(rows)), band_size=1)
        bands[answered] ^= answer_bands
    banded = np.empty((*bands.shape, 2), np.uint64)
    banded[..., 0], banded[..., 1] = bands ^ documents.salts[rows, None] | 1, orders[rows, None]
    return np.concatenate([entries, banded.reshape(-1, 2)])


def sort_entries(entries: Array) -> Array:
    """By both numbers. Sorting by the first alone is several times as fast, and leaves few ties."""
    entries = entries.take(np.argsort(entries[:, 0]), axis=0)
    is_tied = np.concatenate([[False], entries[1:, 0] == entries[:-1, 0], [False]])
    tied = np.flatnonzero(is_tied[1:] | is_tied[:-1])
    seconds = entries[tied, 1]
    entries[tied, 1] = seconds[np.lexsort((seconds, entries[tied, 0]))]
    return entries


def match_entries(entries: Array) -> tuple[Array, Array, Array]:
    """Of sorted entries: which are first with their key, the others' documents, and those that they repeat."""
    is_first = np.ones(len(entries), np.bool_)
    is_first[1:] = (entries[1:, 0] != entries[:-1, 0]) | ((entries[1:, 1] ^ entries[:-1, 1]) >> _ORDER_BITS > 0)
    winners = np.flatnonzero(is_first)[np.cumsum(is_first, dtype=np.int32)[~is_first] - 1]
    mask = (1 << NUMBER_BITS) - 1
    return is_first, entries[~is_first, 1] & mask, entries[winners, 1] & mask
