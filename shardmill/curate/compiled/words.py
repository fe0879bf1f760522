"""Cut a text into words as the filters count them.

datatrove's thresholds were set with spaCy's English tokenizer, for which a comma is a word and "don't" is two. This
follows its rules closely enough for the verdicts to agree. The text is first cut into *pieces*, which are what stands
between spaces. Prefixes and suffixes then come off each piece, and what is left is cut around its infixes.

`text` holds the code points, and `flags` the classes of each, as in `characters.py`. numba compiles each `subroutine`
and `leaf`.
"""

import string

import numpy as np

from shardmill.curate.compiled import leaf, subroutine, unsigned
from shardmill.curate.compiled.characters import (
    CURRENCY,
    DIGIT,
    DOT,
    ELLIPSIS,
    HYPHEN,
    ICON,
    LETTER,
    LOWER,
    MARK,
    QUOTE,
    SPACE,
    UPPER,
    is_in_set,
    word_set,
)
from shardmill.format.arrays import Array

_ABBREVIATIONS = (
    *("Mr", "Mrs", "Ms", "Messrs", "Dr", "Prof", "Rev", "Gen", "Gov", "Sen", "Rep", "Adm", "Jr", "St", "Mt"),
    *("Inc", "Ltd", "Co", "co", "Corp", "Bros", "Ph.D", "vs", "e.g", "E.g", "i.e", "I.e", "a.m", "p.m"),
    *("Jan", "Feb", "Mar", "Apr", "Jun", "Jul", "Aug", "Sep", "Sept", "Oct", "Nov", "Dec"),
    *("Calif", "Fla", "Mass", "Va", "Wash"),
    *string.ascii_lowercase,
)
_NEVER_CUT = word_set(
    *(f"{abbreviation}." for abbreviation in _ABBREVIATIONS),
    *("and/or", "w/o", "C++", ":)", ":(", ";)", ":-)", ":D"),
)
_POSSESSIVES = word_set("'s", "'S")
_CONTRACTIONS = word_set("n't", "'ll", "'re", "'ve", "'d", "'m")
_SHORTEST_CONTRACTION = 2
_LONGEST_CONTRACTION = 3
_UNITS = word_set(
    *("%", "+", "m", "km", "cm", "mm", "nm", "in", "ft", "yd", "ha", "g", "kg", "mg", "t", "lb", "oz", "mph", "km/h"),
    *("K", "M", "G", "T", "kb", "KB", "mb", "MB", "gb", "GB", "tb", "TB", "am", "pm"),
)
_LONGEST_UNIT = 4
_LONGEST_DASH = 3
_SHORTEST_TOP_LEVEL_DOMAIN = 2

_COMMA = ord(",")
_COLON = ord(":")
_SLASH = ord("/")
_PLUS = ord("+")
_NO_BREAK_SPACE = 0xA0


def _points(characters: str) -> tuple[int, ...]:
    return tuple(map(ord, characters))


_PREFIX_SIGNS = _points("§%=–—")
_SUFFIX_SIGNS = _points("–—")
_SIGNS_BEFORE_FULL_STOP = _points("%-+")
_ARITHMETIC_SIGNS = _points("+-*^")
_DASHES = _points("-–—~")
_JOINING_SIGNS = _points(":<>=/")
_SIGNS_AFTER_HOST = _points("/?#")
_SIGNS_IN_ADDRESS = _points("-@_")


@subroutine
def find_words(text: Array, flags: Array) -> tuple[Array, Array]:
    """Return where each word starts, and where it ends."""
    starts = np.empty(len(text), np.int32)
    ends = np.empty(len(text), np.int32)
    is_cut = np.zeros(len(text) + 1, np.bool_)
    edges, non_letters_before = _find_pieces(flags)
    count = 0
    for edge in range(0, len(edges), 2):
        start = int(edges[edge])
        end = int(edges[edge + 1])
        non_letters = non_letters_before[edge + 1] - non_letters_before[edge]
        starts[count] = start
        # A piece of only letters is one word. Of the others, a word and its comma is by far the commonest.
        if non_letters == 1 and text[end - 1] == _COMMA and end - start > 1:
            ends[count] = end - 1
            count += 1
            starts[count] = end - 1
        elif non_letters:
            _cut_piece(text, flags, start, end, is_cut)
            for at in range(start + 1, end):
                if is_cut[at]:
                    ends[count] = at
                    count += 1
                    starts[count] = at
        ends[count] = end
        count += 1
    return starts[:count], ends[:count]


