"""The rules of `--filter c4`, which take lines and citations out of a text, and may drop the whole of it.

A *piece* is what stands between spaces. C4's limits on the number and length of words count pieces.
"""

import numpy as np

from shardmill.curate.compiled import ASCII_END, KEEP, compiled, dropped_by, leaf, subroutine, unsigned
from shardmill.curate.compiled.characters import (
    DIGIT,
    LAST_ASCII,
    LINE_FEED,
    PUNCTUATION,
    SPACE,
    TERMINAL,
    decode,
    ends_in_three_dots,
    next_line,
    trimmed,
)
from shardmill.curate.compiled.words import find_words
from shardmill.format.arrays import Array

# These index `limits`, which is in the order of THRESHOLDS["c4"].
_LOREM_IPSUM = 0
_CURLY_BRACKET = 1
_TOO_FEW_SENTENCES = 2
_MIN_WORDS_PER_LINE = 3
_MAX_WORD_LENGTH = 4
_NO_TERMINAL_PUNCT = 5

_CITATIONS = ("[edit]", "[citation needed]")
_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_PHRASES = (*_CITATIONS, "lorem ipsum", "javascript", "{", *_POLICIES)
_FIRST_BANNED_PHRASE = len(_CITATIONS)

# `_find_banned_phrases` returns a bit for each of the phrases.
_HAS_LOREM_IPSUM = 1 << _PHRASES.index("lorem ipsum")
_HAS_JAVASCRIPT = 1 << _PHRASES.index("javascript")
_HAS_CURLY_BRACKET = 1 << _PHRASES.index("{")
_HAS_POLICY = sum(1 << _PHRASES.index(policy) for policy in _POLICIES)

# A trigram packs the low five bits of three characters, which are the same for a letter in either case.
_LETTER_BITS = 5
_LETTER_MASK = (1 << _LETTER_BITS) - 1
_TRIGRAM_MASK = (1 << 3 * _LETTER_BITS) - 1

_TERMINAL_MARKS = tuple(b".?!\"'")
_OPEN_BRACKET = ord("[")
_CLOSE_BRACKET = ord("]")
_OPEN_CURLY_BRACKET = ord("{")
_TO_LOWER_CASE = np.array(list(bytes(range(ASCII_END)).lower()))
_UTF8_LEAD_BY_SIZE = np.array([0, 0, 0xC0, 0xE0, 0xF0])


def _phrase_table() -> Array:
    """Return the phrases as rows of code points, each of which is ended by zeros."""
    width = max(map(len, _PHRASES)) + 1
    return np.array([list(phrase.ljust(width, "\0").encode()) for phrase in _PHRASES])


def _opening_trigrams(phrases: Array) -> Array:
    """Return, for every trigram, whether one of the phrases starts with it."""
    is_opening = np.zeros(_TRIGRAM_MASK + 1, np.bool_)
    for phrase in phrases:
        trigram = 0
        for point in phrase[:3]:
            trigram = (trigram << _LETTER_BITS) | (point & _LETTER_MASK)
        is_opening[trigram] = True
    return is_opening


_PHRASE_POINTS = _phrase_table()
_OPENS_BANNED_PHRASE = _opening_trigrams(_PHRASE_POINTS[_FIRST_BANNED_PHRASE:])


@compiled
def clean(data: Array, edges: Array, table: Array, limits: Array) -> tuple[Array, Array, Array, Array]:
    """Return each text's verdict, its sentences if those are too few, and the data and edges of the cleaned texts.

    A dropped text becomes empty.
    """
    verdicts = np.zeros(len(edges) - 1, np.uint16)
    sentences = np.zeros(len(verdicts))
    new_data = np.empty(len(data), np.uint8)
    new_edges = np.zeros(len(edges), np.int64)
    for row in range(len(verdicts)):
        text, flags = decode(data[edges[row] : edges[row + 1]], table)
        verdict, sentences[row], length = _keep_good_lines(text, flags, limits)
        verdicts[row] = verdict
        start, end = trimmed(flags, 0, length)
        new_edges[row + 1] = _write_utf8(text[start:end], new_data, new_edges[row])
    return verdicts, sentences, new_data[: new_edges[-1]], new_edges


@subroutine
def _keep_good_lines(text: Array, flags: Array, limits: Array) -> tuple[int, int, int]:
    """Move the lines that stay to the front of `text` and `flags`. Return the verdict, their sentences and length."""
    least_sentences = limits[_TOO_FEW_SENTENCES]
    kept_length = 0
    kept_lines = 0
    sentences = 0
    next_start = 0
    while next_start < len(text):
        start = next_start
        end, next_start = next_line(text, flags, start)
        start, end = trimmed(flags, start, end)
        pieces, longest_piece = _measure_pieces(flags[start:end])
        if longest_piece > limits[_MAX_WORD_LENGTH] or pieces < limits[_MIN_WORDS_PER_LINE]:
            continue

        # The line is moved up before it is judged further. If it is dropped, the next one overwrites it.
        new_start = kept_length + 1 if kept_lines else 0
        new_end = _move_without_citations(text, flags, start, end, new_start)
        if limits[_NO_TERMINAL_PUNCT] > 0 and not _ends_like_a_sentence(text, new_start, new_end):
            continue

        # The order matters: a curly bracket in a line that speaks of JavaScript costs only that line.
        phrases = _find_banned_phrases(text[new_start:new_end])
        if limits[_LOREM_IPSUM] > 0 and phrases & _HAS_LOREM_IPSUM:
            return dropped_by(_LOREM_IPSUM), 0, 0
        if phrases & _HAS_JAVASCRIPT:
            continue
        if limits[_CURLY_BRACKET] > 0 and phrases & _HAS_CURLY_BRACKET:
            return dropped_by(_CURLY_BRACKET), 0, 0
        if phrases & _HAS_POLICY:
            continue

        if kept_lines:
            text[kept_length] = LINE_FEED
            flags[kept_length] = SPACE
        kept_length = new_end
        kept_lines += 1
        if sentences < least_sentences:  # Counting is slow, so it stops when there are enough.
            sentences += _count_sentences(text[new_start:new_end], flags[new_start:new_end])

    if sentences < least_sentences or kept_length == 0:
        return dropped_by(_TOO_FEW_SENTENCES), sentences, 0
    return KEEP, sentences, kept_length


