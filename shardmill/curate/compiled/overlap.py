"""Find runs of words that test items have.

An index is a Bloom filter of each run's first words, and then the runs' hashes in order. The low byte of a hash is
replaced by the number of the --decontaminate that it came from.
"""

import numpy as np

from shardmill.curate.compiled import compiled, leaf, mix, search
from shardmill.curate.compiled.shingles import FACTOR
from shardmill.format.arrays import Array

_SOURCE = np.uint64(0xFF)


@compiled
def hash_runs(words: Array, edges: Array, is_used: Array, least: int, most: int, source: int) -> tuple[Array, Array]:
    """Of each run of `most` words, or each whole item that is shorter: its first `least` words, and all of it."""
    openings, runs, count = np.empty(len(words), np.uint64), np.empty(len(words), np.uint64), 0
    for row in range(len(edges) - 1):
        size = min(edges[row + 1] - edges[row], most)
        for at in range(edges[row], edges[row + 1] - size + 1 if size >= least and is_used[row] else 0):
            value = np.uint64(0)
            for word in range(size):
                value = value * FACTOR + words[at + word]
                if word + 1 == least:
                    openings[count] = mix(value)
            runs[count] = mix(value) & ~_SOURCE | np.uint64(source)
            count += 1
    return openings[:count], runs[:count]


@leaf
def _bloom_place(opening: np.uint64, size: int) -> tuple[np.uint64, np.uint64]:
    bits = np.uint64(0)
    for shift in range(0, 18, 6):
        bits |= np.uint64(1) << (opening >> np.uint64(shift) & np.uint64(63))
    return (opening >> np.uint64(32)) * np.uint64(size) >> np.uint64(32), bits


@compiled
def make_bloom(openings: Array) -> Array:
    bloom = np.zeros(len(openings) // 2 + 1, np.uint64)
    for opening in openings:
        place, bits = _bloom_place(opening, len(bloom))
        bloom[place] |= bits
    return bloom


@compiled
def find_runs(words: Array, edges: Array, least: int, most: int, bloom: Array, runs: Array) -> tuple[Array, Array]:
    """For each text, the source of its first run that is in the index, or 0. And the word at which that starts."""
    sources, places = np.zeros(len(edges) - 1, np.uint16), np.zeros(len(edges) - 1, np.int64)
    leaving = np.uint64(1)
    for _ in range(least):
        leaving *= FACTOR
    for row in range(len(sources)):
        start, end, opening = edges[row], edges[row + 1], np.uint64(0)
        for last in range(start, end):
            first = last - least + 1
            opening = opening * FACTOR + words[last] - (words[first - 1] * leaving if first > start else np.uint64(0))
            place, bits = _bloom_place(mix(opening), len(bloom))
            if first >= start and bloom[place] & bits == bits:
                sources[row], places[row] = _source(opening, words[last + 1 : min(first + most, end)], runs), first
                if sources[row]:
                    break
    return sources, places


@leaf
def _source(value: np.uint64, following: Array, runs: Array) -> int:
    for size in range(len(following) + 1):
        if size:
            value = value * FACTOR + following[size - 1]
        wanted = mix(value) & ~_SOURCE
        place = search(runs, wanted)
        if place < len(runs) and runs[place] & ~_SOURCE == wanted:
            return int(runs[place] & _SOURCE)
    return 0
