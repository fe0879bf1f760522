"""Say what each rule of the filters means, and show what made a text break it."""

import re
from collections import Counter
from collections.abc import Mapping

from shardmill.format.dropped import Evidence

_PASSAGES_SHOWN = 5
_LONGEST_PASSAGE = 200
_WORD = re.compile(r"\w+|[^\w\s]")
_NGRAM_RULE = re.compile(r"(top|duplicated)_(?P<size>\d+)_")

_MEANINGS = {
    "gopher_short_doc": "It has fewer than {number} words.",
    "gopher_long_doc": "It has more than {number} words.",
    "gopher_below_avg_threshold": "Its words have fewer than {number} characters on average.",
    "gopher_above_avg_threshold": "Its words have more than {number} characters on average.",
    "gopher_too_many_hashes": "It has more than {number} # signs for each word.",
    "gopher_too_many_ellipsis": "It has more than {number} ellipses for each word.",
    "gopher_too_many_bullets": "Over {share} of its lines start with a bullet.",
    "gopher_too_many_end_ellipsis": "Over {share} of its lines end in an ellipsis.",
    "gopher_below_alpha_threshold": "Under {share} of its words have a letter. Marks of punctuation count as words.",
    "gopher_enough_stop_words": "It has fewer than {number} of the words the, be, to, of, and, that, have and with.",
    "dup_para_frac": "Over {share} of its paragraphs repeat an earlier one.",
    "dup_para_char_frac": "Repeated paragraphs make up over {share} of its length.",
    "dup_line_frac": "Over {share} of its lines repeat an earlier one.",
    "dup_line_char_frac": "Repeated lines make up over {share} of its length.",
    "empty": "It has fewer than {number} lines that aren't blank.",
    "line_punct_ratio": "Under {share} of its lines end as a sentence does.",
    "short_line_ratio": "Over {share} of its lines have {short_line_length:g} characters or fewer.",
    "char_dup_ratio": "Repeated lines make up over {share} of its length.",
    "list_ratio": "It has more than {number} line ends for each word, as a list does.",
    "lorem_ipsum": 'A line that would stay has the words "lorem ipsum".',
    "curly_bracket": "A line that would stay has a curly bracket, as code does.",
    "too_few_sentences": "Fewer than {number} sentences are left once its bad lines are taken out.",
}
for _size in range(2, 5):
    _MEANINGS[f"top_{_size}_gram"] = f"Its commonest run of {_size} words makes up over {{share}} of its length."
for _size in range(5, 11):
    _MEANINGS[f"duplicated_{_size}_n_grams"] = f"Repeated runs of {_size} words make up over {{share}} of its length."

_BANNED_PHRASES = {"lorem_ipsum": "lorem ipsum", "curly_bracket": "{"}
_ENDS_OF_REPEATS = {
    "dup_para_frac": "\n\n",
    "dup_para_char_frac": "\n\n",
    "dup_line_frac": "\n",
    "dup_line_char_frac": "\n",
    "char_dup_ratio": "\n",
}


def rule_meaning(rule: str, limits: Mapping[str, float]) -> str:
    """Return a sentence about a document that breaks the rule. `limits` are the thresholds of its filter."""
    limit = limits[rule]
    return _MEANINGS[rule].format(number=f"{limit:,.10g}", share=f"{100 * limit:g}%", **limits)


def rule_evidence(rule: str, text: str, *, value: float, limit: float) -> Evidence:
    """Return what shows that a text breaks a rule, given the value that the rule measured."""
    if phrase := _BANNED_PHRASES.get(rule):
        line = next((line for line in text.splitlines() if phrase in line.lower()), "")
        start = max(line.lower().find(phrase) - _LONGEST_PASSAGE // 2, 0)
        return Evidence(passage=_whole_words(line, start))
    side = "over" if value > limit else "under"
    summary = f"{_told_apart(value, limit)}, {side} the threshold of {limit:,.10g}"
    return Evidence(summary, value=value, threshold=limit, passage=_repeats(rule, text))


def _told_apart(value: float, limit: float) -> str:
    """Return a value with three digits, or with as many as it takes not to look like the limit."""
    if value.is_integer():
        return f"{value:,.0f}"
    shown = (f"{value:.{digits}g}" for digits in range(3, 18))
    return next((text for text in shown if float(text) != limit), str(value))


def _repeats(rule: str, text: str) -> str:
    """Return the lines, paragraphs or runs of words that take most of the text, if the rule is about such repeats."""
    if rule in _ENDS_OF_REPEATS:
        pieces = text.replace("\r\n", "\n").split(_ENDS_OF_REPEATS[rule])
        counts: dict[str, int] = Counter(filter(None, map(str.strip, pieces)))
    elif found := _NGRAM_RULE.match(rule):
        size = int(found["size"])
        counts = _commonest_run(text.split(), size) or _commonest_run(_WORD.findall(text), size)
    else:
        return ""
    repeats = [(piece, count) for piece, count in counts.items() if count > 1]
    repeats.sort(key=lambda repeat: -len(repeat[0]) * (repeat[1] - 1))
    return "\n".join(f"{count:,} times: {_whole_words(piece, 0)}" for piece, count in repeats[:_PASSAGES_SHOWN])


def _commonest_run(words: list[str], size: int) -> dict[str, int]:
    """Return the commonest run of so many words with its count, if any repeats. The next would mostly overlap it."""
    runs = Counter(zip(*(words[start:] for start in range(size)), strict=False))
    return {" ".join(run): count for run, count in runs.most_common(1) if count > 1}


def _whole_words(text: str, start: int) -> str:
    """Return a short stretch of a text. It has no half of a word, which may be half of an address to be masked."""
    end = start + _LONGEST_PASSAGE
    words = text[start:end].split()
    if start and len(words) > 1:
        words[0] = "…"
    if end < len(text) and len(words) > 1:
        words[-1] = "…"
    return " ".join(words)
