"""A *sketch* has 4 bits of each of a text's 128 MinHash values, in 8 uint64. Two sketches show how alike two texts are.

A record with several texts has two sketches side by side: one of the whole, and one of the texts that are trained on.
"""

import numpy as np

from shardmill.format.arrays import Array

FUNCTIONS = 128
BITS_PER_VALUE = 4
SKETCH_WORDS = FUNCTIONS * BITS_PER_VALUE // 64

_MOST_DIFFERENCES = 28
"""This stands for a Jaccard similarity of 0.77. At 0.85 about 18 values differ, and at 0.6 about 48."""
_LOWEST_BIT_OF_EACH_VALUE = np.uint64(0x1111111111111111)


def are_alike(sketches: Array, others: Array) -> Array:
    """Return whether the two documents of each row are near-duplicates."""
    differing: Array = sketches ^ others
    differing |= differing >> 2
    differing |= differing >> 1
    by_word = np.bitwise_count(differing & _LOWEST_BIT_OF_EACH_VALUE)
    by_sketch = by_word.reshape(len(by_word), sketches.shape[1] // SKETCH_WORDS, SKETCH_WORDS).sum(axis=2)
    alike: Array = (by_sketch <= _MOST_DIFFERENCES).all(axis=1)
    return alike
