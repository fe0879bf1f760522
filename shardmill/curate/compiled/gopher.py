"""Gopher's rules of quality, and then of repetition. A verdict is a rule's number in THRESHOLDS, from 1, or 0."""

import numpy as np

from shardmill.curate.compiled import compiled, leaf, mix, part
from shardmill.curate.compiled.characters import (
    DOT,
    ELLIPSIS,
    HYPHEN,
    LETTER,
    SYMBOL,
    decode,
    ends_in_dots,
    next_line,
    place_among,
    spelled,
    trimmed,
)
from shardmill.curate.compiled.repeats import count_repeats, first_equal, hash_short_spans, split_at_feeds
from shardmill.curate.compiled.words import find_words
from shardmill.format.arrays import Array

_STOP_WORDS = spelled("the", "be", "to", "of", "and", "that", "have", "with")
_HASH, _BULLET = map(ord, "#•")
_QUALITY, _LINES, _RUNS = 10, 4, 9  # the rules of each kind
_IS_LEAST = np.array([rule in (0, 2, 8, 9) for rule in range(_QUALITY + _LINES + _RUNS)])


@compiled
def judge(data: Array, edges: Array, table: Array, limits: Array) -> Array:
    verdicts = np.zeros(len(edges) - 1, np.uint16)
    measures = np.empty(len(limits))
    for row in range(len(verdicts)):
        text, flags = decode(data[edges[row] : edges[row + 1]], table)
        starts, ends = find_words(text, flags)
        _measure_quality(text, flags, starts, ends, limits[_QUALITY - 1], measures)
        verdicts[row] = _first_broken(measures[:_QUALITY], limits)
        if not verdicts[row]:
            _measure_lines(text, flags, measures[_QUALITY:])
            verdicts[row] = _first_broken(measures[: _QUALITY + _LINES], limits)
        if not verdicts[row]:
            _measure_runs(text, starts, ends, measures[_QUALITY + _LINES :])
            verdicts[row] = _first_broken(measures, limits)
    return verdicts


@leaf
def _first_broken(measures: Array, limits: Array) -> int:
    for rule in range(len(measures)):
        if measures[rule] < limits[rule] if _IS_LEAST[rule] else measures[rule] > limits[rule]:
            return rule + 1
    return 0


@leaf
def _measure_quality(text: Array, flags: Array, starts: Array, ends: Array, enough: float, out: Array) -> None:
    """Stop words are counted only until there are `enough`."""
    real = real_length = lettered = stop_words = different = 0
    for word in range(len(starts)):
        start, end = int(starts[word]), int(ends[word])
        in_any, in_all = int(flags[start]), flags[start] & SYMBOL
        if in_any & (LETTER | SYMBOL) != LETTER:
            for at in range(start + 1, end):
                in_any |= flags[at]
                in_all &= flags[at]
        real += in_all == 0
        real_length += (in_all == 0) * (end - start)
        lettered += in_any & LETTER > 0
        if different < enough and end - start <= 4:
            place = place_among(_STOP_WORDS, text, start, end)
            if place >= 0 and not stop_words >> place & 1:
                stop_words |= 1 << place
                different += 1

    hashes = ellipses = triples = dots = 0
    for at in range(len(text)):
        hashes += text[at] == _HASH
        ellipses += text[at] == ELLIPSIS
    for at in range(len(text) - 2):
        triples += (text[at] == DOT) & (text[at + 1] == DOT) & (text[at + 2] == DOT)
    for at in range(len(text) if triples else 0):  # this loop is slow, and most texts have none
        dots = dots % 3 + 1 if text[at] == DOT else 0
        ellipses += dots == 3

    lines = bullets = trailing = at = 0
    while at < len(text):
        end, following = next_line(text, flags, at)
        start, end = trimmed(flags, at, end)
        if start < end:
            bullets += text[start] in (_BULLET, HYPHEN)
            trailing += text[end - 1] == ELLIPSIS or ends_in_dots(text, start, end)
        lines, at = lines + 1, following

    words, lines = max(len(starts), 1), max(lines, 1)
    out[0] = out[1] = real
    out[2] = out[3] = real_length / max(real, 1)
    out[4], out[5], out[6], out[7] = hashes / words, ellipses / words, bullets / lines, trailing / lines
    out[8], out[9] = lettered / words, different


@part
def _measure_lines(text: Array, flags: Array, out: Array) -> None:
    start, end = trimmed(flags, 0, len(text))
    for kind in range(2):  # paragraphs, and then lines
        whole = text if kind else text[start:end]
        starts, ends = split_at_feeds(whole, 2 - kind)
        count, length = count_repeats(whole, starts, ends)
        out[2 * kind], out[2 * kind + 1] = count / len(starts), length / max(len(text), 1)


@part
def _measure_runs(text: Array, starts: Array, ends: Array, out: Array) -> None:
    """For runs of 2 to 10 words. Only a run that repeats can open a longer one that does, so few stay in play."""
    words = hash_short_spans(text, starts, ends)
    lengths = np.zeros(len(words) + 1, np.int32)  # a running total
    for word in range(len(words)):
        lengths[word + 1] = lengths[word] + ends[word] - starts[word]
    places, runs, count = np.arange(len(words)).astype(np.int32), words.copy(), len(words)
    for size in range(2, 2 + _RUNS):
        while count and places[count - 1] + size > len(words):
            count -= 1
        for number in range(count):
            runs[number] = mix(runs[number] * np.uint64(3) + words[places[number] + size - 1])
        firsts, times = first_equal(runs[:count]), np.zeros(count, np.int32)
        for number in range(count):
            times[firsts[number]] += 1

        covered = 0
        if size > 4:
            is_recorded, reached = np.zeros(count, np.bool_), 0
            for number in range(count):
                if places[number] >= reached:
                    if is_recorded[firsts[number]]:
                        reached = places[number] + size
                        covered += lengths[reached] - lengths[places[number]]
                    is_recorded[firsts[number]] = True
        elif size <= len(words):
            most, place = 1, 0
            for number in range(count):
                if times[number] > most:
                    most, place = times[number], places[number]
            covered = most * (lengths[place + size] - lengths[place] + size - 1)
        out[size - 2] = covered / max(len(text), 1)

        kept = 0
        for number in range(count):
            if times[firsts[number]] > 1:
                places[kept], runs[kept] = places[number], runs[number]
                kept += 1
        count = kept
