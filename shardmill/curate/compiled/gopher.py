"""The rules of `--filter gopher`, which judge a text's quality, and then how much it repeats itself.

Each rule compares one measure of the text with a limit. `measures` and `limits` are both indexed by rule.
`@compiled`, `@subroutine` and `@leaf` all have numba compile a function. Python calls only the first kind.
"""

import numpy as np

from shardmill.curate.compiled import KEEP, compiled, dropped_by, leaf, mix, subroutine
from shardmill.curate.compiled.characters import (
    DOT,
    ELLIPSIS,
    HYPHEN,
    LETTER,
    SYMBOL,
    decode,
    ends_in_three_dots,
    index_in_set,
    next_line,
    trimmed,
    word_set,
)
from shardmill.curate.compiled.repeats import count_repeats, first_equal, hash_short_spans, split_at_line_feeds
from shardmill.curate.compiled.words import find_words
from shardmill.format.arrays import Array

# The rules are in the order of THRESHOLDS["gopher"]. Those of quality come first.
_SHORT_DOC = 0
_LONG_DOC = 1
_BELOW_AVG_THRESHOLD = 2
_ABOVE_AVG_THRESHOLD = 3
_TOO_MANY_HASHES = 4
_TOO_MANY_ELLIPSIS = 5
_TOO_MANY_BULLETS = 6
_TOO_MANY_END_ELLIPSIS = 7
_BELOW_ALPHA_THRESHOLD = 8
_ENOUGH_STOP_WORDS = 9
# These are about repeated paragraphs and lines.
_DUP_PARA_FRAC = 10
_DUP_PARA_CHAR_FRAC = 11
_DUP_LINE_FRAC = 12
_DUP_LINE_CHAR_FRAC = 13
# Then there is one rule for each size of n-gram. The short ones judge the commonest n-gram, and the rest all repeats.
_FIRST_NGRAM_RULE = 14
_SHORTEST_NGRAM = 2
_LONGEST_TOP_NGRAM = 4
_LONGEST_NGRAM = 10

_RULES_WITH_A_MINIMUM = (_SHORT_DOC, _BELOW_AVG_THRESHOLD, _BELOW_ALPHA_THRESHOLD, _ENOUGH_STOP_WORDS)

_STOP_WORDS = word_set("the", "be", "to", "of", "and", "that", "have", "with")
_LONGEST_STOP_WORD = 4
_HASH_SIGN = ord("#")
_BULLET = ord("•")


@compiled
def judge(data: Array, edges: Array, table: Array, limits: Array) -> tuple[Array, Array]:
    """Return each text's verdict, which names the first rule that it breaks, and what that rule measured.

    Text `row` is the UTF-8 in `data[edges[row] : edges[row + 1]]`. `table` holds each code point's flags, such as
    LETTER. Once decoded, `text` holds code points and `flags` their flags, and `starts` and `ends` bound the words.
    """
    verdicts = np.zeros(len(edges) - 1, np.uint16)
    values = np.zeros(len(verdicts))
    measures = np.empty(len(limits))
    for row in range(len(verdicts)):
        text, flags = decode(data[edges[row] : edges[row + 1]], table)
        starts, ends = find_words(text, flags)

        # Each group of rules is measured only if the text has passed those before it.
        _measure_words(text, flags, starts, ends, limits[_ENOUGH_STOP_WORDS], measures)
        _measure_symbols(text, len(starts), measures)
        _measure_line_ends(text, flags, measures)
        verdict = _first_broken_rule(measures[:_DUP_PARA_FRAC], limits)
        if verdict == KEEP:
            _measure_repeated_lines(text, flags, measures)
            verdict = _first_broken_rule(measures[:_FIRST_NGRAM_RULE], limits)
        if verdict == KEEP:
            _measure_repeated_ngrams(text, starts, ends, measures)
            verdict = _first_broken_rule(measures, limits)
        verdicts[row] = verdict
        if verdict != KEEP:
            values[row] = measures[verdict - 1]
    return verdicts, values


