"""Find the lines, paragraphs or runs of words that a text has more than once."""

import numpy as np

from shardmill.curate.compiled import mix, part
from shardmill.curate.compiled.characters import LINE_FEED
from shardmill.format.arrays import Array


@part
def hash_spans(text: Array, starts: Array, ends: Array) -> Array:
    hashes = np.empty(len(starts), np.uint64)
    for number in range(len(starts)):
        value = np.uint64(1)
        for at in range(starts[number], ends[number]):
            value = (value ^ np.uint64(text[at])) * np.uint64(0x9E3779B97F4A7C15)
        hashes[number] = mix(value)
    return hashes


@part
def first_equal(hashes: Array) -> Array:
    """For each, the number of the first that equals it."""
    size = 4
    while size < 2 * len(hashes):
        size *= 2
    slots, firsts = np.full(size, -1, np.int32), np.empty(len(hashes), np.int32)
    for number in range(len(hashes)):
        slot = np.int64(hashes[number]) & (size - 1)
        while slots[slot] >= 0 and hashes[slots[slot]] != hashes[number]:
            slot = (slot + 1) & (size - 1)
        if slots[slot] < 0:
            slots[slot] = number
        firsts[number] = slots[slot]
    return firsts


@part
def split_at_feeds(text: Array, least: int) -> tuple[Array, Array]:
    """The starts and ends of what lies between runs of at least so many line feeds."""
    starts, ends = np.empty(len(text) + 1, np.int32), np.empty(len(text) + 1, np.int32)
    starts[0] = at = count = 0
    while at < len(text):
        after = at
        while after < len(text) and text[after] == LINE_FEED:
            after += 1
        if after - at >= least:
            ends[count], starts[count + 1] = at, after
            count += 1
        at = after + 1
    ends[count] = len(text)
    return starts[: count + 1], ends[: count + 1]


@part
def count_repeats(text: Array, starts: Array, ends: Array) -> tuple[int, int]:
    """How many spans equal an earlier one, and their length together."""
    firsts = first_equal(hash_spans(text, starts, ends))
    count = length = 0
    for number in range(len(starts)):
        if firsts[number] != number:
            count += 1
            length += ends[number] - starts[number]
    return count, length
