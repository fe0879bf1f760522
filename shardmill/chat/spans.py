"""Render a conversation, find the assistant's turns in the text, and notice what the template has left out.

A turn's span is what the model itself would write: from the end of the turn's header through its stop token.

To find it, the conversation is rendered again with *marks* in its texts, such as `OPENING` and `ENDING` around each
answer. A mark's *place* is its offset in the text without marks, and a mark that is missing shows a text that was left
out. A *closer* is a token that ends a turn. *Filler* is what a template writes between a header and an answer.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from shardmill.chat.cells import strings_in
from shardmill.chat.marks import ENDING, OPENING, MarkedMessages, Rendering, with_marks
from shardmill.chat.matching import any_of, common_opening
from shardmill.chat.style import ChatStyle
from shardmill.chat.template import SYSTEM_ROLES, THINK_END, BadConversation, ChatTemplate, Message, Span
from shardmill.chat.tool_calls import name_of

_Render = Callable[..., str]
"""`ChatTemplate.render`, with one conversation's tools and documents filled in."""

_ANSWER_MARKS = {OPENING, ENDING}


@dataclass
class RenderedConversation:
    """The text of a conversation, with the place of each of the assistant's turns."""

    text: str
    spans: dict[int, Span] = field(default_factory=dict)  # By the index of the turn's message.
    places: dict[int, dict[int, int]] = field(default_factory=dict)  # Those of the marks, by message and by kind.
    losses: list[str] = field(default_factory=list)  # What the template left out, in words for the user.
    lacks_reasoning: bool = False  # It left out the reasoning of an earlier turn, as many do on purpose.
    lacks_tools: bool = False  # It left out the tools' schemas.


@dataclass(slots=True)
class _Turn:
    """One message of the assistant, and what became of its marks."""

    number: int
    message: Message
    kinds: set[int]  # The kinds of mark that were put in.
    places: dict[int, int]  # The places of those that the template wrote, by kind.
    shows_calls: bool  # It has tool calls, and the template can show some.


