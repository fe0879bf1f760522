"""Words as the filters count them.

datatrove's thresholds were set with spaCy's English tokenizer, for which a comma is a word and "don't" is two. This
follows its rules closely enough for the verdicts to agree.
"""

import numpy as np

from shardmill.curate.compiled import leaf, part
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
    place_among,
    spelled,
)
from shardmill.format.arrays import Array

_ABBREVIATED = (
    "Mr Mrs Ms Messrs Dr Prof Rev Gen Gov Sen Rep Adm Jr St Mt Inc Ltd Co co Corp Bros Ph.D vs e.g E.g i.e I.e a.m p.m "
    "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec Calif Fla Mass Va Wash " + " ".join("abcdefghijklmnopqrstuvwxyz")
)
_WHOLE = spelled(*(f"{word}." for word in _ABBREVIATED.split()), "and/or", "w/o", "C++", ":)", ":(", ";)", ":-)", ":D")
_POSSESSIVES = spelled("'s", "'S")
_CONTRACTIONS = spelled("n't", "'ll", "'re", "'ve", "'d", "'m")
_UNITS = spelled(
    *("%", "+", "m", "km", "cm", "mm", "nm", "in", "ft", "yd", "ha", "g", "kg", "mg", "t", "lb", "oz", "mph", "km/h"),
    *("K", "M", "G", "T", "kb", "KB", "mb", "MB", "gb", "GB", "tb", "TB", "am", "pm"),
)
_SECTION, _PERCENT, _EQUALS, _PLUS, _EN_DASH, _EM_DASH, _TILDE, _UNDERSCORE = map(ord, "§%=+–—~_")
_COMMA, _COLON, _SLASH, _LESS, _GREATER, _STAR, _CARET, _AT, _QUERY, _HASH = map(ord, ",:/<>*^@?#")


@part
def find_words(text: Array, flags: Array) -> tuple[Array, Array]:
    """Where each word starts, and where it ends."""
    is_start = np.zeros(len(text) + 1, np.bool_)
    starts, ends = np.empty(len(text), np.int32), np.empty(len(text), np.int32)
    edges, others = _find_pieces(flags)
    count = 0
    for piece in range(0, len(edges), 2):
        start, end, non_letters = int(edges[piece]), int(edges[piece + 1]), others[piece + 1] - others[piece]
        starts[count] = start
        if non_letters == 1 and text[end - 1] == _COMMA and end - start > 1:  # by far the commonest to cut
            ends[count] = starts[count + 1] = end - 1
            count += 1
        elif non_letters:
            _cut_piece(text, flags, start, end, is_start)
            for cut in range(start + 1, end):
                if is_start[cut]:
                    ends[count] = starts[count + 1] = cut
                    count += 1
        ends[count] = end
        count += 1
    return starts[:count], ends[:count]


@part
def _find_pieces(flags: Array) -> tuple[Array, Array]:
    """The start and end of all that stands between spaces, and how many of its non-letters come before each.

    The loop has no branch, since the processor would guess wrong at every word's end.
    """
    edges, others = np.empty(len(flags) + 2, np.int32), np.empty(len(flags) + 2, np.int32)
    count, seen, was_space = np.uint64(0), 0, True
    for at, flag in enumerate(flags):
        edges[count], others[count], is_space = at, seen, flag & SPACE != 0
        count += np.uint64(is_space != was_space)
        seen, was_space = seen + (flag & (SPACE | LETTER) == 0), is_space
    edges[count], others[count] = len(flags), seen
    count += np.uint64(not was_space)
    return edges[:count], others[:count]


@leaf
def _cut_piece(text: Array, flags: Array, start: int, end: int, is_start: Array) -> None:
    """Peel marks off both ends of what stands between spaces, and then cut the rest."""
    while start < end:
        if place_among(_WHOLE, text, start, end) >= 0:
            return
        after = _prefix_end(text, flags, start, end)
        is_start[after] = True
        if after == end or (after > start and place_among(_WHOLE, text, after, end) >= 0):
            return
        before = _suffix_start(text, flags, after, end)
        is_start[before] = True
        if after == start and before == end:
            break
        start, end = after, before
    for size in range(2, min(4, end - start)):
        if place_among(_CONTRACTIONS, text, end - size, end) >= 0:
            is_start[end - size] = True
    if not _is_address(text, flags, start, end):
        at = start + 1
        while at < end:
            after = _infix_end(text, flags, at, end)
            if after > at:
                is_start[at] = is_start[after] = True
            at = max(after, at + 1)


