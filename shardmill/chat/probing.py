"""Learn a chat template's style, by rendering a few tiny conversations and looking at what comes out."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from shardmill.chat.marks import ENDING, OPENING, Rendering, with_marks
from shardmill.chat.matching import any_of, common_opening
from shardmill.chat.style import ArgumentsForm, ChatStyle, TurnEnding, is_reasoning_block
from shardmill.chat.template import BadConversation, ChatTemplate, Message

_USUAL_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}

# No template holds these words, so a rendering that has one took it from the conversation.
_TEXT = "probe_text"
_TOOL_NAME = "probe_tool"
_CALL_NAME = "probe_one"
_SECOND_CALL_NAME = "probe_two"
_ARGUMENT_VALUE = "probe_value"

_CALL_ID = "a1b2c3d4e"
_SECOND_CALL_ID = "e4d3c2b1a"
_ARGUMENTS = {"key": _ARGUMENT_VALUE}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "x"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": _TOOL_NAME, "description": "x", "parameters": _SCHEMA}}]

_SYSTEM = {"role": "system", "content": "x"}
_USER = {"role": "user", "content": "x"}
_ANSWER = {"role": "assistant", "content": "x"}
_RESULT = {"role": "tool", "content": "x", "name": _CALL_NAME, "tool_call_id": _CALL_ID}


def learn_style(template: ChatTemplate, added_tokens: list[str], stops: list[str]) -> ChatStyle:
    """Return a template's style, given the tokenizer's added tokens and those of them at which the model stops."""
    prober = _Prober(template, added_tokens, stops)
    style = ChatStyle(stops=tuple(stops), renamed_roles=prober.unknown_roles())
    style = prober.learn_answers(style)
    return prober.learn_calls(style)


class _Tails(NamedTuple):
    """What a template writes after one and the same turn, up to the next message's text."""

    earlier: str  # More messages follow the turn.
    last: str  # The turn ends the conversation.


class _RenderedCall(NamedTuple):
    """One call, rendered with each form of its arguments. A form that the template refused is None."""

    with_object: str | None
    with_json_text: str | None

    def shows(self, word: str) -> bool:
        return any(word in text for text in self if text)

    def arguments_form(self) -> ArgumentsForm:
        if self.with_object is None:
            return ArgumentsForm.JSON_TEXT
        prints_python_dict = repr(_ARGUMENTS) in self.with_object
        shows_only_text = self.shows(_ARGUMENT_VALUE) and _ARGUMENT_VALUE not in self.with_object
        if prints_python_dict or shows_only_text:
            return ArgumentsForm.JSON_TEXT
        if self.with_object == self.with_json_text:
            return ArgumentsForm.EITHER
        return ArgumentsForm.OBJECT


