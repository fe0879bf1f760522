"""FineWeb's own rules. A verdict is a rule's number in THRESHOLDS, from 1, or 0."""

import numpy as np

from shardmill.curate.compiled import compiled, part
from shardmill.curate.compiled.characters import LINE_FEED, SPACE, TERMINAL, decode, trimmed
from shardmill.curate.compiled.repeats import count_repeats, split_at_feeds
from shardmill.curate.compiled.words import find_words
from shardmill.format.arrays import Array


@compiled
def judge(data: Array, edges: Array, table: Array, limits: Array) -> Array:
    verdicts = np.zeros(len(edges) - 1, np.uint16)
    for row in range(len(verdicts)):
        text, flags = decode(data[edges[row] : edges[row + 1]], table)
        verdicts[row] = _verdict(text, flags, limits)
    return verdicts


@part
def _verdict(text: Array, flags: Array, limits: Array) -> int:
    least_lines, least_closed, most_short, most_repeated, most_feeds, short_length = limits
    starts, ends = split_at_feeds(text, 1)
    lines = closed = short = 0
    for line in range(len(starts)):
        start, end = int(starts[line]), int(ends[line])
        if trimmed(flags, start, end)[0] < end:
            starts[lines], ends[lines] = start, end
            lines += 1
            closed += flags[end - 1] & TERMINAL > 0
            short += end - start <= short_length
    if lines < least_lines:
        return 1
    if closed / max(lines, 1) < least_closed:
        return 2
    if short / max(lines, 1) > most_short:
        return 3
    feeds = pieces = 0
    for at in range(len(text)):
        feeds += text[at] == LINE_FEED
    if count_repeats(text, starts[:lines], ends[:lines])[1] / max(len(text) - feeds, 1) > most_repeated:
        return 4
    for at in range(1, len(text)):
        pieces += flags[at - 1] & ~flags[at] & SPACE
    # There are at least as many words as pieces, so most texts pass without their words being found.
    if feeds / max(pieces, 1) > most_feeds and feeds / max(len(find_words(text, flags)[0]), 1) > most_feeds:
        return 5
    return 0