@leaf
def _run_end(text: Array, at: int, end: int) -> int:
    after = at + 1
    while after < end and text[after] == text[at]:
        after += 1
    return after


@leaf
def _prefix_end(text: Array, flags: Array, start: int, end: int) -> int:
    first = text[start]
    if first == DOT:
        after = _run_end(text, start, end)
        return after if after > start + 1 else start
    if first == _PLUS:
        return start if start + 1 < end and flags[start + 1] & DIGIT else start + 1
    if flags[start] & (MARK | QUOTE | CURRENCY | ICON) or first in (_SECTION, _PERCENT, _EQUALS, _EN_DASH, _EM_DASH):
        return start + 1
    return start


@leaf
def _suffix_start(text: Array, flags: Array, start: int, end: int) -> int:
    last, size = text[end - 1], end - start
    if flags[end - 1] & (MARK | QUOTE | ICON) or last in (_EN_DASH, _EM_DASH):
        return end - 1
    if size < 2:
        return end
    if last == DOT:
        before = end - 1
        while before > start and text[before - 1] == DOT:
            before -= 1
        follows_word = flags[end - 2] & (DIGIT | LOWER | MARK | QUOTE) or text[end - 2] in (_PERCENT, HYPHEN, _PLUS)
        follows_capitals = size > 2 and flags[end - 2] & flags[end - 3] & UPPER
        return before if before < end - 1 or follows_word or follows_capitals else end
    if place_among(_POSSESSIVES, text, end - 2, end) >= 0:
        return end - 2
    for unit in range(end - 1, max(end - 5, start), -1):
        if flags[unit - 1] & DIGIT:
            is_unit = place_among(_UNITS, text, unit, end) >= 0 or (unit == end - 1 and flags[unit] & CURRENCY)
            return unit if is_unit else end
    return end


@leaf
def _infix_end(text: Array, flags: Array, at: int, end: int) -> int:
    mark, left = text[at], flags[at - 1]
    if mark == ELLIPSIS or flags[at] & ICON:
        return at + 1
    if flags[at] & (LETTER | DIGIT) or at + 1 == end:
        return at
    right = flags[at + 1]
    if mark == DOT:
        after = _run_end(text, at, end)
        return after if after > at + 1 or (left & (LOWER | QUOTE) and right & (UPPER | QUOTE)) else at
    if mark in (_PLUS, HYPHEN, _STAR, _CARET) and left & DIGIT and (right & DIGIT or text[at + 1] == HYPHEN):
        return at + 1
    if mark in (HYPHEN, _EN_DASH, _EM_DASH, _TILDE) and left & (LETTER | DIGIT):
        after = _run_end(text, at, min(end, at + 3))
        return after if after < end and flags[after] & LETTER else at
    is_joint = left & (LETTER | DIGIT) and mark in (_COLON, _LESS, _GREATER, _EQUALS, _SLASH)
    return at + 1 if right & LETTER and (is_joint or (mark == _COMMA and left & LETTER)) else at


@leaf
def _is_address(text: Array, flags: Array, start: int, end: int) -> bool:
    """Whether it opens with a host that ends like ".org", perhaps after a scheme or a mailbox."""
    ending = -1  # the small letters since the last dot
    at = start
    while at < end:
        mark = text[at]
        if mark == _COLON and at + 2 < end and text[at + 1] == text[at + 2] == _SLASH:
            ending, at = -1, at + 2
        elif mark in (_SLASH, _QUERY, _HASH) or (mark == _COLON and at + 1 < end and flags[at + 1] & DIGIT):
            break
        elif mark == DOT:
            if at == start or text[at - 1] == DOT:
                return False
            ending = 0
        elif flags[at] & LOWER and ending >= 0:
            ending += 1
        elif flags[at] & (LETTER | DIGIT) or mark in (HYPHEN, _AT, _UNDERSCORE) or mark > 0xA0:
            ending = -1
        else:
            return False
        at += 1
    return ending >= 2