@leaf
def _first_broken_rule(measures: Array, limits: Array) -> int:
    for rule in range(len(measures)):
        if rule in _RULES_WITH_A_MINIMUM:
            if measures[rule] < limits[rule]:
                return dropped_by(rule)
        elif measures[rule] > limits[rule]:
            return dropped_by(rule)
    return KEEP


# Quality


@leaf
def _measure_words(
    text: Array, flags: Array, starts: Array, ends: Array, enough_stop_words: float, measures: Array
) -> None:
    """Measure the words. A real word is one that isn't all symbols."""
    real_words = 0
    real_length = 0
    words_with_letters = 0
    stop_words = 0  # Each one counts once, and the count stops when there are enough.
    seen_stop_words = 0  # This has a bit for each.
    for word in range(len(starts)):
        start = int(starts[word])
        end = int(ends[word])
        has_letter = flags[start] & LETTER != 0
        is_all_symbols = flags[start] & SYMBOL != 0
        if is_all_symbols or not has_letter:  # Most words start with a letter, which settles both questions.
            for at in range(start + 1, end):
                has_letter |= flags[at] & LETTER != 0
                is_all_symbols &= flags[at] & SYMBOL != 0
        if not is_all_symbols:
            real_words += 1
            real_length += end - start
        if has_letter:
            words_with_letters += 1
        if stop_words < enough_stop_words and end - start <= _LONGEST_STOP_WORD:
            index = index_in_set(_STOP_WORDS, text, start, end)
            if index >= 0 and not seen_stop_words & (1 << index):
                seen_stop_words |= 1 << index
                stop_words += 1

    mean_length = real_length / max(real_words, 1)
    measures[_SHORT_DOC] = real_words
    measures[_LONG_DOC] = real_words
    measures[_BELOW_AVG_THRESHOLD] = mean_length
    measures[_ABOVE_AVG_THRESHOLD] = mean_length
    measures[_BELOW_ALPHA_THRESHOLD] = words_with_letters / max(len(starts), 1)
    measures[_ENOUGH_STOP_WORDS] = stop_words


@leaf
def _measure_symbols(text: Array, words: int, measures: Array) -> None:
    hash_signs = 0
    ellipses = 0
    for at in range(len(text)):
        if text[at] == _HASH_SIGN:
            hash_signs += 1
        if text[at] == ELLIPSIS:
            ellipses += 1
    ellipses += _count_three_dots(text)
    measures[_TOO_MANY_HASHES] = hash_signs / max(words, 1)
    measures[_TOO_MANY_ELLIPSIS] = ellipses / max(words, 1)


@leaf
def _count_three_dots(text: Array) -> int:
    """Count "..." without overlaps, as `str.count` does."""
    # Most texts have none. This loop finds that out several characters at a time, since `&` needs no branch.
    overlapping = 0
    for at in range(len(text) - 2):
        if (text[at] == DOT) & (text[at + 1] == DOT) & (text[at + 2] == DOT):
            overlapping += 1
    if overlapping == 0:
        return 0

    count = 0
    dots = 0
    for at in range(len(text)):
        dots = dots + 1 if text[at] == DOT else 0
        if dots == 3:
            count += 1
            dots = 0
    return count


@leaf
def _measure_line_ends(text: Array, flags: Array, measures: Array) -> None:
    """Measure the shares of lines that open with a bullet, and that close with an ellipsis. Blank lines count too."""
    lines = 0
    with_bullet = 0
    with_ellipsis = 0
    next_start = 0
    while next_start < len(text):
        start = next_start
        end, next_start = next_line(text, flags, start)
        start, end = trimmed(flags, start, end)
        lines += 1
        if start == end:
            continue
        if text[start] in (_BULLET, HYPHEN):
            with_bullet += 1
        if text[end - 1] == ELLIPSIS or ends_in_three_dots(text, start, end):
            with_ellipsis += 1
    measures[_TOO_MANY_BULLETS] = with_bullet / max(lines, 1)
    measures[_TOO_MANY_END_ELLIPSIS] = with_ellipsis / max(lines, 1)


# Repetition


