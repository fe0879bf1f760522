"""The numbers that curation's rules compare with, and their defaults. Most are named for the reason that they give."""

import math
from collections.abc import Mapping

THRESHOLDS: dict[str, dict[str, float]] = {
    "gopher": {
        "gopher_short_doc": 50,
        "gopher_long_doc": 100_000,
        "gopher_below_avg_threshold": 3,
        "gopher_above_avg_threshold": 10,
        "gopher_too_many_hashes": 0.1,
        "gopher_too_many_ellipsis": 0.1,
        "gopher_too_many_bullets": 0.9,
        "gopher_too_many_end_ellipsis": 0.3,
        "gopher_below_alpha_threshold": 0.8,
        "gopher_enough_stop_words": 2,
        "dup_para_frac": 0.3,
        "dup_para_char_frac": 0.2,
        "dup_line_frac": 0.3,
        "dup_line_char_frac": 0.2,
        "top_2_gram": 0.2,
        "top_3_gram": 0.18,
        "top_4_gram": 0.16,
        "duplicated_5_n_grams": 0.15,
        "duplicated_6_n_grams": 0.14,
        "duplicated_7_n_grams": 0.13,
        "duplicated_8_n_grams": 0.12,
        "duplicated_9_n_grams": 0.11,
        "duplicated_10_n_grams": 0.1,
    },
    "fineweb": {
        "empty": 1,
        "line_punct_ratio": 0.12,
        "short_line_ratio": 0.67,
        "char_dup_ratio": 0.01,
        "list_ratio": 0.3,
        "short_line_length": 30,
    },
    "c4": {
        "lorem_ipsum": 1,
        "curly_bracket": 1,
        "too_few_sentences": 5,
        "min_words_per_line": 3,
        "max_word_length": 1000,
        "no_terminal_punct": 1,
    },
}
"""Each filter's rules, with their defaults. The compiled filters take the numbers in this order."""

FILTER_OF_RULE = {rule: name for name, rules in THRESHOLDS.items() for rule in rules}


def takes_share(rule: str) -> bool:
    """Return whether a rule's threshold is a share, which can't be over 1."""
    if rule == "list_ratio":  # It counts line ends for each word, and there may be more of those than words.
        return False
    return 0 < THRESHOLDS[FILTER_OF_RULE[rule]][rule] < 1


def limits_of(name: str, given: Mapping[str, float | None]) -> list[float]:
    """Return a filter's thresholds in order. A rule that is switched off gets NaN, which nothing is over or under."""
    values = (given.get(rule, default) for rule, default in THRESHOLDS[name].items())
    return [math.nan if value is None else float(value) for value in values]
