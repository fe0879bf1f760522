"""Find the lines, paragraphs or words that a text has more than once, by comparing their 64-bit hashes.

A `text` is an array of code points. Its spans come as two arrays, and span `n` is `text[starts[n] : ends[n]]`.
numba compiles each `subroutine`.
"""

import numpy as np
import xxhash

from shardmill.curate.compiled import mix, subroutine, unsigned
from shardmill.curate.compiled.characters import LINE_FEED
from shardmill.format.arrays import Array

_BLOCK = 64  # So many characters are hashed in one step.
# The weights are odd, so that multiplying by one modulo 2**64 loses nothing.
_WEIGHTS = np.array([xxhash.xxh3_64_intdigest(b"", seed) | 1 for seed in range(_BLOCK)], np.uint64)
_BASE = _WEIGHTS[0]
_POWERS_OF_BASE = np.array([pow(int(_BASE), power, 2**64) for power in range(_BLOCK)], np.uint64)

# A hash table is sparse while it is small, to avoid collisions. A large one is about half full, to save memory.
_SPARSE_SLOTS_PER_HASH = 8
_DENSE_SLOTS_PER_HASH = 2
_SPARE_SLOTS = 32768
_FREE = -1


@subroutine
def hash_spans(text: Array, starts: Array, ends: Array) -> Array:
    """Return a hash of each span. Each block's characters are weighted and summed, several at a time."""
    hashes = np.empty(len(starts), np.uint64)
    for span in range(len(starts)):
        value = np.uint64(ends[span] - starts[span])
        for block_start in range(starts[span], ends[span], _BLOCK):
            for offset in range(min(_BLOCK, ends[span] - block_start)):
                point = np.uint32(text[unsigned(block_start + offset)])
                value += np.uint64(point) * _WEIGHTS[offset]
            value = mix(value)
        hashes[span] = value
    return hashes


@subroutine
def hash_short_spans(text: Array, starts: Array, ends: Array) -> Array:
    """Return a hash of each span, faster than `hash_spans` if most are as short as words.

    A loop over each word would end where the processor doesn't expect it. So one loop hashes every prefix of the text,
    and a word's hash is the difference of two of those.
    """
    prefixes = np.empty(len(text) + 1, np.uint64)
    value = np.uint64(0)
    prefixes[0] = value
    for at in range(len(text)):
        value = value * _BASE + np.uint64(text[at] + 1)  # Without the 1, a leading NUL would change no hash.
        prefixes[at + 1] = value

    hashes = np.empty(len(starts), np.uint64)
    for span in range(len(starts)):
        start = unsigned(starts[span])
        end = unsigned(ends[span])
        if end - start < _BLOCK:
            hashes[span] = mix(prefixes[end] - prefixes[start] * _POWERS_OF_BASE[end - start])
        else:
            hashes[span] = hash_spans(text, starts[span : span + 1], ends[span : span + 1])[0]
    return hashes


@subroutine
def first_equal(hashes: Array) -> Array:
    """Return, for each hash, the index of the first one that equals it. That is its own index unless it is a repeat."""
    least_size = min(_SPARSE_SLOTS_PER_HASH * len(hashes), _DENSE_SLOTS_PER_HASH * len(hashes) + _SPARE_SLOTS)
    size = 4
    while size < least_size:
        size *= 2
    slot_mask = size - 1

    slots = np.full(size, _FREE, np.int32)  # An open-addressed table of indices into `hashes`.
    firsts = np.empty(len(hashes), np.int32)
    for index in range(len(hashes)):
        slot = np.int64(hashes[index]) & slot_mask
        while slots[slot] > _FREE and hashes[slots[slot]] != hashes[index]:
            slot = (slot + 1) & slot_mask
        if slots[slot] <= _FREE:
            slots[slot] = index
        firsts[index] = slots[slot]
    return firsts


@subroutine
def split_at_line_feeds(text: Array, least: int) -> tuple[Array, Array]:
    """Return the starts and ends of the spans between runs of at least `least` line feeds. Some may be empty."""
    starts = np.empty(len(text) + 1, np.int32)
    ends = np.empty(len(text) + 1, np.int32)
    starts[0] = 0
    count = 0
    run_end = 0
    for at in range(len(text)):
        if text[at] != LINE_FEED or at < run_end:
            continue
        run_end = at + 1
        while run_end < len(text) and text[run_end] == LINE_FEED:
            run_end += 1
        if run_end - at >= least:
            ends[count] = at
            count += 1
            starts[count] = run_end
    ends[count] = len(text)
    return starts[: count + 1], ends[: count + 1]


@subroutine
def count_repeats(text: Array, starts: Array, ends: Array) -> tuple[int, int]:
    """Return how many spans equal an earlier one, and their total length."""
    firsts = first_equal(hash_spans(text, starts, ends))
    count = 0
    length = 0
    for span in range(len(starts)):
        if firsts[span] != span:
            count += 1
            length += ends[span] - starts[span]
    return count, length
