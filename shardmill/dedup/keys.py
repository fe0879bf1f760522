"""The keys that duplicates share, and how documents with equal keys are paired.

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
from shardmill.format.arrays import Array

NUMBER_BITS = 40
_RANK_AND_NUMBER_BITS = 42
_NUMBER_MASK = 2**NUMBER_BITS - 1

EXACT = "exact"
NEAR = "near"
KINDS = (EXACT, NEAR)
"""The kinds of duplicate, by the lowest bit of the key that they share."""


class Rank(IntEnum):
    """Of two duplicates the lower rank stays, so that training never keeps a copy of a held-out document."""

    HELD_OUT = 0
    MOVED_TO_VALIDATION = 1
    TRAINING = 2


class Keys(NamedTuple):
    """What a scan stores of some documents."""

    entries: Array
    sketches: Array | None
    """With --dedup near, a row for each document that has bands: its number, and then its sketch."""


def make_keys(documents: Documents, ranks: Array, first: int, *, near: bool) -> Keys:
    """Return the documents' keys. `first` is the number of the document in row 0 of their batch."""
    numbers = (documents.rows + first).astype(np.uint64)
    ranks_and_numbers = (ranks.astype(np.uint64) << NUMBER_BITS) | numbers
    high, low = documents.hashes.T
    firsts = (high >> 1) << 1
    seconds = (low << _RANK_AND_NUMBER_BITS) | ranks_and_numbers
    whole_texts: Array = np.stack([firsts, seconds], axis=1)[documents.has_text]
    if not near:
        return Keys(whole_texts, sketches=None)

    from shardmill.dedup.minhash import sign  # It loads numba, which --dedup exact doesn't need.

    places, bands, sketches = sign(documents)
    of_bands = np.empty((*bands.shape, 2), np.uint64)
    of_bands[..., 0] = (bands ^ documents.salts[places, None]) | 1
    of_bands[..., 1] = ranks_and_numbers[places, None]
    return Keys(np.concatenate([whole_texts, of_bands.reshape(-1, 2)]), np.column_stack([numbers[places], sketches]))


def document_numbers(entries: Array) -> Array:
    numbers: Array = entries[:, 1] & _NUMBER_MASK
    return numbers


def is_near(entries: Array) -> Array:
    """Return 1 for each entry of a band, and 0 for each of a whole text. A drop has its kind in the same bit."""
    bits: Array = entries[:, 0] & 1
    return bits


def sort_entries(entries: Array, *, only_tied: bool = False) -> Array:
    """Return the entries sorted by their first two numbers.

    `only_tied` allows it to leave out those whose first number no other entry has, which spares most of the work.
    """
    # Sorting plain numbers is several times as fast as sorting indices. So each entry's index takes the place of the
    # lowest bits of its first number, and the few entries that tie without those bits are then put in order.
    index_bits = len(entries).bit_length()
    packed = entries[:, 0] >> index_bits
    packed <<= index_bits
    packed |= np.arange(len(entries), dtype=np.uint64)
    packed.sort()
    ties_with_previous = _equals_previous(packed >> index_bits)
    is_tied = ties_with_previous | _of_next(ties_with_previous)
    packed &= 2**index_bits - 1
    order = packed.view(np.int64)

    tied = order[is_tied]
    _order_ties(entries, tied, groups=np.cumsum(~ties_with_previous[is_tied], dtype=np.int32))
    order[is_tied] = tied
    return entries.take(tied if only_tied else order, axis=0)


def _order_ties(entries: Array, tied: Array, groups: Array) -> None:
    """Sort the indices within each group by their entries. A scan's keys come in order, so few groups need it."""
    firsts, seconds = entries[:, 0][tied], entries[:, 1][tied]
    is_falling = (firsts[1:] < firsts[:-1]) | ((firsts[1:] == firsts[:-1]) & (seconds[1:] < seconds[:-1]))
    needs_sorting = np.isin(groups, groups[1:][is_falling], kind="table")
    firsts, seconds = firsts[needs_sorting], seconds[needs_sorting]
    tied[needs_sorting] = tied[needs_sorting][np.lexsort((seconds, firsts))]


class Pairs(NamedTuple):
    """The numbers of some documents, and of the earlier document that each shares a key with."""

    documents: Array
    originals: Array


class Matches(NamedTuple):
    """What is found among sorted entries."""

    exact: Pairs
    """Each document whose whole text is repeated, with the first that has this text."""
    candidates: Pairs
    """Each document that shares a band, with the last one before it that has this band."""
    rest: Array | None
    """The entries that are needed to find the matches with other parts of the corpus."""


def find_matches(entries: Array, *, is_complete: bool) -> Matches:
    """Compare sorted entries with their neighbours.

    `is_complete` says that all entries with these keys are here. Otherwise they are those of a stretch of the corpus,
    and the `rest` of all stretches is sorted again. The pairs come out the same however the corpus is divided.
    """
    has_previous_key = _equals_previous(entries[:, 0]) & _equals_previous(entries[:, 1] >> _RANK_AND_NUMBER_BITS)
    is_band = is_near(entries).astype(np.bool_)

    repeats = np.flatnonzero(has_previous_key & ~is_band)
    key_starts = np.flatnonzero(~has_previous_key)
    first_with_key = key_starts[key_starts.searchsorted(repeats) - 1]
    exact = Pairs(document_numbers(entries[repeats]), document_numbers(entries[first_with_key]))
    del key_starts

    follows = has_previous_key & is_band
    if not is_complete:  # Another stretch may have a document that goes between two ranks.
        follows &= _equals_previous(entries[:, 1] >> NUMBER_BITS)
    # An entry that stands twice was paired in an earlier round, and is here only for those that come after it.
    is_second_copy = follows & _equals_previous(entries[:, 1])
    later = np.flatnonzero(follows & ~is_second_copy & ~_of_next(is_second_copy))
    candidates = Pairs(document_numbers(entries[later]), document_numbers(entries[later - 1]))
    if is_complete:
        return Matches(exact, candidates, rest=None)

    is_first = np.where(is_band, ~follows, ~has_previous_key)
    lasts = entries[follows & ~_of_next(follows)]
    return Matches(exact, candidates, rest=np.concatenate([entries[is_first], lasts, lasts]))


def _equals_previous(values: Array) -> Array:
    equal = np.zeros(len(values), np.bool_)
    equal[1:] = values[1:] == values[:-1]
    return equal


def _of_next(flags: Array) -> Array:
    """Return, for each item, the flag of the item after it."""
    shifted = np.zeros_like(flags)
    shifted[:-1] = flags[1:]
    return shifted
