"""A *drop* says that one document repeats another. It is two uint64, as an entry in `keys.py` is, and sorted alike.

    first:   the document's number, moved left by some bits | 1 bit, which is 0 for an exact duplicate and 1 for a near
    second:  the number of the document that it repeats, among those of all shards

While drops are sorted, their documents are numbered over all shards. Those numbers are moved to the highest bits, so
that the leading digits divide the drops evenly. In a shard's own list they count from that shard's first document, and
are moved by one bit.
"""

import numpy as np

from shardmill.format.arrays import Array

SHIFT_IN_SHARD = 1


def shift_for_sorting(documents: int) -> int:
    """Return how far to move the numbers of this many documents, so that the largest fills the highest bits."""
    return 64 - documents.bit_length()


def pack_drops(documents: Array, is_near: Array | int, originals: Array, shift: int) -> Array:
    """Return a drop for each of the numbered `documents`. `originals` are the numbers of those that they repeat."""
    return np.stack([(documents << shift) | is_near, originals], axis=1)


def dropped_documents(drops: Array, shift: int) -> Array:
    numbers: Array = drops[:, 0] >> shift
    return numbers


def originals_of(drops: Array) -> Array:
    return drops[:, 1]


def first_drop_of_each(drops: Array, shift: int) -> Array:
    """Return one of each document's sorted drops: an exact one if it has any, and that with the earliest original."""
    documents = dropped_documents(drops, shift)
    is_first = np.ones(len(drops), np.bool_)
    is_first[1:] = documents[1:] != documents[:-1]
    firsts: Array = drops[is_first]
    return firsts


def digest_drops(drops: Array) -> int:
    """Return a hash of which documents are dropped, and as which kind.

    It is a sum of one hash for each drop, so the digests of a list's pieces add up to the same however it is divided.
    """
    hashes = drops[:, 0] + np.uint64(1)  # A 0 would stay 0, and add nothing to the sum.
    # These rounds scramble the bits. The factors are SplitMix64's constants.
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        hashes *= np.uint64(factor)
        hashes ^= hashes >> 32
    return int(hashes.sum())


def add_digests(first: int, second: int) -> int:
    return (first + second) % 2**64