@subroutine
def _measure_repeated_lines(text: Array, flags: Array, measures: Array) -> None:
    """Measure repeated paragraphs in the trimmed text, and repeated lines in the whole, as datatrove does."""
    start, end = trimmed(flags, 0, len(text))
    share, length = _repeats_between_line_feeds(text[start:end], 2)
    measures[_DUP_PARA_FRAC] = share
    measures[_DUP_PARA_CHAR_FRAC] = length / max(len(text), 1)

    share, length = _repeats_between_line_feeds(text, 1)
    measures[_DUP_LINE_FRAC] = share
    measures[_DUP_LINE_CHAR_FRAC] = length / max(len(text), 1)


@subroutine
def _repeats_between_line_feeds(text: Array, least_line_feeds: int) -> tuple[float, int]:
    """Cut a text at runs of line feeds. Return the share of the spans that are repeats, and the repeats' length."""
    starts, ends = split_at_line_feeds(text, least_line_feeds)
    count, length = count_repeats(text, starts, ends)
    return count / len(starts), length


@subroutine
def _measure_repeated_ngrams(text: Array, starts: Array, ends: Array, measures: Array) -> None:
    """Measure, for each size of n-gram, the share of the text that its repeats cover.

    Only an n-gram that repeats can open a longer one that does. So the candidates start as all the words, and at each
    size they grow by a word and those that occur once are let go. Few stay in play.
    """
    words = hash_short_spans(text, starts, ends)
    length_before = np.zeros(len(words) + 1, np.int32)  # The total length of the words before each one.
    for word in range(len(words)):
        length_before[word + 1] = length_before[word] + ends[word] - starts[word]

    # Each of the first `count` candidates has the index of its first word, and its hash.
    places = np.arange(len(words)).astype(np.int32)
    hashes = words.copy()
    count = len(words)
    for size in range(_SHORTEST_NGRAM, _LONGEST_NGRAM + 1):
        while count and places[count - 1] + size > len(words):
            count -= 1
        for candidate in range(count):
            last_word = words[places[candidate] + size - 1]
            # The factor makes the order of the words count.
            hashes[candidate] = mix(hashes[candidate] * np.uint64(3) + last_word)

        firsts = first_equal(hashes[:count])  # For each candidate, the index of the first one that equals it.
        occurrences = np.zeros(count, np.int32)  # They are counted at the first of equal candidates.
        for candidate in range(count):
            occurrences[firsts[candidate]] += 1

        if size > len(words):
            covered = 0
        elif size <= _LONGEST_TOP_NGRAM:
            covered = _covered_by_commonest(places, occurrences, length_before, size)
        else:
            covered = _covered_by_repeats(places, firsts, length_before, size)
        measures[_FIRST_NGRAM_RULE + size - _SHORTEST_NGRAM] = covered / max(len(text), 1)
        count = _keep_repeated(places, hashes, firsts, occurrences)


@leaf
def _covered_by_commonest(places: Array, occurrences: Array, length_before: Array, size: int) -> int:
    """Return the commonest n-gram's length, with a space between words, times its count. The earliest wins a tie."""
    most = 1
    place = 0
    for candidate in range(len(occurrences)):
        if occurrences[candidate] > most:
            most = occurrences[candidate]
            place = places[candidate]
    spaces = size - 1
    return int(most * (length_before[place + size] - length_before[place] + spaces))


@subroutine
def _covered_by_repeats(places: Array, firsts: Array, length_before: Array, size: int) -> int:
    """Return the length, without spaces, of the n-grams that repeat an earlier one. The scan skips over each repeat."""
    is_seen = np.zeros(len(firsts), np.bool_)
    covered = 0
    next_word = 0
    for candidate in range(len(firsts)):
        place = places[candidate]
        if place < next_word:
            continue
        if is_seen[firsts[candidate]]:
            next_word = place + size
            covered += length_before[next_word] - length_before[place]
        is_seen[firsts[candidate]] = True
    return covered


@leaf
def _keep_repeated(places: Array, hashes: Array, firsts: Array, occurrences: Array) -> int:
    """Move the candidates that occur more than once to the front, and return their number."""
    kept = 0
    for candidate in range(len(firsts)):
        if occurrences[firsts[candidate]] > 1:
            places[kept] = places[candidate]
            hashes[kept] = hashes[candidate]
            kept += 1
    return kept
