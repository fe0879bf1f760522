"""Text as code points, each with flags for the classes that the filters' rules speak of."""

from functools import cache

import numpy as np
import regex

from shardmill.curate.compiled import code_point, leaf, part, search
from shardmill.format.arrays import Array

LAST = 0x20000  # a Han character, which stands for all above it
SPACE, LINE_END, LETTER, LOWER, UPPER, DIGIT, SYMBOL, TERMINAL = (1 << bit for bit in range(8))
PUNCTUATION, MARK, QUOTE, CURRENCY, ICON = (1 << bit for bit in range(8, 13))
LINE_FEED, DOT, HYPHEN, ELLIPSIS = map(ord, "\n.-…")

_TERMINAL = r"\p{Sentence_Terminal}\u17d4-\u17d6\u17d9\u17da"
_CLASSES = {
    SPACE: r"\s\x1c-\x1f",
    LINE_END: r"\n\r\v\f\x1c-\x1e\x85\u2028\u2029",
    LETTER: r"\p{L}",
    LOWER: r"\p{Ll}\p{Lo}",
    UPPER: r"\p{Lu}\p{Lo}",
    DIGIT: "0-9",
    SYMBOL: _TERMINAL + r"!-/:-@\[-`{-~\x00-\x08\x0b-\x1f\x7f-\x9f«»´–—’“”„…∶━►、〈〉《》「」【】％（），１：；～",
    TERMINAL: _TERMINAL,
    PUNCTUATION: r"\p{P}",
    MARK: r"…,:;!?¿؟¡()\[\]{}<>_#*&。？！，、；：～·।،۔؛٪",  # these come off either end of a word, as quotes do
    QUOTE: r"'\"”“`‘´’‚,„»«「」『』（）〔〕【】《》〈〉⟦⟧",
    CURRENCY: r"$£¥฿﷼\u20a0-\u20bf",
    ICON: r"\p{So}",
}


def members(pattern: str) -> Array:
    """Whether each code point up to LAST is in a class of a regular expression."""
    found = np.zeros(LAST + 1, np.bool_)
    for run in regex.finditer(f"[{pattern}]+", _all_characters()):
        found[run.start() : run.end()] = True
    return found


@cache
def _all_characters() -> str:
    return "".join(map(chr, range(LAST + 1)))


@cache
def flag_table() -> Array:
    return np.asarray(sum(flag * members(pattern) for flag, pattern in _CLASSES.items()), np.uint16)


@part
def decode(data: Array, table: Array) -> tuple[Array, Array]:
    text, flags = np.empty(len(data), np.int32), np.empty(len(data), np.uint16)
    at = count = 0
    while at < len(data):
        if data[np.uint64(at)] < 0x80:  # an index that may be negative costs a test
            point, at = int(data[np.uint64(at)]), at + 1
        else:
            point, at = code_point(data, at)
        text[np.uint64(count)], flags[np.uint64(count)] = point, table[np.uint64(min(point, LAST))]
        count += 1
    return text[:count], flags[:count]


@leaf
def trimmed(flags: Array, start: int, end: int) -> tuple[int, int]:
    while start < end and flags[start] & SPACE:
        start += 1
    while start < end and flags[end - 1] & SPACE:
        end -= 1
    return start, end


@leaf
def next_line(text: Array, flags: Array, start: int) -> tuple[int, int]:
    """Where a line of `str.splitlines` ends, and where the next starts."""
    end = start
    while end < len(text) and not flags[np.uint64(end)] & LINE_END:
        end += 1
    return end, end + 1 + (end + 1 < len(text) and text[end] == 13 and text[end + 1] == LINE_FEED)


@leaf
def ends_in_dots(text: Array, start: int, end: int) -> bool:
    return bool(end - start >= 3 and text[end - 1] == DOT and text[end - 2] == DOT and text[end - 3] == DOT)


def spelled(*words: str) -> Array:
    """Words of up to 8 ASCII characters as sorted numbers, for `place_among`."""
    return np.sort([int.from_bytes(word.replace("’", "'").encode()) for word in words])


@leaf
def place_among(words: Array, text: Array, start: int, end: int) -> int:
    """Which of the `spelled` words this is, or -1."""
    if end - start > 8:
        return -1
    number = 0
    for at in range(start, end):
        number = number << 8 | (39 if text[at] == 0x2019 else min(text[at], 127))
    place = search(words, number)
    return place if place < len(words) and words[place] == number else -1
