"""MinHash with FineWeb's settings, which gives texts that are nearly the same a key in common.

A text's shingles are all its runs of 5 words. Each of 112 hash functions is applied to every shingle, and the least
value of each function is kept. Those values are hashed in 14 bands of 8. Two texts whose shingles have the Jaccard
similarity J then share a band with the chance 1 - (1 - J**8)**14.
"""

import numpy as np
import pyarrow as pa
import xxhash

from shardmill.curate.compiled import compiled, mix
from shardmill.curate.compiled.shingles import FACTOR, hash_words
from shardmill.format.arrays import Array

_SHINGLE_WORDS = 5
_BANDS = 14
_BAND_SIZE = 8
_LARGEST_HASH = 0xFFFFFFFF


def _odd_numbers(name: bytes) -> Array:
    """Return one fixed, random-looking odd number for each hash function."""
    return np.array([xxhash.xxh32_intdigest(name, seed) | 1 for seed in range(_BANDS * _BAND_SIZE)], np.uint32)


# A hash function is `shingle * factor + term`. It works in 32 bits, so that one instruction does 8 or 16 functions.
_FACTORS = _odd_numbers(b"factor")
_TERMS = _odd_numbers(b"term")


def hash_bands(texts: pa.Array, band_size: int = _BAND_SIZE) -> tuple[Array, Array]:
    """Return the indices of the texts that have enough words to compare, and a row of band hashes for each of them.

    With a smaller `band_size`, texts that are less alike share a band.
    """
    words = hash_words(texts)
    has_shingle = np.diff(words.edges) >= _SHINGLE_WORDS
    rows = np.flatnonzero(words.is_wordy & has_shingle)
    functions = _BANDS * band_size
    bands = _hash_bands(
        words=words.hashes,
        starts=words.edges[rows],
        ends=words.edges[rows + 1],
        factors=_FACTORS[:functions],
        terms=_TERMS[:functions],
    )
    return rows, bands


@compiled
def _hash_bands(words: Array, starts: Array, ends: Array, factors: Array, terms: Array) -> Array:
    bands = np.empty((len(starts), _BANDS), np.uint64)
    band_size = len(factors) // _BANDS
    minimums = np.empty(len(factors), np.uint32)
    for row in range(len(starts)):
        minimums.fill(_LARGEST_HASH)
        for first_word in range(starts[row], ends[row] - _SHINGLE_WORDS + 1):
            value = np.uint64(0)
            for word in range(_SHINGLE_WORDS):
                value = value * FACTOR + words[first_word + word]
            shingle = np.uint32(mix(value))
            for function in range(len(minimums)):
                hashed = np.uint32(shingle * factors[function] + terms[function])
                minimums[function] = min(minimums[function], hashed)

        for band in range(_BANDS):
            value = np.uint64(band + 1)  # Equal values in different bands must not match.
            for function in range(band * band_size, (band + 1) * band_size):
                value = mix(value * FACTOR + np.uint64(minimums[function]))
            bands[row, band] = value
    return bands
