"""How much each word of a test item says. A match needs words that weigh as much as 13 ordinary ones.

Counting to 20, reciting the alphabet or the months, or saying one word again and again is no sign of a copied item.
"""

import string
from functools import cache

import numpy as np

from shardmill.curate.compiled.shingles import Words, hash_words
from shardmill.format.arrays import Array, string_array

WHOLE = 2
"""The weight of an ordinary word. A Chinese character has half of it, since most words have two."""

_LARGEST_COUNT = 9999
_BETWEEN_SERIES = 10**6
_NAMED_SERIES = [
    "january february march april may june july august september october november december",
    "jan feb mar apr may jun jul aug sep oct nov dec",
    "sunday monday tuesday wednesday thursday friday saturday sunday",
    "sun mon tue wed thu fri sat sun",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty",
    "i ii iii iv v vi vii viii ix x xi xii xiii xiv xv xvi xvii xviii xix xx",
    " ".join("一二三四五六七八九十"),
    " ".join("αβγδεζηθικλμνξοπρστυφχψω"),
    " ".join("абвгдежзийклмнопрстуфхцчшщъыьэюя"),
    " ".join(string.ascii_lowercase),
]
_HAN_BLOCKS = (range(0x3400, 0x4DC0), range(0x4E00, 0xA000))


def weigh(words: Words) -> Array:
    """Return each word's weight. It is 0 for one that follows from the two before it in its text."""
    hashes = words.hashes
    weights = np.where(_look_up(hashes, *_han()) > 0, WHOLE // 2, WHOLE).astype(np.uint8)
    place_in_text = np.arange(len(hashes)) - np.repeat(words.edges[:-1], np.diff(words.edges))
    ordinals = _look_up(hashes, *_ordinals())
    steps = ordinals - np.roll(ordinals, 1)
    is_foreseeable = (steps == np.roll(steps, 1)) & (ordinals > 0) & (place_in_text >= 2)
    for distance in (1, 2):  # With 2, a word stands between the items, as in "page 1 page 2".
        is_next = (ordinals > 0) & (abs(ordinals - np.roll(ordinals, distance)) == 1)
        is_repeat = hashes == np.roll(hashes, distance)
        is_foreseeable |= (is_next | is_repeat) & (place_in_text >= distance)
    weights[is_foreseeable] = 0
    return weights


@cache
def _ordinals() -> tuple[Array, Array]:
    """Return the table of the words that have a place in a series. A word of two series counts for the later."""
    ordinals: dict[str, int] = {}
    for number, series in enumerate(_NAMED_SERIES, start=2):
        ordinals |= {word: number * _BETWEEN_SERIES + place for place, word in enumerate(series.split())}
    for count in range(_LARGEST_COUNT + 1):
        ordinals |= dict.fromkeys([str(count), f"{count:02}", f"{count:03}"], _BETWEEN_SERIES + count)
    return _table(ordinals)


@cache
def _han() -> tuple[Array, Array]:
    return _table({chr(point): 1 for block in _HAN_BLOCKS for point in block})


def _table(values: dict[str, int]) -> tuple[Array, Array]:
    """Return the sorted hashes of some words, and the value of each."""
    words = hash_words(string_array(list(values)))
    is_one_word = np.diff(words.edges) == 1
    hashes = words.hashes[words.edges[:-1][is_one_word]]
    order = np.argsort(hashes)
    return hashes[order], np.array(list(values.values()))[is_one_word][order]


def _look_up(hashes: Array, known: Array, values: Array) -> Array:
    """Return the value of each word, or 0 if the table lacks it."""
    places = np.minimum(known.searchsorted(hashes), len(known) - 1)
    return np.where(known[places] == hashes, values[places], 0)
