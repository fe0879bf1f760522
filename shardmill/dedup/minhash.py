"""MinHash, which gives texts that are nearly the same a key in common, and a sketch by which to confirm the match.

A text's shingles are all its runs of 5 words. Each of 128 hash functions is applied to every shingle, and the least
value of each function is kept. Two texts whose shingles have the Jaccard similarity J have the same least value with
the chance J.

The values are hashed in 18 *bands* of 7. Texts that share a band are only candidates, since pages with one template
have bands that come wholly from it. The *sketch* has 4 bits of every value, and `sketches.py` compares those.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from shardmill.curate.compiled import compiled, mix
from shardmill.curate.compiled.shingles import FACTOR, hash_words
from shardmill.curate.documents import Documents
from shardmill.dedup.sketches import BITS_PER_VALUE, FUNCTIONS, SKETCH_WORDS
from shardmill.format.arrays import Array, offsets

_SHINGLE_WORDS = 5
_BANDS = 18
_BAND_SIZE = 7
_OF_TRAINED_TEXTS = 3  # So many of a band's values are from a record's trained texts, if it has a prompt too.
_LARGEST_HASH = 0xFFFFFFFF
_VALUES_PER_WORD = FUNCTIONS // SKETCH_WORDS
_SCRAMBLER = np.uint32(0x9E3779B1)


def _odd_numbers(name: bytes) -> Array:
    """Return one fixed, random-looking odd number for each hash function."""
    return np.array([xxhash.xxh32_intdigest(name, seed) | 1 for seed in range(FUNCTIONS)], np.uint32)


# A hash function is `shingle * factor + term`. It works in 32 bits, so that one instruction does 8 or 16 functions.
_FACTORS = _odd_numbers(b"factor")
_TERMS = _odd_numbers(b"term")


class Signatures(NamedTuple):
    """What is kept of the documents that have enough words to compare. Each array has a row for each of those."""

    places: Array  # its place among the documents
    bands: Array
    sketches: Array  # one sketch, or two side by side for a record with several texts


def sign(documents: Documents) -> Signatures:
    places, values = _least_values(documents.bodies)
    if documents.trained is None:
        return Signatures(places, _hash_bands(values), _sketch(values))
    trained = _joint_values(documents.trained)[places]
    # Bands of the whole text alone would be shared by all the records that have one long prompt.
    is_of_trained = np.arange(FUNCTIONS) % _BAND_SIZE < _OF_TRAINED_TEXTS
    bands = _hash_bands(np.where(is_of_trained, trained, values))
    return Signatures(places, bands, np.hstack([_sketch(values), _sketch(trained)]))


def _joint_values(trained: pa.Array) -> Array:
    """Return values that two documents share only where each of their trained texts shares its own."""
    texts = trained.flatten()
    owners = np.repeat(np.arange(len(trained)), np.diff(offsets(trained)))
    # A text that has too few words to compare gets the hash of its bytes, and so must be equal.
    values = np.empty((len(texts), FUNCTIONS), np.uint32)
    values[:] = np.array([xxhash.xxh32_intdigest(text.encode()) for text in texts.to_pylist()], np.uint32)[:, None]
    places, of_wordy_texts = _least_values(texts)
    values[places] = of_wordy_texts
    # Each is weighed by its place in the record, so that a chosen and a rejected answer can't stand for each other.
    places_in_record = np.arange(len(owners)) - owners.searchsorted(owners)
    values *= (2 * places_in_record + 1).astype(np.uint32)[:, None]
    joint = np.zeros((len(trained), FUNCTIONS), np.uint32)
    np.add.at(joint, owners, values)
    return joint


def _least_values(texts: pa.Array) -> tuple[Array, Array]:
    """Return the indices of the texts that have enough words to compare, and a row of least values for each."""
    words = hash_words(texts)
    has_shingle = np.diff(words.edges) >= _SHINGLE_WORDS
    rows = np.flatnonzero(words.is_wordy & has_shingle)
    return rows, _minimize(words.hashes, words.edges[rows], words.edges[rows + 1], _FACTORS, _TERMS)


@compiled
def _minimize(words: Array, starts: Array, ends: Array, factors: Array, terms: Array) -> Array:
    values = np.empty((len(starts), len(factors)), np.uint32)
    least = np.empty(len(factors), np.uint32)
    for row in range(len(starts)):
        least.fill(_LARGEST_HASH)
        for first_word in range(starts[row], ends[row] - _SHINGLE_WORDS + 1):
            value = np.uint64(0)
            for word in range(_SHINGLE_WORDS):
                value = value * FACTOR + words[first_word + word]
            shingle = np.uint32(mix(value))
            for function in range(len(least)):
                hashed = np.uint32(shingle * factors[function] + terms[function])
                least[function] = min(least[function], hashed)
        for function in range(len(least)):
            values[row, function] = least[function]
    return values


@compiled
def _hash_bands(values: Array) -> Array:
    bands = np.empty((len(values), _BANDS), np.uint64)
    for row in range(len(values)):
        for band in range(_BANDS):
            value = np.uint64(band + 1)  # Equal values in different bands must not match.
            for function in range(band * _BAND_SIZE, (band + 1) * _BAND_SIZE):
                value = value * FACTOR + np.uint64(values[row, function])
            bands[row, band] = mix(value)
    return bands


@compiled
def _sketch(values: Array) -> Array:
    sketches = np.empty((len(values), SKETCH_WORDS), np.uint64)
    for row in range(len(values)):
        for word in range(SKETCH_WORDS):
            bits = np.uint64(0)
            for function in range(word * _VALUES_PER_WORD, (word + 1) * _VALUES_PER_WORD):
                # A least value has only zeros at its top, and its lowest bits depend on few of the shingle's.
                scrambled = np.uint64(np.uint32(values[row, function] * _SCRAMBLER))
                bits = (bits << np.uint64(BITS_PER_VALUE)) | (scrambled >> np.uint64(32 - BITS_PER_VALUE))
            sketches[row, word] = bits
    return sketches