class _Prober:
    """Tries conversations on one template. They all have the same opening, and then the turn that is examined."""

    def __init__(self, template: ChatTemplate, added_tokens: list[str], stops: list[str]) -> None:
        self._template = template
        self._added_tokens = [token for token in added_tokens if token.strip()]
        self._any_added_token = any_of(self._added_tokens)
        self._any_stop = any_of(stops)
        self._opening = [_USER]
        if self._render([_ANSWER]) is None:  # Some templates insist on a system message.
            self._opening = [_SYSTEM, _USER]
        self._turn = len(self._opening)

    # Roles

    def unknown_roles(self) -> tuple[tuple[str, str], ...]:
        """Return the rarer roles that the template refuses or leaves out, each with its usual name."""
        return tuple((role, usual) for role, usual in _USUAL_ROLES.items() if not self._shows_role(role))

    def _shows_role(self, role: str) -> bool:
        message = _RESULT | {"role": role, "content": _TEXT}
        if _USUAL_ROLES[role] == "tool":
            messages = [*self._opening, _calling([_call(_ARGUMENTS)], ""), message, _ANSWER]
        else:
            messages = [message, _USER, _ANSWER]
        try:
            return _TEXT in self._template.render(messages, None)
        except BadConversation:
            return False

    # Turns of text

    def learn_answers(self, style: ChatStyle) -> ChatStyle:
        """Return the style, with what the template writes before and after an answer."""
        as_last = self._render_answer([_ANSWER])
        if as_last is None:  # Nothing can be learnt, so any added token may close a turn.
            return replace(style, answer_ending=TurnEnding(closers=tuple(self._added_tokens)))
        as_earlier = self._render_answer([_ANSWER, _USER, _ANSWER]) or as_last

        tails = _Tails(earlier=self._text_after_answer(as_earlier), last=self._text_after_answer(as_last))
        ending = self._answer_ending(tails)
        before_last = self._text_before_answer(as_last)
        filler = self._filler_after_prompt(before_last)
        return replace(
            style,
            answer_ending=ending,
            stops_answers=bool(ending.appended or self._any_stop.search(tails.last)),
            space_before_earlier_answer=_trailing_space(self._text_before_answer(as_earlier)),
            space_before_last_answer=_trailing_space(before_last),
            has_generation_prompt=filler is not None,
            filler=filler or "",
        )

    def _render_answer(self, messages: list[Message]) -> Rendering | None:
        """Render messages that start with an answer. Return None unless the template shows that answer."""
        rendering = self._render(messages)
        if rendering is None or ENDING not in rendering.places[self._turn]:
            return None
        return rendering

    def _text_before_answer(self, rendering: Rendering) -> str:
        return rendering.text[: rendering.places[self._turn].get(OPENING, 0)]

    def _text_after_answer(self, rendering: Rendering) -> str:
        return self._text_until_next_message(rendering, rendering.places[self._turn][ENDING])

    def _answer_ending(self, tails: _Tails) -> TurnEnding:
        appended = self._stop_from_next_message(tails)
        if appended or not self._any_added_token.search(tails.last):
            return TurnEnding(appended=appended)
        # Where no stop token follows the answer, the first added token after it closes it.
        closers = []
        for tail in tails:
            token = self._any_added_token.search(tail)
            if token and not self._any_stop.search(tail) and token[0] not in closers:
                closers.append(token[0])
        return TurnEnding(closers=tuple(closers))

    def _filler_after_prompt(self, before_answer: str) -> str | None:
        """Return what lies between the generation prompt and an answer, or None if no such prompt opens a turn."""
        unprompted = self._render([])
        prompted = self._render([], generation_prompt=True)
        if unprompted is None or prompted is None:
            return None
        prompt_start = common_opening(before_answer, unprompted.text)
        prompt_end = common_opening(before_answer, prompted.text)
        if not before_answer[prompt_start:prompt_end].strip():
            return None
        # A prompt may go on to open a reasoning block, which a finished turn lacks. It may differ in nothing else.
        only_in_prompt = prompted.text[prompt_end:]
        if only_in_prompt and not is_reasoning_block(only_in_prompt):
            return None
        return before_answer[prompt_end:]

    # Turns with tool calls

    def learn_calls(self, style: ChatStyle) -> ChatStyle:
        """Return the style, with what the template shows of tools and calls, and how it needs calls to be written."""
        with_tools = self._render([_ANSWER], _TOOLS)
        # A template that refuses tools gives its own error for each record, so nothing is lost in silence.
        style = replace(style, shows_tools=with_tools is None or _TOOL_NAME in with_tools.text)

        no_text: str | None = ""
        rendered = self._render_both_forms(no_text)
        if rendered.with_object is None and rendered.with_json_text is None:
            return style
        if not rendered.shows(_CALL_NAME):
            no_text = None
            rendered = self._render_both_forms(no_text)
        if not rendered.shows(_CALL_NAME):
            return replace(style, most_calls=0)

        form = rendered.arguments_form()
        call = _call(json.dumps(_ARGUMENTS) if form is ArgumentsForm.JSON_TEXT else _ARGUMENTS)
        with_text = self._render([_calling([call], "x")], _TOOLS)
        without_wrapper = self._render_calls([{"id": _CALL_ID, **call["function"]}], no_text)
        without_id = self._render_calls([{"type": "function", "function": call["function"]}], no_text)
        return replace(
            style,
            call_ending=self._call_ending(call, no_text),
            shows_arguments=rendered.shows(_ARGUMENT_VALUE),
            shows_text_with_calls=bool(with_text and with_text.places[self._turn]),
            most_calls=1 if self._drops_second_call(call, no_text) else None,
            arguments_form=form,
            needs_function=without_wrapper is None or _CALL_NAME not in without_wrapper,
            needs_ids=without_id is None,
            needs_null_text=no_text is None,
            writes_data_as_json=self._writes_data_as_json(_calling([call], no_text)),
        )

    def _writes_data_as_json(self, turn: Message) -> bool:
        def shows_json(result: Any, data: Any) -> bool:
            rendering = self._render([turn, _RESULT | {"content": result}, _ANSWER], _TOOLS)
            return rendering is not None and json.dumps(data) in rendering.text

        record = {"result": _TEXT}
        return all(shows_json(data, data) and not shows_json(json.dumps(data), data) for data in (record, [record]))

    def _render_both_forms(self, content: str | None) -> _RenderedCall:
        return _RenderedCall(
            with_object=self._render_calls([_call(_ARGUMENTS)], content),
            with_json_text=self._render_calls([_call(json.dumps(_ARGUMENTS))], content),
        )

    def _drops_second_call(self, call: dict[str, Any], content: str | None) -> bool:
        """Return whether the template leaves out a second call in silence. One that refuses it does not."""
        second = call | {"id": _SECOND_CALL_ID, "function": call["function"] | {"name": _SECOND_CALL_NAME}}
        text = self._render_calls([call, second], content)
        if not text:
            return False
        return _SECOND_CALL_NAME not in text

    def _call_ending(self, call: dict[str, Any], content: str | None) -> TurnEnding:
        turn = _calling([call], content)
        as_last = self._render([turn], _TOOLS)
        if as_last is None:
            return TurnEnding()
        as_earlier = self._render([turn, _RESULT, _ANSWER], _TOOLS) or as_last

        tails = _Tails(earlier=self._text_from_call(as_earlier), last=self._text_from_call(as_last))
        if any(self._any_stop.search(tail) for tail in tails):
            return TurnEnding(appended=self._stop_from_next_message(tails))
        # With no stop token, the call is closed by the last added token that follows it in both renderings.
        in_both = tails.earlier[: common_opening(tails.earlier, tails.last)]
        tokens = self._any_added_token.findall(in_both)
        return TurnEnding(closers=tuple(tokens[-1:]))

    def _text_from_call(self, rendering: Rendering) -> str:
        return self._text_until_next_message(rendering, rendering.text.find(_CALL_NAME))

    def _render_calls(self, calls: list[dict[str, Any]], content: str | None) -> str | None:
        rendering = self._render([_calling(calls, content)], _TOOLS)
        return rendering.text if rendering else None

    # Both kinds of turn

    def _stop_from_next_message(self, tails: _Tails) -> str:
        """Return the text up to a stop token that follows a turn only when another message does, or ""."""
        stop = self._any_stop.search(tails.earlier)
        if stop is None or self._any_stop.search(tails.last):
            return ""
        start = min(common_opening(tails.earlier, tails.last), stop.start())
        return tails.earlier[start : stop.end()]

    def _text_until_next_message(self, rendering: Rendering, start: int) -> str:
        for place, mark in rendering.in_order:
            if place >= start and mark.message > self._turn:
                return rendering.text[start:place]
        return rendering.text[start:]

    def _render(
        self, messages: list[Message], tools: list[Any] | None = None, *, generation_prompt: bool = False
    ) -> Rendering | None:
        """Render the opening and then these messages, with marks. Return None if the template refuses them."""
        marked = with_marks([*self._opening, *messages])
        try:
            return Rendering(self._template.render(marked.messages, tools, generation_prompt=generation_prompt))
        except BadConversation:
            return None


def _call(arguments: Any) -> dict[str, Any]:
    return {"id": _CALL_ID, "type": "function", "function": {"name": _CALL_NAME, "arguments": arguments}}


def _calling(calls: list[dict[str, Any]], content: str | None) -> Message:
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
