"""Search and compare the texts that a chat template has rendered."""

import re
from collections.abc import Iterable

from shardmill.common.text import common_length

_MATCHES_NOTHING = "(?!)"
_TAG_OR_WORD = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+")
_LONGEST_TAG_OR_WORD = 80


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the tokens. Where several start at one place, the longest wins."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)


def common_opening(text: str, other: str) -> int:
    """Return the length of what two texts start with, short of any tag or word within which they begin to differ.

    So "a<|user|>" and "a<|tool|>" have one character in common, and not three.
    """
    length = common_length(text, other)
    if length == len(other):
        return length
    for found in _TAG_OR_WORD.finditer(other, max(length - _LONGEST_TAG_OR_WORD, 0)):
        if found.end() > length:
            return min(found.start(), length)
    return length
