"""The rules of `--filter fineweb`, which drop texts whose lines look like a list or a menu, and not like prose."""

import numpy as np

from shardmill.curate.compiled import KEEP, compiled, dropped_by, leaf, subroutine
from shardmill.curate.compiled.characters import LINE_FEED, SPACE, TERMINAL, decode, trimmed
from shardmill.curate.compiled.repeats import count_repeats, split_at_line_feeds
from shardmill.curate.compiled.words import find_words
from shardmill.format.arrays import Array

# These index `limits`, which is in the order of THRESHOLDS["fineweb"].
_EMPTY = 0
_LINE_PUNCT_RATIO = 1
_SHORT_LINE_RATIO = 2
_CHAR_DUP_RATIO = 3
_LIST_RATIO = 4
_SHORT_LINE_LENGTH = 5


@compiled
def judge(data: Array, edges: Array, table: Array, limits: Array) -> tuple[Array, Array]:
    """Return each text's verdict, which names the first rule that it breaks, and what that rule measured."""
    verdicts = np.zeros(len(edges) - 1, np.uint16)
    values = np.zeros(len(verdicts))
    for row in range(len(verdicts)):
        text, flags = decode(data[edges[row] : edges[row + 1]], table)
        verdicts[row], values[row] = _judge_text(text, flags, limits)
    return verdicts, values


@subroutine
def _judge_text(text: Array, flags: Array, limits: Array) -> tuple[int, float]:
    starts, ends = _find_nonblank_lines(text, flags)
    if len(starts) < limits[_EMPTY]:
        return dropped_by(_EMPTY), float(len(starts))

    punctuated_lines = 0
    short_lines = 0
    for line in range(len(starts)):
        if flags[ends[line] - 1] & TERMINAL:
            punctuated_lines += 1
        if ends[line] - starts[line] <= limits[_SHORT_LINE_LENGTH]:
            short_lines += 1
    lines = max(len(starts), 1)
    if punctuated_lines / lines < limits[_LINE_PUNCT_RATIO]:
        return dropped_by(_LINE_PUNCT_RATIO), punctuated_lines / lines
    if short_lines / lines > limits[_SHORT_LINE_RATIO]:
        return dropped_by(_SHORT_LINE_RATIO), short_lines / lines

    line_feeds = _count_line_feeds(text)
    _, repeated_length = count_repeats(text, starts, ends)
    repeated_share = repeated_length / max(len(text) - line_feeds, 1)
    if repeated_share > limits[_CHAR_DUP_RATIO]:
        return dropped_by(_CHAR_DUP_RATIO), repeated_share

    # A word starts after each run of spaces. So that count lets most texts pass without their words being found.
    if line_feeds / max(_count_ends_of_spaces(flags), 1) > limits[_LIST_RATIO]:
        word_starts, _ = find_words(text, flags)
        line_feeds_per_word = line_feeds / max(len(word_starts), 1)
        if line_feeds_per_word > limits[_LIST_RATIO]:
            return dropped_by(_LIST_RATIO), line_feeds_per_word
    return KEEP, 0.0


@subroutine
def _find_nonblank_lines(text: Array, flags: Array) -> tuple[Array, Array]:
    """Return the starts and ends of the lines that hold more than white space. They are not trimmed."""
    starts, ends = split_at_line_feeds(text, 1)
    count = 0
    for line in range(len(starts)):
        start, end = trimmed(flags, int(starts[line]), int(ends[line]))
        if start < end:
            starts[count] = starts[line]
            ends[count] = ends[line]
            count += 1
    return starts[:count], ends[:count]


@leaf
def _count_line_feeds(text: Array) -> int:
    count = 0
    for at in range(len(text)):
        if text[at] == LINE_FEED:
            count += 1
    return count


@leaf
def _count_ends_of_spaces(flags: Array) -> int:
    """Count the places where a space is followed by something else."""
    count = 0
    for at in range(1, len(flags)):
        only_in_previous = flags[at - 1] & ~flags[at]
        if only_in_previous & SPACE:
            count += 1
    return count
