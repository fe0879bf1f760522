"""How a template opens and closes the assistant's turns and takes tool calls, learnt from a few tiny conversations."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from shardmill.chat.marks import ENDING, OPENING, Rendering, with_marks
from shardmill.chat.template import BadConversation, ChatTemplate, Message
from shardmill.common.text import common_length

_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+")
_LONGEST_PIECE = 80
_EMPTY_REASONING = re.compile("think|thought", re.IGNORECASE)
_SYSTEM, _USER, _ANSWER = ({"role": role, "content": "x"} for role in ("system", "user", "assistant"))
_NAME, _ID, _VALUE = "probe_one", "a1b2c3d4e", "probe_value"
_ARGUMENTS = {"key": _VALUE}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "x"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "x", "parameters": _SCHEMA}}]


@dataclass(frozen=True)
class Ending:
    """How one kind of turn ends, where that isn't with a stop token."""

    closers: tuple[str, ...] = ()  # tokens that close it, though the model doesn't stop at them
    appended: str = ""  # the stop token that only the next message would bring, for a conversation's last turn


@dataclass(frozen=True)
class ChatStyle:
    stops: tuple[str, ...]  # the tokens at which generating ends
    text: Ending = Ending()
    call: Ending = Ending()
    stops_answers: bool = True  # whether an answer is followed by one of the `stops`
    has_prompt: bool = False  # whether its generation prompt is the opening of an assistant's turn
    filler: str = ""  # what it puts between that prompt and an answer
    spaces: tuple[str, str] = ("", "")  # the white space just before an earlier answer, and before the last
    most_calls: int | None = None  # that it shows of one message, if it has a limit
    shows_text_with_calls: bool = False  # in the last turn at least
    shows_tools: bool = True
    shows_arguments: bool = True
    arguments: Literal["either", "object", "text"] = "either"
    needs_function: bool = False  # whether a call's name and arguments must be within "function"
    needs_ids: bool = False
    needs_null_text: bool = False  # whether it shows calls only where a message's content is None
    renamed: tuple[tuple[str, str], ...] = ()  # the roles that it doesn't know, each with its usual name

    @property
    def filler_is_trained(self) -> bool:
        """The model has to write it. But an empty reasoning block would teach it not to reason."""
        return bool(self.filler.strip()) and not _EMPTY_REASONING.search(self.filler)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def common_opening(text: str, other: str) -> int:
    """The length of what two texts start with, short of any tag or word in which they part."""
    length = common_length(text, other)
    if length < len(other):
        for piece in _PIECE.finditer(other, max(length - _LONGEST_PIECE, 0)):
            if piece.end() > length:
                return min(piece.start(), length)
    return length


def learn_style(template: ChatTemplate, added_tokens: list[str], stops: list[str]) -> ChatStyle:
    prober = _Prober(template, [token for token in added_tokens if token.strip()], stops)
    return prober.with_calls(prober.with_text(ChatStyle(tuple(stops), renamed=prober.unknown_roles())))


