"""Find the assistant's turns in a rendered conversation, and what the template has left out of it."""

import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from shardmill.chat.marks import ENDING, OPENING, THINK_END, Rendering, with_marks
from shardmill.chat.style import ChatStyle, any_of, common_opening
from shardmill.chat.template import BadConversation, ChatTemplate, Message
from shardmill.chat.tool_calls import name_of

Span = tuple[int, int]
_NAMES = {"system": "system message", "developer": "system message", "user": "user's text"}


@dataclass
class Rendered:
    text: str
    spans: dict[int, Span] = field(default_factory=dict)  # by message: what the model writes, to its stop token
    losses: list[str] = field(default_factory=list)
    lacks_reasoning: bool = False  # of earlier turns
    lacks_tools: bool = False


class SpanFinder:
    def __init__(self, template: ChatTemplate, style: ChatStyle, added_tokens: list[str]) -> None:
        self._template, self.style = template, style
        self._stop = any_of(style.stops)
        self._after_text, self._after_calls = (any_of([*style.stops, *e.closers]) for e in (style.text, style.call))
        self._next_token = re.compile(rf"\s*({any_of(filter(str.strip, added_tokens)).pattern})")

    def find(self, messages: list[Message], tools: list[Any] | None) -> Rendered:
        text, (marked, kinds) = self._template.render(messages, tools), with_marks(messages)
        seen = Rendering(self._template.render(marked, tools))
        if seen.text != text:
            raise BadConversation("the chat template changes the messages' text in a way that leaves no mask to find")
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if turns[-1] == len(messages) - 1:
            seen.text += (self.style.call if self._shows_calls(messages[-1]) else self.style.text).appended
        found = Rendered(seen.text, lacks_tools=bool(tools) and not self.style.shows_tools)
        starts = [self._start(seen, messages[turn], kinds[turn], marked[:turn], tools) for turn in turns]
        for turn, start, following in zip(turns, starts, [*starts[1:], len(seen.text)], strict=True):
            found.spans[turn] = start, self._end(seen, messages[turn], turn, start, following)
        for number, message in enumerate(messages):
            missing = kinds[number] - seen.places[number].keys()
            if message["role"] == "assistant":
                self._check_turn(found, seen, message, number, missing, is_final=number == turns[-1])
            elif missing:
                found.losses.append(f"the {_NAMES.get(message['role'], 'tool result')} (message {number + 1})")
        return found

    def _shows_calls(self, message: Message) -> bool:
        return "tool_calls" in message and self.style.most_calls != 0

    def _start(
        self, seen: Rendering, message: Message, kinds: set[int], earlier: list[Message], tools: list[Any] | None
    ) -> int:
        style, own = self.style, seen.places[len(earlier)]
        if len(earlier) in seen.repeated:
            raise _unknown(len(earlier))
        _, tag, answer = (message["content"] or "").rpartition(THINK_END)
        is_answer_alone = own.keys() == {OPENING, ENDING} and (not tag or len(kinds) > len(own))
        if not is_answer_alone or self._shows_calls(message):
            start = min([self._end_of_header(seen, earlier, tools), *own.values()])
            is_untrained = not style.filler_is_trained and seen.text.startswith(style.filler, start)
            return min([start + len(style.filler) * is_untrained, *own.values()])
        start, spaces = own[OPENING], answer[: len(answer) - len(answer.lstrip())]
        if spaces and seen.text.endswith(style.spaces[seen.in_order[-1][1].message == len(earlier)] + spaces, 0, start):
            start -= len(spaces)  # the template didn't trim them
        return start - len(style.filler) * (style.filler_is_trained and seen.text.endswith(style.filler, 0, start))

    def _end_of_header(self, seen: Rendering, earlier: list[Message], tools: list[Any] | None) -> int:
        """Where generating would begin. Earlier turns may be written otherwise there, so this goes by the last mark."""
        if self.style.has_prompt:
            prompt = Rendering(self._template.render(earlier, tools, generation_prompt=True))
        else:
            answer = with_marks([*earlier, {"role": "assistant", "content": "x"}])[0][-1]
            prompt = Rendering(self._template.render([*earlier, answer], tools))
            if (end := prompt.places[len(earlier)].get(OPENING)) is None:
                raise _unknown(len(earlier))
            prompt.text = prompt.text[:end]
        shared = (
            (seen.places[mark.message][mark.kind], at)
            for at, mark in reversed(prompt.in_order)
            if mark.message < len(earlier) and mark.kind in seen.places[mark.message]
        )
        here, there = next(shared, (0, 0))
        header = prompt.text[there:]
        length = common_opening(seen.text[here : here + len(header)], header)
        if self._stop.search(header, length):  # they part within an earlier turn
            raise _unknown(len(earlier))
        return here + length

    def _end(self, seen: Rendering, message: Message, turn: int, start: int, following: int) -> int:
        text, own, has_calls = seen.text, seen.places[turn], self._shows_calls(message)
        after = max([start, *own.values()])
        marks = islice(seen.in_order, bisect_left(seen.in_order, (start,)), None)
        limit = min(following, next((at for at, mark in marks if mark.message != turn and at > start), following))
        if after > limit:
            raise BadConversation("the chat template mixes the assistant's turns with others, so no mask can be found")
        closer = (self._after_calls if has_calls else self._after_text).search(text, after, limit)
        if ENDING not in own:  # a token may close the reasoning too
            closer = self._stop.search(text, after, limit) or closer
        if closer is None:
            if has_calls or (own and ENDING not in own):
                raise _unknown(turn)
            return after
        at, token = closer.end(), closer[0]
        while token not in self.style.stops:
            if not (found := self._next_token.match(text, at, limit)):
                return closer.end()
            at, token = found.end(), found[1]
        return at

    def _check_turn(
        self, found: Rendered, seen: Rendering, message: Message, turn: int, missing: set[int], *, is_final: bool
    ) -> None:
        own, calls, style = seen.places[turn], message.get("tool_calls", []), self.style
        # Some templates take the text beside a call for reasoning, and some drop reasoning that has tags of their own.
        is_reasoning = ENDING in own or (calls and style.shows_text_with_calls)
        if missing & {OPENING, ENDING} and not is_reasoning:
            found.losses.append(f"the assistant's text (message {turn + 1})")
        elif missing and is_final:
            found.losses.append(f"the final turn's reasoning (message {turn + 1})")
        elif missing:
            found.lacks_reasoning = True
        if calls:
            start, end = found.spans[turn]
            shown = found.text[start : own.get(OPENING, end)] + " " + found.text[own.get(ENDING, end) : end]
            is_too_many = style.most_calls is not None and len(calls) > style.most_calls
            if is_too_many or any(shown.count(name) < count for name, count in Counter(map(name_of, calls)).items()):
                found.losses.append(f"a tool call (message {turn + 1})")
            elif not style.shows_arguments:
                found.losses.append(f"a tool call's arguments (message {turn + 1})")


def _unknown(turn: int) -> BadConversation:
    return BadConversation(f"can't tell where the chat template puts message {turn + 1}, so it has no mask")