@leaf
def _measure_pieces(flags: Array) -> tuple[int, int]:
    """Return the number of pieces in a line, and the length of the longest."""
    pieces = 0
    longest = 0
    length = 0
    for at in range(len(flags)):
        length = 0 if flags[at] & SPACE else length + 1
        if length == 1:
            pieces += 1
        longest = max(longest, length)
    return pieces, longest


@leaf
def _move_without_citations(text: Array, flags: Array, start: int, end: int, new_start: int) -> int:
    """Copy a line to an earlier place, leaving out its citations, and return where the copy ends."""
    source = start
    target = new_start
    while source < end:
        if text[unsigned(source)] == _OPEN_BRACKET:
            citation_length = _citation_length(text, flags, source, end)
            if citation_length:
                source += citation_length
                continue
        text[unsigned(target)] = text[unsigned(source)]
        flags[unsigned(target)] = flags[unsigned(source)]
        source += 1
        target += 1
    return target


@leaf
def _citation_length(text: Array, flags: Array, start: int, end: int) -> int:
    """Return the length of a citation such as [12], [] or [edit] that opens at the bracket at `start`, or 0."""
    close = start + 1
    while close < end and flags[close] & DIGIT:
        close += 1
    if close < end and text[close] == _CLOSE_BRACKET:
        return close + 1 - start
    for phrase in range(_FIRST_BANNED_PHRASE):
        length = _match_phrase(text[:end], start, phrase)
        if length:
            return length
    return 0


@leaf
def _ends_like_a_sentence(text: Array, start: int, end: int) -> bool:
    return start < end and text[end - 1] in _TERMINAL_MARKS and not ends_in_three_dots(text, start, end)


@leaf
def _find_banned_phrases(line: Array) -> int:
    """Return a bit for each banned phrase that the line holds, at that phrase's index in _PHRASES."""
    found = 0
    trigram = np.uint64(0)
    for at, point in enumerate(line):
        if point == _OPEN_CURLY_BRACKET:
            found |= _HAS_CURLY_BRACKET
        # The phrases are compared only where the last three characters could open one.
        trigram = (trigram << np.uint64(_LETTER_BITS)) | np.uint64(point & _LETTER_MASK)
        trigram &= np.uint64(_TRIGRAM_MASK)
        if _OPENS_BANNED_PHRASE[trigram] and at >= 2:
            for phrase in range(_FIRST_BANNED_PHRASE, len(_PHRASE_POINTS)):
                if _match_phrase(line, at - 2, phrase):
                    found |= 1 << phrase
    return found


@leaf
def _match_phrase(text: Array, start: int, phrase: int) -> int:
    """Return the phrase's length if it stands at `start`, or 0. A banned phrase may be in any case, a citation not."""
    length = 0
    while _PHRASE_POINTS[phrase, length]:
        if start + length >= len(text):
            return 0
        point = text[start + length]
        if phrase >= _FIRST_BANNED_PHRASE:
            point = _TO_LOWER_CASE[min(point, LAST_ASCII)]
        if point != _PHRASE_POINTS[phrase, length]:
            return 0
        length += 1
    return length


@subroutine
def _count_sentences(text: Array, flags: Array) -> int:
    """Count a line's sentences as spaCy does: after a lone terminal mark, the next real word begins a new one."""
    starts, ends = find_words(text, flags)
    sentences = min(len(starts), 1)
    has_ended = False
    for word in range(len(starts)):
        shared_flags = PUNCTUATION | TERMINAL
        for at in range(starts[word], ends[word]):
            shared_flags &= flags[at]
        if shared_flags & TERMINAL and ends[word] - starts[word] == 1:
            has_ended = True
        elif has_ended and not shared_flags & PUNCTUATION:
            sentences += 1
            has_ended = False
    return sentences


@leaf
def _write_utf8(text: Array, data: Array, at: int) -> int:
    """Write code points as UTF-8 into `data`, from `at` on, and return where they end."""
    for point in text:
        if point < ASCII_END:
            data[unsigned(at)] = point
            at += 1
            continue
        if point < 0x800:
            size = 2
        elif point < 0x10000:
            size = 3
        else:
            size = 4
        # Each byte after the first takes six bits, so they are filled from the last.
        bits = np.int64(point)
        for place in range(at + size - 1, at, -1):
            data[place] = 0x80 | (bits & 0x3F)
            bits >>= 6
        data[at] = _UTF8_LEAD_BY_SIZE[size] | bits
        at += size
    return at
