"""Take out of a turn's span the stretches of its texts that the data says not to train on.

A stretch is given by its offsets in the message's own text. The marks say where that text went in the rendering.
"""

from collections.abc import Mapping
from typing import NamedTuple

from shardmill.chat.marks import marked_texts
from shardmill.chat.template import THINK_END, BadConversation, Message, Span
from shardmill.common.text import common_length


class _Shown(NamedTuple):
    """A piece of a message's text that the template wrote as it is."""

    start: int  # in the message's text
    end: int
    place: int  # in the rendering

    @property
    def end_place(self) -> int:
        return self.place + self.end - self.start


def trained_spans(
    rendered: str, span: Span, message: Message, places: Mapping[int, int], untrained: Mapping[str, list[Span]]
) -> list[Span]:
    """Return what is left of a turn's `span` in the `rendered` text.

    `places` has those of the message's marks, by kind, and `untrained` has the stretches of each of its fields.
    """
    holes = []
    for field, stretches in untrained.items():
        text = message[field] or ""
        shown = _shown_pieces(rendered, message, field, places)
        if not shown:
            continue
        for start, end in stretches:
            hole_start = _place_of(start, text, shown, rendered, span)
            if start == 0 and THINK_END in text[:end]:  # The template may write the block's tags in its own way.
                hole_start = span[0]
            holes.append((hole_start, _place_of(end, text, shown, rendered, span)))

    place, span_end = span
    left = []
    for start, end in sorted(holes):
        left.append((place, start))
        place = max(place, end)
    left.append((place, span_end))
    return [(start, end) for start, end in left if start < end]


def _shown_pieces(rendered: str, message: Message, field: str, places: Mapping[int, int]) -> list[_Shown]:
    pieces = []
    for kind, (start, end) in marked_texts(message, field).items():
        if kind not in places:
            continue
        if not rendered.startswith(message[field][start:end], places[kind]):
            raise BadConversation("the chat template rewrites a turn's text, so a part of it can't be switched off")
        pieces.append(_Shown(start, end, places[kind]))
    return pieces


def _place_of(offset: int, text: str, shown: list[_Shown], rendered: str, span: Span) -> int:
    """Return the place in the rendering of an offset in a message's text.

    Outside the shown pieces lie white space and tags. They are followed for as long as the template has kept them.
    """
    lowest, highest = span
    for piece in shown:
        if offset < piece.start:
            kept = common_length(text[offset : piece.start][::-1], rendered[lowest : piece.place][::-1])
            return piece.place - kept
        if offset <= piece.end:
            return piece.place + offset - piece.start
        lowest = piece.end_place
    return lowest + common_length(text[shown[-1].end : offset], rendered[lowest:highest])