class SpanFinder:
    """Finds the text to train on in conversations, for one template. Make one, and call `find` for each record."""

    def __init__(self, template: ChatTemplate, style: ChatStyle, added_tokens: list[str]) -> None:
        self.style = style
        self.template = template
        self._any_stop = any_of(style.stops)
        self._end_of_answer = any_of([*style.stops, *style.answer_ending.closers])
        self._end_of_calls = any_of([*style.stops, *style.call_ending.closers])
        any_added_token = any_of(token for token in added_tokens if token.strip())
        self._next_added_token = re.compile(rf"\s*({any_added_token.pattern})")

    def find(
        self, messages: list[Message], tools: list[Any] | None, documents: list[Any] | None = None
    ) -> RenderedConversation:
        """Render messages, at least one of which is the assistant's. Raise `BadConversation` if a span is in doubt."""
        render = partial(self.template.render, tools=tools, documents=documents)
        text = render(messages)
        marked, rendering = _render_with_marks(render, messages, text)

        turns = self._assistant_turns(messages, marked, rendering)
        final_turn = turns[-1]
        if final_turn.number == len(messages) - 1:
            ending = self.style.call_ending if final_turn.shows_calls else self.style.answer_ending
            rendering.text += ending.appended

        result = RenderedConversation(rendering.text, places=rendering.places)
        result.lacks_tools = bool(tools) and not self.style.shows_tools
        starts = [self._find_start(rendering, turn, marked, render) for turn in turns]
        next_starts = [*starts[1:], len(rendering.text)]
        for turn, start, next_start in zip(turns, starts, next_starts, strict=True):
            result.spans[turn.number] = (start, self._find_end(rendering, turn, start, next_start))
        self._note_losses(result, messages, marked, turns)
        if documents and _loses_a_document(partial(render, messages), documents, text):
            result.losses.append('the documents (--documents-column "" ignores that column)')
        return result

    def _assistant_turns(self, messages: list[Message], marked: MarkedMessages, rendering: Rendering) -> list[_Turn]:
        turns = []
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                shows_calls = "tool_calls" in message and self.style.most_calls != 0
                turns.append(_Turn(number, message, marked.kinds[number], rendering.places[number], shows_calls))
        return turns

    # Where a turn starts

    def _find_start(self, rendering: Rendering, turn: _Turn, marked: MarkedMessages, render: _Render) -> int:
        if turn.number in rendering.repeated:
            raise _cannot_place(turn.number)
        _, think_tag, answer = (turn.message["content"] or "").rpartition(THINK_END)
        # An empty reasoning block has no marks, so it may stand before the answer unseen.
        shows_every_mark = len(turn.kinds) <= len(turn.places)
        may_show_empty_reasoning = think_tag and shows_every_mark
        if turn.places.keys() == _ANSWER_MARKS and not may_show_empty_reasoning and not turn.shows_calls:
            return self._start_of_plain_answer(rendering, turn, answer)

        # Any other turn may start with text that has no mark. That takes a further rendering to find.
        header_end = self._end_of_header(rendering, marked.messages[: turn.number], render)
        start = min([header_end, *turn.places.values()])
        if not self.style.filler_is_trained and rendering.text.startswith(self.style.filler, start):
            start = min([start + len(self.style.filler), *turn.places.values()])
        return start

    def _start_of_plain_answer(self, rendering: Rendering, turn: _Turn, answer: str) -> int:
        """Go back from the answer's opening mark, over the answer's own white space and any filler to train on."""
        style = self.style
        start = turn.places[OPENING]
        own_space = answer[: len(answer) - len(answer.lstrip())]
        if own_space:
            _, last_mark = rendering.in_order[-1]
            is_last = last_mark.message == turn.number
            template_space = style.space_before_last_answer if is_last else style.space_before_earlier_answer
            if rendering.text.endswith(template_space + own_space, 0, start):  # The template didn't trim it.
                start -= len(own_space)
        if style.filler_is_trained and rendering.text.endswith(style.filler, 0, start):
            start -= len(style.filler)
        return start

    def _end_of_header(self, rendering: Rendering, earlier: list[Message], render: _Render) -> int:
        """Return the place at which a model would begin to generate, after the `earlier` messages.

        A template may write earlier turns differently when nothing follows them. So the prompt is compared with the
        whole conversation only from the last mark that both have.
        """
        prompt = self._render_prompt(earlier, render)
        place, place_in_prompt = _last_shared_mark(rendering, prompt, message_count=len(earlier))
        header = prompt.text[place_in_prompt:]
        length = common_opening(rendering.text[place : place + len(header)], header)
        if self._any_stop.search(header, length):  # The two already differ within an earlier turn.
            raise _cannot_place(len(earlier))
        return place + length

    def _render_prompt(self, earlier: list[Message], render: _Render) -> Rendering:
        """Render marked messages, and then the header of an assistant's turn."""
        if self.style.has_generation_prompt:
            return Rendering(render(earlier, generation_prompt=True))
        # With no generation prompt to ask for, render a made-up answer and cut the text where that starts.
        answer = with_marks([{"role": "assistant", "content": "x"}], first_number=len(earlier))
        prompt = Rendering(render(earlier + answer.messages))
        answer_start = prompt.places[len(earlier)].get(OPENING)
        if answer_start is None:
            raise _cannot_place(len(earlier))
        prompt.text = prompt.text[:answer_start]
        return prompt

    # Where a turn ends

    def _find_end(self, rendering: Rendering, turn: _Turn, start: int, next_start: int) -> int:
        text = rendering.text
        last_own_mark = max([start, *turn.places.values()])
        limit = min(next_start, _next_mark_of_another(rendering, turn.number, start))
        if last_own_mark > limit:
            raise BadConversation("the chat template mixes the assistant's turns with others, so no mask can be found")

        any_closer = self._end_of_calls if turn.shows_calls else self._end_of_answer
        closer = any_closer.search(text, last_own_mark, limit)
        has_answer = ENDING in turn.places
        if not has_answer:  # The first closer may close only the reasoning, so a stop token is preferred.
            closer = self._any_stop.search(text, last_own_mark, limit) or closer
        if closer is not None:
            return self._extend_to_stop(text, closer, limit)

        # Without a closer, only an answer's ending mark can say where the turn ends, unless the turn is empty.
        if turn.shows_calls or (turn.places and not has_answer):
            raise _cannot_place(turn.number)
        return last_own_mark

    def _extend_to_stop(self, text: str, closer: re.Match[str], limit: int) -> int:
        """Return the end of a stop token that follows the closer among added tokens alone, or else the closer's."""
        token = closer[0]
        end = closer.end()
        while token not in self.style.stops:
            following = self._next_added_token.match(text, end, limit)
            if following is None:
                return closer.end()
            token = following[1]
            end = following.end()
        return end

    # What the template left out

    def _note_losses(
        self, result: RenderedConversation, messages: list[Message], marked: MarkedMessages, turns: list[_Turn]
    ) -> None:
        turns_by_number = {turn.number: turn for turn in turns}
        for number, message in enumerate(messages):
            missing = marked.kinds[number] - result.places[number].keys()
            turn = turns_by_number.get(number)
            if turn is not None:
                if missing:
                    self._note_lost_text(result, turn, missing, is_final=turn is turns[-1])
                if message.get("tool_calls"):
                    self._note_lost_calls(result, turn)
            elif message["role"] in SYSTEM_ROLES:
                if not result.places[number] and not self._is_obeyed(
                    message["content"], "" if missing else result.text
                ):
                    result.losses.append(f"the system message (message {number + 1})")
            elif missing:
                name = "user's text" if message["role"] == "user" else "tool result"
                result.losses.append(f"the {name} (message {number + 1})")

    def _is_obeyed(self, system_text: str, rendered: str) -> bool:
        """Return whether all of a system message is either in the rendered text, or a switch such as /no_think.

        A template tests for such a switch, so its source has it in quotes.
        """

        def is_switch(text: str) -> bool:
            return any(self.template.mentions(quote + text + quote) for quote in "\"'")

        return is_switch(system_text.strip()) or all(
            word in rendered or is_switch(word) for word in system_text.split()
        )

    def _note_lost_text(self, result: RenderedConversation, turn: _Turn, missing: set[int], *, is_final: bool) -> None:
        # Some templates drop reasoning that has tags of their own, and so keep only the end of the text.
        # Others take the text beside a call for reasoning.
        keeps_end_of_text = ENDING in turn.places
        takes_text_for_reasoning = turn.message.get("tool_calls") and self.style.shows_text_with_calls
        if missing & _ANSWER_MARKS and not keeps_end_of_text and not takes_text_for_reasoning:
            result.losses.append(f"the assistant's text (message {turn.number + 1})")
        elif is_final:
            result.losses.append(f"the final turn's reasoning (message {turn.number + 1})")
        else:
            result.lacks_reasoning = True

    def _note_lost_calls(self, result: RenderedConversation, turn: _Turn) -> None:
        """Calls have no marks, so each one's name is looked for in the turn, outside the answer's text."""
        calls = turn.message["tool_calls"]
        start, end = result.spans[turn.number]
        before_answer = result.text[start : turn.places.get(OPENING, end)]
        after_answer = result.text[turn.places.get(ENDING, end) : end]
        shown = f"{before_answer} {after_answer}"

        has_too_many = self.style.most_calls is not None and len(calls) > self.style.most_calls
        lacks_a_name = any(shown.count(name) < count for name, count in Counter(map(name_of, calls)).items())
        if has_too_many or lacks_a_name:
            result.losses.append(f"a tool call (message {turn.number + 1})")
        elif not self.style.shows_arguments:
            result.losses.append(f"a tool call's arguments (message {turn.number + 1})")


