"""Find the assistant's text in a rendered conversation, for templates that don't mark it.

The conversation is rendered again with a marker in place of an assistant's message. What differs
between the two renderings is that message's text. Both renderings hold the whole conversation, so a
template that rewrites earlier turns does so in both.
"""

import re
from typing import Any

from shardmill.encode.chat_template import BadConversation, ChatTemplate, Message

_MARKER = "\U0010fff0\U0010fff1"
_OWN_FIELDS = ("tool_calls", "reasoning_content", "reasoning", "thinking")
Span = tuple[int, int]


class SpanFinder:
    def __init__(self, template: ChatTemplate, added_tokens: list[str]) -> None:
        self._template = template
        names = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self._names = tuple(names)
        self._closer = re.compile(r"\s*(?:" + ("|".join(map(re.escape, names)) or "(?!)") + ")")
        self._closes_turns: bool | None = None

    def find(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, list[Span]]:
        """The rendering, and each assistant turn in it from its first character to its end-of-turn token."""
        text = self._template.render(messages, tools)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns:
            raise BadConversation("there is no assistant message to train on")
        if _MARKER in text:
            raise BadConversation("the text holds the private-use characters U+10FFF0 U+10FFF1")
        spans = self._all_at_once(text, messages, tools, turns)
        spans = spans or [self._one_turn(text, messages, tools, turn) for turn in turns]
        for turn, (start, end) in zip(turns, spans, strict=True):
            if messages[turn].get("tool_calls") and self._is_only_content(text[start:end], messages[turn]):
                raise BadConversation("the chat template leaves out the tool calls; pass one that has them")
        if any(end > start for (_, end), (start, _) in zip(spans, spans[1:], strict=False)):  # noqa: RUF007
            raise BadConversation("the chat template mixes the assistant's turns, so no mask can be found")
        return text, spans

    def _is_only_content(self, shown: str, message: Message) -> bool:
        rest = shown.strip().removeprefix(message["content"].strip()).strip()
        return not rest or rest in self._names

    def _marked(self, messages: list[Message], tools: list[Any] | None, turns: list[int]) -> list[str]:
        """The rendering, cut where those turns' text would be."""
        marked = list(messages)
        for turn in turns:
            marked[turn] = {k: v for k, v in messages[turn].items() if k not in _OWN_FIELDS} | {"content": _MARKER}
        return self._template.render(marked, tools).split(_MARKER)

    def _all_at_once(
        self, text: str, messages: list[Message], tools: list[Any] | None, turns: list[int]
    ) -> list[Span] | None:
        """The usual case, in which each content appears as it is or trimmed."""
        frame = self._marked(messages, tools, turns)
        if len(frame) != len(turns) + 1 or not text.startswith(frame[0]):
            return None
        spans, at = [], len(frame[0])
        for turn, after in zip(turns, frame[1:], strict=True):
            content = messages[turn]["content"]
            shown = next((c for c in (content, content.strip()) if text.startswith(c + after, at)), None)
            if shown is None:
                return None
            spans.append((at, at + len(shown) + self._closing(after)))
            at += len(shown) + len(after)
        return spans if at == len(text) else None

    def _one_turn(self, text: str, messages: list[Message], tools: list[Any] | None, turn: int) -> Span:
        frame = self._marked(messages, tools, [turn])
        unknown = BadConversation(f"can't tell where the chat template puts message {turn + 1}, so it has no mask")
        if len(frame) != 2:
            raise unknown
        before, after = frame
        if not text.startswith(before):
            # The template's filler, such as an empty <think> block, gave way to the assistant's own text.
            before = before[: self._header_end(before, messages[:turn], tools)]
        closing = self._closing(after)
        end = len(text) - len(after) + closing
        # A tool call may end with another token than plain text does.
        closed = text.endswith(after) or (closing and text.endswith(self._names, 0, end))
        if not (text.startswith(before) and text.endswith(after[closing:]) and closed and len(before) <= end):
            raise unknown
        return len(before), end

    def _header_end(self, before: str, earlier: list[Message], tools: list[Any] | None) -> int:
        plain, prompted = (self._template.render(earlier, tools, prompt) for prompt in (False, True))
        header = prompted[len(plain) :] if prompted.startswith(plain) else ""
        return before.rfind(header) + len(header) if header and header in before else len(before)

    def _closing(self, after: str) -> int:
        """The length of the end-of-turn token at the start of `after`, with any space before it."""
        if self._closes_turns is None:
            # Unless a token follows the very last turn too, what follows a turn is the next one's header.
            probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
            try:
                self._closes_turns = bool(self._closer.match(self._marked(probe, None, [])[-1]))
            except BadConversation:
                self._closes_turns = True
        found = self._closer.match(after) if self._closes_turns else None
        return found.end() if found else 0
