"""C4's rules, which also take lines out. A verdict is a rule's number in THRESHOLDS, from 1, or 0."""

import numpy as np

from shardmill.curate.compiled import compiled, leaf, part
from shardmill.curate.compiled.characters import (
    DIGIT,
    LINE_FEED,
    PUNCTUATION,
    SPACE,
    TERMINAL,
    decode,
    ends_in_dots,
    next_line,
    trimmed,
)
from shardmill.curate.compiled.words import find_words
from shardmill.format.arrays import Array

_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_WORDS = ("[edit]", "[citation needed]", "lorem ipsum", "javascript", "{", *_POLICIES)
_PHRASES = np.array([list(phrase.ljust(18, "\0").encode()) for phrase in _WORDS])
_EDIT, _CITATION, _LOREM, _JAVASCRIPT, _BRACE, _FIRST_POLICY = range(6)
_OPENINGS = np.zeros(1 << 15, np.bool_)  # by the low five bits of a phrase's first three letters, in either case
_OPENINGS[(_PHRASES[_LOREM:, :3] & 31) @ [1024, 32, 1]] = True
_SMALL = np.array(list(bytes(range(128)).lower()))
_CLOSERS = tuple(b".?!\"'")
_OPEN, _CLOSE, _BRACE_POINT = b"[]{"


@compiled
def clean(data: Array, edges: Array, table: Array, limits: Array) -> tuple[Array, Array, Array]:
    """The verdicts, and the bytes and edges of the new texts. That of a dropped text is empty."""
    verdicts = np.zeros(len(edges) - 1, np.uint16)
    cleaned, new_edges = np.empty(len(data), np.uint8), np.zeros(len(edges), np.int64)
    for row in range(len(verdicts)):
        text, flags = decode(data[edges[row] : edges[row + 1]], table)
        verdicts[row], length = _keep_lines(text, flags, limits)
        start, end = trimmed(flags, 0, length)
        new_edges[row + 1] = _encode(text[start:end], cleaned, new_edges[row])
    return verdicts, cleaned[: new_edges[-1]], new_edges


@part
def _keep_lines(text: Array, flags: Array, limits: Array) -> tuple[int, int]:
    """Move the lines that stay to the front. Gives the verdict, and their length."""
    least_sentences, least_pieces, longest_piece = limits[2:5]
    bans_lorem, bans_braces, needs_closer = limits[0] > 0, limits[1] > 0, limits[5] > 0
    at = length = lines = sentences = 0
    while at < len(text):
        end, following = next_line(text, flags, at)
        start, end = trimmed(flags, at, end)
        at = following
        pieces, longest = _measure_pieces(flags[start:end])
        if longest > longest_piece or pieces < least_pieces:
            continue
        first = length + (lines > 0)
        last = _move_without_citations(text, flags, start, end, first)
        if needs_closer and (first == last or text[last - 1] not in _CLOSERS or ends_in_dots(text, first, last)):
            continue
        found = _find_phrases(text[first:last])
        if bans_lorem and found >> _LOREM & 1:
            return 1, 0
        if found >> _JAVASCRIPT & 1:
            continue
        if bans_braces and found >> _BRACE & 1:
            return 2, 0
        if found >> _FIRST_POLICY:
            continue
        if lines:
            text[length], flags[length] = LINE_FEED, SPACE
        if sentences < least_sentences:
            sentences += _count_sentences(text[first:last], flags[first:last])
        length, lines = last, lines + 1
    return (3, 0) if sentences < least_sentences or not length else (0, length)


@leaf
def _measure_pieces(flags: Array) -> tuple[int, int]:
    pieces = longest = length = 0
    for at in range(len(flags)):
        length = (length + 1) * (1 - (flags[at] & SPACE))
        pieces += length == 1
        longest = max(longest, length)
    return pieces, longest


@leaf
def _move_without_citations(text: Array, flags: Array, at: int, end: int, to: int) -> int:
    while at < end:
        if text[np.uint64(at)] == _OPEN:
            close = at + 1
            while close < end and flags[close] & DIGIT:
                close += 1
            size = close + 1 - at if close < end and text[close] == _CLOSE else 0
            for phrase in range(_EDIT, _LOREM):
                size = max(size, _match(text[:end], at, phrase))
            if size:
                at += size
                continue
        source, target = np.uint64(at), np.uint64(to)  # an index that may be negative costs a test
        text[target], flags[target] = text[source], flags[source]
        at, to = at + 1, to + 1
    return to


@leaf
def _match(text: Array, at: int, phrase: int) -> int:
    """The phrase's length if it stands here, or 0. Citations must be in small letters."""
    size = 0
    while _PHRASES[phrase, size]:
        if at + size >= len(text):
            return 0
        point = text[at + size] if phrase < _LOREM else _SMALL[min(text[at + size], 127)]
        if point != _PHRASES[phrase, size]:
            return 0
        size += 1
    return size


@leaf
def _find_phrases(line: Array) -> int:
    """A bit for each."""
    found, last_three = 0, np.uint64(0)
    for at, point in enumerate(line):
        last_three = (last_three << np.uint64(5) | np.uint64(point & 31)) & np.uint64(len(_OPENINGS) - 1)
        found |= (point == _BRACE_POINT) << _BRACE
        if _OPENINGS[last_three] and at >= 2:
            for phrase in range(_LOREM, len(_PHRASES)):
                found |= (_match(line, at - 2, phrase) > 0) << phrase
    return found


@part
def _count_sentences(text: Array, flags: Array) -> int:
    starts, ends = find_words(text, flags)
    count, has_ended = min(len(starts), 1), False
    for word in range(len(starts)):
        in_all = PUNCTUATION | TERMINAL
        for at in range(starts[word], ends[word]):
            in_all &= flags[at]
        if in_all & TERMINAL and ends[word] == starts[word] + 1:
            has_ended = True
        elif has_ended and not in_all & PUNCTUATION:
            count, has_ended = count + 1, False
    return count


@leaf
def _encode(text: Array, out: Array, at: int) -> int:
    for point in text:
        if point < 0x80:
            out[np.uint64(at)] = point
            at += 1
            continue
        size = 2 if point < 0x800 else 3 if point < 0x10000 else 4
        out[at] = 0xF00 >> size & 0xFF | point >> 6 * (size - 1)
        for place in range(1, size):
            out[at + place] = 0x80 | point >> 6 * (size - 1 - place) & 0x3F
        at += size
    return at
