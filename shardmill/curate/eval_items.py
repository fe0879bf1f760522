"""Find what to index in a test set's record: each of its texts, and each short question followed by its choices.

No names of columns are known. So any short text may be the question of any list beside it: a wrong guess does no harm,
since no document has those words in a row. Choices may also be the fields after a question. But a choice must not be
taken for that question, as other quizzes may have the same choices.
"""

import re
import string
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

from shardmill.chat.cells import parse_cell
from shardmill.curate.contamination import LEAST_WORDS

_LONGEST_NAME = 24
"""A longer key of an object is taken for a text, as where questions are the keys of their answers."""
_MOST_FIELDS = 40  # A record with more is a collection of items, and no item.
_MOST_CHOICES = 6  # The words that a match needs have come by then.
_CHOICES_THAT_SUFFICE = 3
_BEFORE_CHOICES = ("", "options", "choices")
_ONLY_A_URL = re.compile(r"\s*https?://\S+\s*")
_LABEL = re.compile(r"^\s*\(?[A-Za-z1-9][.):]\s+")
_ASKS = re.compile(r"[?:？：]\s*$|__")


@dataclass
class EvalTexts:
    """What some records give to the index."""

    texts: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    """Each is a short question with choices after it. It matches only from its first word on."""

    def add(self, record: Any) -> None:
        """Add every string at any depth, also within a cell that holds JSON."""
        waiting = deque([record])
        is_top_level = True
        while waiting:
            value = _plain(waiting.popleft())
            if isinstance(value, str):
                if not _ONLY_A_URL.fullmatch(value):  # A page may cite an item's source without having the item.
                    self.texts.append(value)
            elif isinstance(value, dict | list):
                fields = [_plain(item) for item in (value.values() if isinstance(value, dict) else value)]
                waiting.extend(fields)
                if isinstance(value, dict):
                    waiting.extend(key for key in value if len(str(key)) > _LONGEST_NAME)
                if len(fields) <= _MOST_FIELDS:
                    self.questions += _questions_with_choices(fields, is_top_level=is_top_level)
            is_top_level = False


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # It may be an image.
            return value.decode()
    if isinstance(value, str) and value.startswith(("[", "{")):
        value = parse_cell(value)
    if isinstance(value, str) and not value.isascii():
        return value.encode(errors="replace").decode()  # A lone surrogate becomes "?".
    return list(value) if isinstance(value, tuple) else value


def _questions_with_choices(fields: list[Any], *, is_top_level: bool) -> Iterator[str]:
    questions = [place for place, value in enumerate(fields) if _may_be_short_question(value)]
    lists = [choices for value in fields for choices in _lists_of_choices(value)] if questions else []
    for place in questions:
        for choices in lists:
            yield from _spellings(fields[place], choices)
        is_first_text = is_top_level and not any(_has_words(value) for value in fields[:place])
        if not is_first_text and not _ASKS.search(fields[place]):
            continue
        # Other fields, such as the answer, may come after the choices. So the item may end at any of the later ones.
        following = _as_texts(fields[place + 1 :])[:_MOST_CHOICES]
        for number in range(1, len(following) + 1):
            if number >= _CHOICES_THAT_SUFFICE or number == len(following):
                yield from _spellings(fields[place], following[:number])


def _has_words(value: Any) -> bool:
    """Return whether a value is a text, and not just an id or a label."""
    if not isinstance(value, str):
        return False
    return len(value.split(maxsplit=2)) > 2 if value.isascii() else len(value) > 3


def _may_be_short_question(value: Any) -> bool:
    # Marks and counting may leave it with fewer words than it seems to have. Chinese has no spaces to count them by.
    return _has_words(value) and len(value) < 20 * LEAST_WORDS and len(value.split()) < 2 * LEAST_WORDS


def _lists_of_choices(value: Any) -> Iterator[list[str]]:
    """Yield the lists that a field may stand for, as ["a", "b"], {"text": ["a", "b"]} or [{"text": "a"}, ...] do."""
    if isinstance(value, dict):
        candidates = [list(value.values()), list(value), *(item for item in value.values() if isinstance(item, list))]
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        candidates = [[item.get(name) for item in value[:_MOST_CHOICES]] for name in value[0]]
    else:
        candidates = [value] if isinstance(value, list) else []
    for candidate in candidates:
        if len(choices := _as_texts(candidate[:_MOST_CHOICES])) > 1:
            yield choices


def _as_texts(values: list[Any]) -> list[str]:
    return [str(value)[:1000] for value in values if isinstance(value, str | int | float) and value != ""]


def _spellings(question: str, choices: list[str]) -> Iterator[str]:
    """Yield the ways in which a page sets a question out: with its choices bare, lettered or numbered."""
    if all(map(_LABEL.match, choices)):
        choices = [_LABEL.sub("", choice) for choice in choices]
    lettered = chain.from_iterable(zip(string.ascii_uppercase, choices, strict=False))
    numbered = chain.from_iterable(zip(map(str, count(1)), choices, strict=False))
    for lines in (choices, list(lettered), list(numbered)):
        for heading in _BEFORE_CHOICES:
            yield "\n".join([question, heading, *lines]).encode(errors="replace").decode()
