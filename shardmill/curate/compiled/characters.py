"""Text as the filters see it: two arrays of one length, called `text` and `flags` throughout this package.

`text` holds the code points. `flags` holds, for each of them, a bit for every class of characters that it is in.
numba compiles each `subroutine` and `leaf`.
"""

from functools import cache

import numpy as np
import regex

from shardmill.curate.compiled import ASCII_END, leaf, read_multibyte, search_sorted, subroutine, unsigned
from shardmill.format.arrays import Array

LAST_POINT = 0x20000
"""Tables of characters end with this code point. It is a Han character, and stands for all those above it."""

SPACE = 1 << 0
LINE_END = 1 << 1  # What `str.splitlines` cuts at.
LETTER = 1 << 2
LOWER = 1 << 3  # A letter that has no case is both LOWER and UPPER.
UPPER = 1 << 4
DIGIT = 1 << 5
SYMBOL = 1 << 6  # The filter gopher doesn't count a word that has only these.
TERMINAL = 1 << 7  # It ends a sentence.
PUNCTUATION = 1 << 8
MARK = 1 << 9  # Punctuation that comes off either end of a word, as quotes do.
QUOTE = 1 << 10
CURRENCY = 1 << 11
ICON = 1 << 12  # Unicode's "other symbols", such as © and most emoji.

_TERMINALS = r"\p{Sentence_Terminal}\u17d4-\u17d6\u17d9\u17da"
_CLASSES = {
    SPACE: r"\s\x1c-\x1f",
    LINE_END: r"\n\r\v\f\x1c-\x1e\x85\u2028\u2029",
    LETTER: r"\p{L}",
    LOWER: r"\p{Ll}\p{Lo}",
    UPPER: r"\p{Lu}\p{Lo}",
    DIGIT: "0-9",
    SYMBOL: _TERMINALS + r"!-/:-@\[-`{-~\x00-\x08\x0b-\x1f\x7f-\x9f«»´–—’“”„…∶━►、〈〉《》「」【】％（），１：；～",
    TERMINAL: _TERMINALS,
    PUNCTUATION: r"\p{P}",
    MARK: r"…,:;!?¿؟¡()\[\]{}<>_#*&。？！，、；：～·।،۔؛٪",
    QUOTE: r"'\"”“`‘´’‚,„»«「」『』（）〔〕【】《》〈〉⟦⟧",
    CURRENCY: r"$£¥฿﷼\u20a0-\u20bf",
    ICON: r"\p{So}",
}

LINE_FEED = ord("\n")
DOT = ord(".")
HYPHEN = ord("-")
ELLIPSIS = ord("…")
_CARRIAGE_RETURN = ord("\r")
_APOSTROPHE = ord("'")
_CURLY_APOSTROPHE = ord("’")

LAST_ASCII = ASCII_END - 1
"""No word that we look for holds this character, so `min(point, LAST_ASCII)` makes any other script match none."""

_LONGEST_PACKED_WORD = 8  # So many bytes fit one number.


def members(character_class: str) -> Array:
    """Return, for each code point up to LAST_POINT, whether it is in a regular expression's character class."""
    is_member = np.zeros(LAST_POINT + 1, np.bool_)
    for run in regex.finditer(f"[{character_class}]+", _all_characters()):
        is_member[run.start() : run.end()] = True
    return is_member


@cache
def _all_characters() -> str:
    return "".join(map(chr, range(LAST_POINT + 1)))


@cache
def flag_table() -> Array:
    """Return the flags of each code point up to LAST_POINT."""
    table = np.zeros(LAST_POINT + 1, np.uint16)
    for flag, character_class in _CLASSES.items():
        table[members(character_class)] |= flag
    return table


@subroutine
def decode(data: Array, table: Array) -> tuple[Array, Array]:
    """Return the `text` and `flags` of one document's UTF-8 bytes. `table` is the result of `flag_table`."""
    text = np.empty(len(data), np.int32)
    flags = np.empty(len(data), np.uint16)
    at = 0
    count = 0
    while at < len(data):
        if data[unsigned(at)] < ASCII_END:
            point = int(data[unsigned(at)])
            at += 1
        else:
            point, at = read_multibyte(data, at)
        text[unsigned(count)] = point
        flags[unsigned(count)] = table[unsigned(min(point, LAST_POINT))]
        count += 1
    return text[:count], flags[:count]


@leaf
def trimmed(flags: Array, start: int, end: int) -> tuple[int, int]:
    """Return the start and end of a span without the white space at either side."""
    while start < end and flags[start] & SPACE:
        start += 1
    while start < end and flags[end - 1] & SPACE:
        end -= 1
    return start, end


@leaf
def next_line(text: Array, flags: Array, start: int) -> tuple[int, int]:
    """Return where the line from `start` ends, and where the next one starts, by the rules of `str.splitlines`."""
    end = start
    while end < len(text) and not flags[unsigned(end)] & LINE_END:
        end += 1
    if end + 1 < len(text) and text[end] == _CARRIAGE_RETURN and text[end + 1] == LINE_FEED:
        return end, end + 2
    return end, end + 1


@leaf
def ends_in_three_dots(text: Array, start: int, end: int) -> bool:
    return bool(end - start >= 3 and text[end - 1] == DOT and text[end - 2] == DOT and text[end - 3] == DOT)


def word_set(*words: str) -> Array:
    """Return a set of words, of up to 8 ASCII characters each, in a form that compiled code can search.

    Each word's bytes are packed into one number, and the numbers are sorted.
    """
    return np.sort([int.from_bytes(word.encode()) for word in words])


@leaf
def index_in_set(words: Array, text: Array, start: int, end: int) -> int:
    """Return the index of `text[start:end]` in a `word_set`, or -1. A curly apostrophe counts as a straight one."""
    if end - start > _LONGEST_PACKED_WORD:
        return -1
    packed = 0
    for at in range(start, end):
        byte = _APOSTROPHE if text[at] == _CURLY_APOSTROPHE else min(text[at], LAST_ASCII)
        packed = (packed << 8) | byte
    index = search_sorted(words, packed)
    if index < len(words) and words[index] == packed:
        return index
    return -1


@leaf
def is_in_set(words: Array, text: Array, start: int, end: int) -> bool:
    return index_in_set(words, text, start, end) >= 0
