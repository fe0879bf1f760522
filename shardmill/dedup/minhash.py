"""MinHash with FineWeb's settings. Texts of Jaccard similarity J share a band with chance 1 - (1 - J**8)**14."""

import numpy as np
import pyarrow as pa
import xxhash

from shardmill.curate.compiled import compiled, mix
from shardmill.curate.compiled.shingles import FACTOR, hash_words
from shardmill.format.arrays import Array

_SHINGLE, _BANDS, _ROWS = 5, 14, 8
_FACTORS, _TERMS = (
    np.array([xxhash.xxh32_intdigest(name, seed) | 1 for seed in range(_BANDS * _ROWS)], np.uint32)
    for name in (b"factor", b"term")
)


def hash_bands(texts: pa.Array, band_size: int = _ROWS) -> tuple[Array, Array]:
    """The rows of the texts that have enough words to compare, and the hashes of their bands."""
    words, count = hash_words(texts), _BANDS * band_size
    rows = np.flatnonzero(words.is_wordy & (np.diff(words.edges) >= _SHINGLE))
    return rows, _hash_bands(words.hashes, words.edges[rows], words.edges[rows + 1], _FACTORS[:count], _TERMS[:count])


@compiled
def _hash_bands(words: Array, starts: Array, ends: Array, factors: Array, terms: Array) -> Array:
    bands, least = np.empty((len(starts), _BANDS), np.uint64), np.empty(len(factors), np.uint32)
    band_size = len(factors) // _BANDS
    for row in range(len(starts)):
        least.fill(0xFFFFFFFF)
        for at in range(starts[row], ends[row] - _SHINGLE + 1):
            value = np.uint64(0)
            for word in range(_SHINGLE):
                value = value * FACTOR + words[at + word]
            shingle = np.uint32(mix(value))
            for number in range(len(least)):  # in 32 bits, so that one instruction does 8 or 16
                least[number] = min(least[number], np.uint32(shingle * factors[number] + terms[number]))
        for band in range(_BANDS):
            value = np.uint64(band + 1)
            for number in range(band * band_size, (band + 1) * band_size):
                value = mix(value * FACTOR + np.uint64(least[number]))
            bands[row, band] = value
    return bands
