"""Find where a template puts each part of a conversation, by rendering it with numbered marks inside its texts.

The marks go within any outer white space and tags, which templates strip or test. So a rendering without its marks
is the real one, and a part whose mark is missing was left out.
"""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from shardmill.chat.template import Message

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
THINK_END = "</think>"
OPENING, ENDING = 0, 1  # of a message's text. Its reasoning has the kinds above these.
_SIGN = "~70912853~"  # JSON and changes of case leave it as it is
_MARK = re.compile(rf"{_SIGN}(\d+)~")
_KINDS = 8
_LEAD = re.compile(r"\s*(?:<[^<>\s]+>)?")
_THINK_START = re.compile(r"\s*(?:<think>)?")


class Mark(NamedTuple):
    message: int
    kind: int


@lru_cache(4096)
def _mark_of(number: str) -> Mark:
    return Mark(*divmod(int(number), _KINDS))


class Rendering:
    """A marked conversation's text without the marks, and the place of each mark in it."""

    def __init__(self, marked: str) -> None:
        parts = _MARK.split(marked)
        self.text = "".join(parts[::2])
        self.places: dict[int, dict[int, int]] = defaultdict(dict)  # by message and kind
        self.in_order: list[tuple[int, Mark]] = []
        self.repeated: set[int] = set()
        at = 0
        for before, mark in zip(parts[::2], map(_mark_of, parts[1::2]), strict=False):
            at += len(before)
            if mark.kind in self.places[mark.message]:
                self.repeated.add(mark.message)
            self.places[mark.message][mark.kind] = at
            self.in_order.append((at, mark))


def with_marks(messages: list[Message]) -> tuple[list[Message], list[set[int]]]:
    """The marked messages, and the kinds of mark that each has."""
    kinds: list[set[int]] = [set() for _ in messages]
    return [_marked(message, number, kinds[number]) for number, message in enumerate(messages)], kinds


def _marked(message: Message, number: int, kinds: set[int]) -> Message:
    def mark(kind: int) -> str:
        kinds.add(kind)
        return f"{_SIGN}{number * _KINDS + kind}~"

    def enclosed(text: str, first: int, last: int | None) -> str:
        if not (core := text.strip()):
            return text
        start = len(text) - len(text.lstrip())
        return text[:start] + mark(first) + core + ("" if last is None else mark(last)) + text[start + len(core) :]

    if (content := message["content"]) is None:
        return message
    if message["role"] != "assistant":
        if message["role"] in ("system", "developer") and not content.strip():
            return message  # a mark would keep the template from using its default
        at = _end_of(_LEAD, content) if content.strip() else 0
        return message | {"content": content[:at] + mark(OPENING) + content[at:]}
    reasoning, tag, answer = content.rpartition(THINK_END)
    at = _end_of(_THINK_START, reasoning)
    changed = {"content": reasoning[:at] + enclosed(reasoning[at:], 2, 3) + tag + enclosed(answer, OPENING, ENDING)}
    for kind, field in enumerate(REASONING_FIELDS, 4):
        if isinstance(text := message.get(field), str):
            changed[field] = enclosed(text, kind, None)
    return message | changed


def _end_of(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0