@subroutine
def _find_pieces(flags: Array) -> tuple[Array, Array]:
    """Return the pieces' edges, a start and then an end for each, and how many non-letters come before each edge.

    The loop has no branch, since the processor would guess wrong at the end of every word. So each place is written
    down as if it were an edge, and the count moves on only if it is one.
    """
    edges = np.empty(len(flags) + 2, np.int32)
    non_letters_before = np.empty(len(flags) + 2, np.int32)
    count = unsigned(0)
    non_letters = 0  # Spaces don't count.
    was_space = True
    for at, flag in enumerate(flags):
        edges[count] = at
        non_letters_before[count] = non_letters
        is_space = flag & SPACE != 0
        is_edge = is_space != was_space
        is_non_letter = flag & (SPACE | LETTER) == 0
        count += unsigned(is_edge)
        non_letters += int(is_non_letter)
        was_space = is_space
    if not was_space:
        edges[count] = len(flags)
        non_letters_before[count] = non_letters
        count += unsigned(1)
    return edges[:count], non_letters_before[:count]


@leaf
def _cut_piece(text: Array, flags: Array, start: int, end: int, is_cut: Array) -> None:
    """Set `is_cut` at each place within a piece where a new word starts."""
    # Take a prefix and a suffix off in turn, until there is neither.
    while start < end:
        if is_in_set(_NEVER_CUT, text, start, end):
            return
        new_start = _prefix_end(text, flags, start, end)
        is_cut[new_start] = True
        if new_start == end:
            return
        if new_start > start and is_in_set(_NEVER_CUT, text, new_start, end):
            return
        new_end = _suffix_start(text, flags, new_start, end)
        is_cut[new_end] = True
        if new_start == start and new_end == end:
            break
        start = new_start
        end = new_end

    for size in range(_SHORTEST_CONTRACTION, _LONGEST_CONTRACTION + 1):
        if size < end - start and is_in_set(_CONTRACTIONS, text, end - size, end):
            is_cut[end - size] = True

    if _is_address(text, flags, start, end):
        return
    at = start + 1
    while at < end:
        infix_end = _infix_end(text, flags, at, end)
        if infix_end > at:
            is_cut[at] = True
            is_cut[infix_end] = True
            at = infix_end
        else:
            at += 1


@leaf
def _prefix_end(text: Array, flags: Array, start: int, end: int) -> int:
    """Return where a prefix such as "(" or "$" ends, or `start` if there is none."""
    first = text[start]
    if first == DOT:  # Several dots are a prefix, but the one of ".5" isn't.
        dots_end = _end_of_same(text, start, end)
        return dots_end if dots_end > start + 1 else start
    if first == _PLUS:  # The sign of "+5" stays on.
        is_before_digit = start + 1 < end and flags[start + 1] & DIGIT
        return start if is_before_digit else start + 1
    if flags[start] & (MARK | QUOTE | CURRENCY | ICON) or first in _PREFIX_SIGNS:
        return start + 1
    return start


@leaf
def _suffix_start(text: Array, flags: Array, start: int, end: int) -> int:
    """Return where a suffix such as ")", "'s" or the "km" of "10km" starts, or `end` if there is none."""
    last = text[end - 1]
    if flags[end - 1] & (MARK | QUOTE | ICON) or last in _SUFFIX_SIGNS:
        return end - 1
    if end - start < 2:
        return end
    if last == DOT:
        return _final_dots_start(text, flags, start, end)
    if is_in_set(_POSSESSIVES, text, end - 2, end):
        return end - 2
    return _unit_start(text, flags, start, end)