class _Prober:
    def __init__(self, template: ChatTemplate, added: list[str], stops: list[str]) -> None:
        self._template, self._added = template, added
        self._token, self._stop = any_of(added), any_of(stops)
        self._no_text: str | None = ""
        self._start = [_USER]
        if self._render([_ANSWER]) is None:
            self._start = [_SYSTEM, _USER]
        self._turn = len(self._start)

    def unknown_roles(self) -> tuple[tuple[str, str], ...]:
        def shows(role: str, is_result: bool) -> bool:
            message = {"role": role, "content": "probe_text", "name": _NAME, "tool_call_id": _ID}
            opening = [*self._start, _calling([_call(_ARGUMENTS)], ""), message] if is_result else [message, _USER]
            try:
                return "probe_text" in self._template.render([*opening, _ANSWER], None)
            except BadConversation:
                return False

        usual = {"developer": "system", "function": "tool", "ipython": "tool"}
        return tuple((role, name) for role, name in usual.items() if not shows(role, name == "tool"))

    def with_text(self, style: ChatStyle) -> ChatStyle:
        last, earlier = self._render([_ANSWER]), self._render([_ANSWER, _USER, _ANSWER])
        if not (last and ENDING in last.places[self._turn]):  # nothing is known, so any token may close a turn
            return replace(style, text=Ending(tuple(self._added)))
        earlier = earlier if earlier and ENDING in earlier.places[self._turn] else last
        tails = [self._until_next(one, one.places[self._turn][ENDING]) for one in (earlier, last)]
        ending = Ending(appended=self._only_next_brings(*tails))
        if self._token.search(tails[1]) and not ending.appended:
            firsts = (self._token.search(tail) for tail in tails if not self._stop.search(tail))
            ending = Ending(tuple(dict.fromkeys(found[0] for found in firsts if found)))
        leads = [one.text[: one.places[self._turn].get(OPENING, 0)] for one in (earlier, last)]
        style = replace(
            style,
            text=ending,
            stops_answers=bool(ending.appended or self._stop.search(tails[1])),
            spaces=(leads[0][len(leads[0].rstrip()) :], leads[1][len(leads[1].rstrip()) :]),
        )
        plain, prompted = self._render([]), self._render([], prompt=True)
        if not (plain and prompted):
            return style
        shared = common_opening(leads[1], prompted.text)
        has_prompt = bool(leads[1][common_opening(leads[1], plain.text) : shared].strip())
        is_header = shared == len(prompted.text) or _EMPTY_REASONING.search(prompted.text[shared:])
        if not (has_prompt and is_header):
            return style
        return replace(style, has_prompt=True, filler=leads[1][shared:])

    def with_calls(self, style: ChatStyle) -> ChatStyle:
        with_tools = self._render([_ANSWER], _TOOLS)
        style = replace(style, shows_tools=with_tools is None or "probe_tool" in with_tools.text)
        forms = [_call(_ARGUMENTS)], [_call(json.dumps(_ARGUMENTS))]
        as_object, as_text = map(self._shown, forms)
        if as_object is None and as_text is None:
            return style
        if _NAME not in f"{as_object}{as_text}":
            self._no_text = None
            as_object, as_text = map(self._shown, forms)
        if _NAME not in f"{as_object}{as_text}":
            return replace(style, most_calls=0)
        style = replace(style, shows_arguments=_VALUE in f"{as_object}{as_text}")
        takes_text = as_object is None or repr(_ARGUMENTS) in as_object
        takes_text |= _VALUE not in str(as_object) and style.shows_arguments
        style = replace(style, arguments="text" if takes_text else "either" if as_object == as_text else "object")
        call = _call(json.dumps(_ARGUMENTS) if takes_text else _ARGUMENTS)
        function = call["function"]
        second = call | {"id": _ID[::-1], "function": function | {"name": "probe_two"}}
        with_text = self._render([_calling([call], "x")], _TOOLS)
        return replace(
            style,
            call=self._call_ending(call),
            most_calls=None if "probe_two" in (self._shown([call, second]) or "probe_two") else 1,
            shows_text_with_calls=bool(with_text and with_text.places[self._turn]),
            needs_function=_NAME not in (self._shown([{"id": _ID, **function}]) or ""),
            needs_null_text=self._no_text is None,
            needs_ids=self._shown([{"type": "function", "function": function}]) is None,
        )

    def _call_ending(self, call: dict[str, Any]) -> Ending:
        result = {"role": "tool", "content": "x", "name": _NAME, "tool_call_id": _ID}
        last = self._render([_calling([call], self._no_text)], _TOOLS)
        earlier = self._render([_calling([call], self._no_text), result, _ANSWER], _TOOLS) or last
        if not (last and earlier):
            return Ending()
        tails = [self._until_next(one, one.text.find(_NAME)) for one in (earlier, last)]
        if self._stop.search(tails[1]) or self._stop.search(tails[0]):
            return Ending(appended=self._only_next_brings(*tails))
        return Ending(tuple(self._token.findall(tails[0][: common_opening(*tails)])[-1:]))

    def _only_next_brings(self, earlier: str, last: str) -> str:
        stop = None if self._stop.search(last) else self._stop.search(earlier)
        return earlier[min(common_opening(earlier, last), stop.start()) : stop.end()] if stop else ""

    def _until_next(self, rendering: Rendering, start: int) -> str:
        later = (at for at, mark in rendering.in_order if at >= start and mark.message > self._turn)
        return rendering.text[start : next(later, None)]

    def _shown(self, calls: list[dict[str, Any]]) -> str | None:
        rendering = self._render([_calling(calls, self._no_text)], _TOOLS)
        return rendering.text if rendering else None

    def _render(self, rest: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> Rendering | None:
        try:
            return Rendering(self._template.render(with_marks([*self._start, *rest])[0], tools, prompt))
        except BadConversation:
            return None


def _call(arguments: Any) -> dict[str, Any]:
    return {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}


def _calling(calls: list[dict[str, Any]], content: str | None) -> Message:
    return {"role": "assistant", "content": content, "tool_calls": calls}
