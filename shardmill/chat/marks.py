"""Find where a chat template puts each message, by rendering the conversation with numbered marks inside its texts.

Searching a rendering for a message's text would go wrong, since a text can occur twice, and templates trim and cut
texts. So an answer " Hello" is rendered as " <opening mark>Hello<ending mark>", and the marks are then taken out.

The marks go within any outer white space and tags, which templates strip or test. So a rendering without its marks
is the real one, and a text whose mark is missing was left out.
"""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from shardmill.chat.template import REASONING_FIELDS, SYSTEM_ROLES, THINK_END, Message, Span

# These are the kinds of mark. Every message's text has an opening, and the assistant's has an ending too.
OPENING = 0
ENDING = 1
# Reasoning may stand in the text, before </think>, or in a field of its own.
_REASONING_OPENING = 2
_REASONING_ENDING = 3
_FIRST_FIELD_OPENING = 4  # Each of the REASONING_FIELDS has a kind, from this one on.
_KINDS_PER_MESSAGE = 8

_MARK_PREFIX = "~70912853~"  # Neither JSON's escapes nor a change of case alters it.
_MARK = re.compile(rf"{_MARK_PREFIX}(\d+)~")
_LEADING_TAG = re.compile(r"\s*(?:<[^<>\s]+>)?")
_LEADING_THINK_TAG = re.compile(r"\s*(?:<think>)?")


class Mark(NamedTuple):
    """One mark: the message that it was put into, and which place in that message it stands for."""

    message: int  # An index into the conversation.
    kind: int


class MarkedMessages(NamedTuple):
    """A copy of a conversation with marks in its texts, ready to be rendered."""

    messages: list[Message]
    kinds: list[set[int]]  # The kinds of mark that were put into each message.


class Rendering:
    """What a template made of marked messages: the text without the marks, and the place of each mark in that text."""

    def __init__(self, marked_text: str) -> None:
        pieces = _MARK.split(marked_text)
        texts = pieces[::2]
        codes = pieces[1::2]

        self.text = "".join(texts)
        self.places: dict[int, dict[int, int]] = defaultdict(dict)  # By message, and then by kind of mark.
        self.in_order: list[tuple[int, Mark]] = []  # Each mark with its place, from the start of the text.
        self.repeated: set[int] = set()  # The messages that the template wrote more than once.
        place = 0
        for text_before, code in zip(texts, codes, strict=False):
            place += len(text_before)
            mark = _parse_mark(code)
            if mark.kind in self.places[mark.message]:
                self.repeated.add(mark.message)
            self.places[mark.message][mark.kind] = place
            self.in_order.append((place, mark))


@lru_cache(4096)
def _parse_mark(code: str) -> Mark:
    message, kind = divmod(int(code), _KINDS_PER_MESSAGE)
    return Mark(message, kind)


def with_marks(messages: list[Message], first_number: int = 0, *, mark_system: bool = True) -> MarkedMessages:
    """Return copies of the messages with marks in their texts. The marks number the messages from `first_number`."""
    marked = []
    kinds = []
    for number, message in enumerate(messages, first_number):
        marker = _MessageMarker(number)
        is_marked = mark_system or message["role"] not in SYSTEM_ROLES
        marked.append(marker.mark(message) if is_marked else message)
        kinds.append(marker.kinds)
    return MarkedMessages(marked, kinds)


def marked_texts(turn: Message, field: str) -> dict[int, Span]:
    """Return the stretches of one of a turn's fields that get marks, each by the kind of the mark that opens it."""
    text = turn[field] or ""
    if field == "content":
        (reasoning_start, reasoning_end), answer_start = _split_turn(text)
        stretches = {_REASONING_OPENING: (reasoning_start, reasoning_end), OPENING: (answer_start, len(text))}
    else:
        stretches = {_field_opening(turn, field): (0, len(text))}
    cores = {kind: _core(text, start, end) for kind, (start, end) in stretches.items()}
    return {kind: (start, end) for kind, (start, end) in cores.items() if start < end}


def _split_turn(text: str) -> tuple[Span, int]:
    """Return where a turn's text has its reasoning, within the tags, and where its answer starts."""
    reasoning, closing_tag, _ = text.rpartition(THINK_END)
    return (_end_of_match(_LEADING_THINK_TAG, reasoning), len(reasoning)), len(reasoning) + len(closing_tag)


def _core(text: str, start: int, end: int) -> Span:
    """Return a stretch of a text without its outer white space."""
    stretch = text[start:end]
    start += len(stretch) - len(stretch.lstrip())
    return start, start + len(stretch.strip())


def _field_opening(turn: Message, field: str) -> int:
    """Return the kind of a reasoning field's mark. Copies of one text share it, so a template may read any of them."""
    texts = [turn.get(name) for name in REASONING_FIELDS]
    return _FIRST_FIELD_OPENING + texts.index(turn[field])


class _MessageMarker:
    """Puts the marks into one message, and notes which kinds it used."""

    def __init__(self, number: int) -> None:
        self._number = number
        self.kinds: set[int] = set()

    def mark(self, message: Message) -> Message:
        content = message["content"]
        if not isinstance(content, str):
            return message
        if message["role"] == "assistant":
            return self._mark_turn(message)
        if content.strip():
            place = _end_of_match(_LEADING_TAG, content)
        elif message["role"] in SYSTEM_ROLES:
            return message  # A mark in a blank system message would keep the template from using its default.
        else:
            place = 0
        return message | {"content": content[:place] + self._new_mark(OPENING) + content[place:]}

    def _mark_turn(self, message: Message) -> Message:
        text = message["content"]
        if THINK_END in text:
            (start, end), answer_start = _split_turn(text)
            reasoning = self._enclose(text[start:end], _REASONING_OPENING, _REASONING_ENDING)
            answer = self._enclose(text[answer_start:], OPENING, ENDING)
            marked = message | {"content": text[:start] + reasoning + text[end:answer_start] + answer}
        else:
            marked = message | {"content": self._enclose(text, OPENING, ENDING)}
        for field in REASONING_FIELDS:
            if field in message and isinstance(message[field], str):
                marked[field] = self._enclose(message[field], _field_opening(message, field), None)
        return marked

    def _enclose(self, text: str, opening: int, ending: int | None) -> str:
        """Put marks around a text, within its outer white space. A blank text gets none."""
        core = text.strip()
        if not core:
            return text
        start = len(text) - len(text.lstrip())
        end = start + len(core)
        ending_mark = "" if ending is None else self._new_mark(ending)
        return text[:start] + self._new_mark(opening) + core + ending_mark + text[end:]

    def _new_mark(self, kind: int) -> str:
        self.kinds.add(kind)
        return f"{_MARK_PREFIX}{self._number * _KINDS_PER_MESSAGE + kind}~"


def _end_of_match(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0