@leaf
def _final_dots_start(text: Array, flags: Array, start: int, end: int) -> int:
    """Return where the dots at the end start, or `end` if one dot belongs to its word, as in "U.S."."""
    dots_start = end - 1
    while dots_start > start and text[dots_start - 1] == DOT:
        dots_start -= 1
    if dots_start < end - 1:
        return dots_start
    follows_word = flags[end - 2] & (DIGIT | LOWER | MARK | QUOTE) or text[end - 2] in _SIGNS_BEFORE_FULL_STOP
    follows_two_capitals = end - start > 2 and flags[end - 2] & flags[end - 3] & UPPER
    return dots_start if follows_word or follows_two_capitals else end


@leaf
def _unit_start(text: Array, flags: Array, start: int, end: int) -> int:
    """Return where a unit or a currency sign after the last digit starts, or `end` if there is none."""
    for at in range(end - 1, max(end - 1 - _LONGEST_UNIT, start), -1):
        if flags[at - 1] & DIGIT:
            is_currency = at == end - 1 and flags[at] & CURRENCY
            return at if is_currency or is_in_set(_UNITS, text, at, end) else end
    return end


@leaf
def _infix_end(text: Array, flags: Array, at: int, end: int) -> int:
    """Return where an infix that starts at `at` ends, or `at` if there is none. An infix is a word of its own."""
    sign = text[at]
    if sign == ELLIPSIS or flags[at] & ICON:
        return at + 1
    if flags[at] & (LETTER | DIGIT) or at + 1 == end:
        return at

    left = flags[at - 1]
    right = flags[at + 1]
    if sign == DOT:  # "so...on" and "end.Next" are cut, but "3.50" isn't.
        dots_end = _end_of_same(text, at, end)
        is_between_sentences = left & (LOWER | QUOTE) and right & (UPPER | QUOTE)
        return dots_end if dots_end > at + 1 or is_between_sentences else at
    if sign in _ARITHMETIC_SIGNS and left & DIGIT and (right & DIGIT or text[at + 1] == HYPHEN):  # "1990-1995"
        return at + 1
    if sign in _DASHES and left & (LETTER | DIGIT):  # "well-known"
        dash_end = _end_of_same(text, at, min(end, at + _LONGEST_DASH))
        return dash_end if dash_end < end and flags[dash_end] & LETTER else at
    if sign in _JOINING_SIGNS and left & (LETTER | DIGIT) and right & LETTER:  # "up/down"
        return at + 1
    if sign == _COMMA and left & LETTER and right & LETTER:  # "one,two"
        return at + 1
    return at


@leaf
def _end_of_same(text: Array, start: int, end: int) -> int:
    """Return where the run of the character at `start` ends."""
    at = start + 1
    while at < end and text[at] == text[start]:
        at += 1
    return at


@leaf
def _is_address(text: Array, flags: Array, start: int, end: int) -> bool:
    """Return whether the span opens with a host that ends like ".org", perhaps after a scheme or a mailbox."""
    top_level_length = -1  # This counts the small letters since the last dot. It is -1 if anything else has come since.
    at = start
    while at < end:
        point = text[at]
        ends_scheme = point == _COLON and at + 2 < end and text[at + 1] == _SLASH and text[at + 2] == _SLASH
        opens_port = point == _COLON and at + 1 < end and flags[at + 1] & DIGIT
        if ends_scheme:
            top_level_length = -1
            at += 2
        elif opens_port or point in _SIGNS_AFTER_HOST:
            break
        elif point == DOT:
            if at == start or text[at - 1] == DOT:
                return False
            top_level_length = 0
        elif flags[at] & LOWER and top_level_length >= 0:
            top_level_length += 1
        elif flags[at] & (LETTER | DIGIT) or point in _SIGNS_IN_ADDRESS or point > _NO_BREAK_SPACE:
            top_level_length = -1
        else:
            return False
        at += 1
    return top_level_length >= _SHORTEST_TOP_LEVEL_DOMAIN
