"""The hashes from which the reader takes all its randomness. Saved states depend on every bit of them.

They are SplitMix64, written out here because NumPy's generators may change between releases.
"""

import numpy as np

from shardmill.format.arrays import Array

# Each use of the hash has a salt of its own, so that the shuffles of one seed are unrelated.
GROUPS_SALT = 1
SAMPLES_SALT = 2
FIRST_MIX_SALT = 3
LANES_SALT = 4

_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def hashes(positions: Array, *context: int) -> Array:
    """Return a 64-bit hash of each position. The `context`, such as a seed, an epoch and a salt, picks the hash."""
    key = np.zeros(1, np.uint64)
    for number in context:
        key = _splitmix64(key ^ np.uint64(number % 2**64))
    return _splitmix64(key + positions.astype(np.uint64) * _GAMMA)


def permutation(count: int, *context: int) -> Array:
    """Return the numbers below `count` in an order that depends only on the `context`."""
    # The hash is one to one, so there are no ties for the sort to break.
    return np.argsort(hashes(np.arange(count), *context))


def _splitmix64(values: Array) -> Array:
    values = values + _GAMMA
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = values ^ (values >> np.uint64(31))
    return mixed