def _render_with_marks(render: _Render, messages: list[Message], text: str) -> tuple[MarkedMessages, Rendering]:
    """Return the marked messages and their rendering, which must have the same `text` as that without marks.

    A mark in a system message changes the text where the template tests whether that is only a switch. So the second
    attempt leaves system messages as they are.
    """
    for mark_system in (True, False):
        marked = with_marks(messages, mark_system=mark_system)
        try:
            rendering = Rendering(render(marked.messages))
        except BadConversation:
            continue
        if rendering.text == text:
            return marked, rendering
    raise BadConversation("the chat template changes the messages' text in a way that leaves no mask to find")


def _loses_a_document(render: Callable[..., str], documents: list[Any], text: str) -> bool:
    """Return whether the body of some document is neither in the rendered `text`, nor has any effect on it."""
    for number, document in enumerate(documents):
        body = max(strings_in(document, keys=False), key=lambda value: (len(value.split()), len(value)), default="")
        if body.strip() in text:
            continue
        changed = [*documents[:number], _with_text_changed(document, body), *documents[number + 1 :]]
        if render(documents=changed) == text:  # Otherwise the template shows it in another form, such as JSON.
            return True
    return False


def _with_text_changed(value: Any, text: str) -> Any:
    if isinstance(value, dict):
        return {key: _with_text_changed(item, text) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_text_changed(item, text) for item in value]
    return f"changed {text}" if value == text else value


def _last_shared_mark(rendering: Rendering, prompt: Rendering, *, message_count: int) -> tuple[int, int]:
    """Return the places, in each of two renderings, of the last mark of the first messages that both have."""
    for place_in_prompt, mark in reversed(prompt.in_order):
        if mark.message < message_count and mark.kind in rendering.places[mark.message]:
            return rendering.places[mark.message][mark.kind], place_in_prompt
    return 0, 0


def _next_mark_of_another(rendering: Rendering, message: int, start: int) -> int:
    """Return the place of the first mark after `start` that another message has, or else the end of the text."""
    first = bisect_left(rendering.in_order, (start,))
    for place, mark in islice(rendering.in_order, first, None):
        if place > start and mark.message != message:
            return place
    return len(rendering.text)


def _cannot_place(number: int) -> BadConversation:
    return BadConversation(f"can't tell where the chat template puts message {number + 1}, so it has no mask")
