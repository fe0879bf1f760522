"""Find the texts that share a run of words with a test item, for --decontaminate.

The index of the test items has two arrays. One is the sorted hashes of their runs, where the low 12 bits of each
are replaced by the number of the test file, its *source*. The other is a Bloom filter of the runs'
openings, their first `least` words. It spares nearly every word of a text from a search among the runs.

Words come as the hashes that `shingles.hash_words` gives, and text `row` has `words[edges[row] : edges[row + 1]]`.
"""

import numpy as np

from shardmill.curate.compiled import compiled, leaf, mix, search_sorted
from shardmill.curate.compiled.shingles import FACTOR
from shardmill.format.arrays import Array

_SOURCE_MASK = np.uint64(0xFFF)
_HASH_MASK = ~_SOURCE_MASK

# An opening sets a few bits of one 64-bit block of the Bloom filter, so a look-up reads memory only once.
_BITS_PER_OPENING = 3
_OPENINGS_PER_BLOCK = 2


@compiled
def hash_runs(
    words: Array, weights: Array, edges: Array, rules: tuple[int, int, int, int], only_first: bool, source: int
) -> tuple[Array, Array]:
    """Return the hashes of the openings of test items' runs, and those of the whole runs with their source.

    A run starts at each word that has weight, and goes on until it has the full weight. If it has the most words first,
    or is the whole of its item, the least weight will do. With `only_first`, runs start only where items do.
    """
    least_words, most_words, least_weight, full_weight = rules
    openings = np.empty(len(words), np.uint64)
    runs = np.empty(len(words), np.uint64)
    count = 0
    for row in range(len(edges) - 1):
        start = edges[row]
        end = edges[row + 1]
        for first in range(start, min(start + 1, end) if only_first else end):
            if not weights[first]:
                continue
            value = np.uint64(0)
            weight = 0
            size = 0
            while weight < full_weight and size < most_words and first + size < end:
                value = value * FACTOR + words[first + size]
                weight += weights[first + size]
                size += 1
                if size == least_words:
                    openings[count] = mix(value)
            may_be_light = first == start or size == most_words
            if weight >= (least_weight if may_be_light else full_weight):
                runs[count] = (mix(value) & _HASH_MASK) | np.uint64(source)
                count += 1
    return openings[:count], runs[:count]


@compiled
def make_bloom(openings: Array) -> Array:
    bloom = np.zeros(len(openings) // _OPENINGS_PER_BLOCK + 1, np.uint64)
    for opening in openings:
        block, bits = _bloom_bits(opening, len(bloom))
        bloom[block] |= bits
    return bloom


@leaf
def _bloom_bits(opening: np.uint64, blocks: int) -> tuple[np.uint64, np.uint64]:
    """Return the block of a Bloom filter that an opening's hash belongs to, and the bits that it sets there."""
    # The hash's low end picks the bits. It takes six of its own to pick one of 64.
    bits = np.uint64(0)
    for number in range(_BITS_PER_OPENING):
        position = (opening >> np.uint64(6 * number)) & np.uint64(63)
        bits |= np.uint64(1) << position
    # Its high half, as a fraction of 2**32, picks the block. That needs no division.
    high_half = opening >> np.uint64(32)
    block = (high_half * np.uint64(blocks)) >> np.uint64(32)
    return block, bits


@compiled
def find_runs(words: Array, edges: Array, least: int, most: int, bloom: Array, runs: Array) -> tuple[Array, Array]:
    """Return, for each text, the source of its first run that is in the index, and the word at which that starts.

    The source is 0 if there is no such run, and the word then means nothing.
    """
    sources = np.zeros(len(edges) - 1, np.uint16)
    first_words = np.zeros(len(edges) - 1, np.int64)
    # The hash of the last `least` words rolls along the text. A word has this weight in it when it leaves.
    leaving_weight = np.uint64(1)
    for _ in range(least):
        leaving_weight *= FACTOR

    for row in range(len(sources)):
        start = edges[row]
        end = edges[row + 1]
        opening = np.uint64(0)
        for last in range(start, end):
            first = last - least + 1
            opening = opening * FACTOR + words[last]
            if first < start:
                continue
            if first > start:
                opening -= words[first - 1] * leaving_weight
            block, bits = _bloom_bits(mix(opening), len(bloom))
            if bloom[block] & bits != bits:
                continue
            following = words[last + 1 : min(first + most, end)]
            sources[row] = _source_of_run(opening, following, runs)
            first_words[row] = first
            if sources[row]:
                break
    return sources, first_words


@leaf
def _source_of_run(opening: np.uint64, following: Array, runs: Array) -> int:
    """Return the source of the shortest run in the index that is the opening and some following words, or 0."""
    value = opening
    for added in range(len(following) + 1):
        if added:
            value = value * FACTOR + following[added - 1]
        wanted = mix(value) & _HASH_MASK
        index = search_sorted(runs, wanted)
        if index < len(runs) and runs[index] & _HASH_MASK == wanted:
            return int(runs[index] & _SOURCE_MASK)
    return 0
