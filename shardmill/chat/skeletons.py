"""A short cut to the assistant's turns in plain conversations, which spares rendering each a second time with marks.

A template writes the same text around the messages of most conversations that have the same roles. That text is their
*skeleton*. `SpanFinder` finds the turns in it once, with a placeholder for each message. If a real conversation's
rendering is then exactly that skeleton with its own texts filled in, its turns lie at the same places among them.
Any other conversation is left to `SpanFinder`.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from shardmill.chat.spans import RenderedConversation, SpanFinder
from shardmill.chat.template import THINK_END, BadConversation, Message, Span

# These three keep the cache of skeletons small.
_CACHED_SKELETONS = 2048
_MOST_MESSAGES = 64
_MOST_OUTER_SPACE = 16

_Frame = tuple[str, str, str]
"""All of a message but its *core*: its role, and for an answer the white space before and after its text.

Whether a template trims that space decides where the turn starts. Any other message's core is its whole text.
"""


class _Edge(NamedTuple):
    """The start or the end of a turn, within a skeleton."""

    cores_before: int
    offset: int  # The characters before it that belong to no core.


@dataclass(frozen=True)
class _Skeleton:
    pieces: list[str]  # The text before each core, and then that after the last.
    appended: str  # The stop token that `SpanFinder` added after the rendering, if any.
    turns: dict[int, tuple[_Edge, _Edge]]  # By the index of the turn's message.

    def filled(self, cores: list[str]) -> str:
        parts = [""] * (2 * len(cores) + 1)
        parts[::2] = self.pieces
        parts[1::2] = cores
        return "".join(parts)

    def spans(self, cores: list[str]) -> dict[int, Span]:
        length_of_first = [0, *accumulate(map(len, cores))]
        return {
            number: (start.offset + length_of_first[start.cores_before], end.offset + length_of_first[end.cores_before])
            for number, (start, end) in self.turns.items()
        }


class Skeletons:
    """The skeletons of one template, each of which is learnt when it is first needed."""

    def __init__(self, finder: SpanFinder) -> None:
        self.finder = finder
        self._skeleton_of = lru_cache(_CACHED_SKELETONS)(self._learn)

    def find(self, messages: list[Message]) -> RenderedConversation | None:
        """Return what `SpanFinder.find` would for no tools or documents, but without `places`. Or else return None."""
        if len(messages) > _MOST_MESSAGES:
            return None
        frames = []
        cores = []
        for message in messages:
            text = message["content"]
            if len(message) > 2 or not isinstance(text, str):
                return None
            core = text.strip()
            # Reasoning and a leading tag each move a mark away from the core's edge.
            if not core or THINK_END in core or core[0] == "<" or len(text) - len(core) > _MOST_OUTER_SPACE:
                return None
            if message["role"] == "assistant":
                start = text.index(core[0])
                frames.append(("assistant", text[:start], text[start + len(core) :]))
                cores.append(core)
            else:
                frames.append((message["role"], "", ""))
                cores.append(text)

        skeleton = self._skeleton_of(tuple(frames))
        if skeleton is None:
            return None
        text = self.finder.template.render(messages, None)
        if text != skeleton.filled(cores):
            return None
        return RenderedConversation(text + skeleton.appended, skeleton.spans(cores))

    def _learn(self, frames: tuple[_Frame, ...]) -> _Skeleton | None:
        """Return the skeleton, or None unless the template writes each message once and in order."""
        placeholders = [f"text{number}of70912853" for number in range(len(frames))]
        messages = [
            {"role": role, "content": before + placeholder + after}
            for (role, before, after), placeholder in zip(frames, placeholders, strict=True)
        ]
        try:
            text = self.finder.template.render(messages, None)
            found = self.finder.find(messages, None)
        except BadConversation:
            return None
        if found.losses or found.lacks_reasoning:
            return None

        pieces = []
        placeholder_ends = []
        rest = text
        for placeholder in placeholders:
            if text.count(placeholder) != 1 or placeholder not in rest:
                return None
            piece, _, rest = rest.partition(placeholder)
            pieces.append(piece)
            placeholder_ends.append(len(text) - len(rest))

        def edge(place: int) -> _Edge:
            cores_before = bisect_right(placeholder_ends, place)
            return _Edge(cores_before, offset=place - sum(map(len, placeholders[:cores_before])))

        turns = {number: (edge(start), edge(end)) for number, (start, end) in found.spans.items()}
        return _Skeleton(pieces=[*pieces, rest], appended=found.text.removeprefix(text), turns=turns)
