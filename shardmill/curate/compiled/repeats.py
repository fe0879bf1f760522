"""Find the lines, paragraphs or runs of words that a text has more than once."""

import numpy as np
import xxhash

from shardmill.curate.compiled import mix, part
from shardmill.curate.compiled.characters import LINE_FEED
from shardmill.format.arrays import Array

_BLOCK = 64
_FACTORS = np.array([xxhash.xxh3_64_intdigest(b"", seed) | 1 for seed in range(_BLOCK)], np.uint64)
_POWERS = np.array([pow(int(_FACTORS[0]), power, 2**64) for power in range(_BLOCK)], np.uint64)


@part
def hash_spans(text: Array, starts: Array, ends: Array) -> Array:
    """Each block's characters are weighted and summed, which the processor does several at a time."""
    hashes = np.empty(len(starts), np.uint64)
    for number in range(len(starts)):
        value = np.uint64(ends[number] - starts[number])
        for start in range(starts[number], ends[number], _BLOCK):
            for place in range(min(_BLOCK, ends[number] - start)):
                value += np.uint64(np.uint32(text[np.uint64(start + place)])) * _FACTORS[place]
            value = mix(value)
        hashes[number] = value
    return hashes


@part
def hash_short_spans(text: Array, starts: Array, ends: Array) -> Array:
    """From a running hash of the text, since a loop over each word would end where the processor doesn't expect it."""
    running, value = np.empty(len(text) + 1, np.uint64), np.uint64(0)
    running[0] = value
    for at in range(len(text)):
        running[at + 1] = value = value * _FACTORS[0] + np.uint64(text[at] + 1)
    hashes = np.empty(len(starts), np.uint64)
    for number in range(len(starts)):
        start, end = np.uint64(starts[number]), np.uint64(ends[number])
        if end - start < _BLOCK:
            hashes[number] = mix(running[end] - running[start] * _POWERS[end - start])
        else:
            hashes[number] = hash_spans(text, starts[number : number + 1], ends[number : number + 1])[0]
    return hashes


@part
def first_equal(hashes: Array) -> Array:
    """For each, the number of the first that equals it."""
    size = 4
    while size < min(8 * len(hashes), 2 * len(hashes) + 32768):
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
    for place in range(len(text)):
        if text[place] == LINE_FEED and place >= at:
            at = place + 1
            while at < len(text) and text[at] == LINE_FEED:
                at += 1
            if at - place >= least:
                ends[count], starts[count + 1] = place, at
                count += 1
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
