"""How a tokenizer's post-processor joins two texts. `tokenizers` 1.x can't encode a pair, so this reads its JSON."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import UsageError
from shardmill.format.arrays import Array

# In a template, these stand for all the ids of one of the two texts.
_FIRST_TEXT = -1
_SECOND_TEXT = -2
_TEXTS = 2


class _Piece(NamedTuple):
    token: int  # A special token's id, `_FIRST_TEXT` or `_SECOND_TEXT`.
    type_id: int = 0


@dataclass(frozen=True)
class PairTemplate:
    """The order of two texts and of the special tokens around them. BERT's is [CLS] first [SEP] second [SEP]."""

    pieces: tuple[_Piece, ...]

    @property
    def special_tokens(self) -> int:
        """How many tokens the template adds to the two texts."""
        return len(self.pieces) - _TEXTS

    def join(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Return the ids of the whole pair, and their type ids."""
        texts = {_FIRST_TEXT: first, _SECOND_TEXT: second}
        runs: list[Any] = [texts.get(piece.token, [piece.token]) for piece in self.pieces]
        type_ids = np.repeat([piece.type_id for piece in self.pieces], [len(run) for run in runs])
        return np.concatenate(runs), type_ids


def read_pair_template(name: str, post_processor: dict[str, Any] | None) -> PairTemplate:
    """Return the template in the "post_processor" of the tokenizer `name`, which may be a sequence of several."""
    post_processor = post_processor or {}
    for processor in post_processor.get("processors", [post_processor]):
        template = PairTemplate(tuple(_read_pieces(processor)))
        if template.special_tokens > 0:
            return template
    raise UsageError(
        f"the tokenizer {name} has no tokens that keep two texts apart. Use one that has, as BERT's does, or "
        "join the texts in a --transform."
    )


def _read_pieces(processor: dict[str, Any]) -> list[_Piece]:
    match processor:
        case {"type": "BertProcessing", "cls": [_, cls], "sep": [_, sep]}:
            first_half = [_Piece(token, type_id=0) for token in (cls, _FIRST_TEXT, sep)]
            second_half = [_Piece(token, type_id=1) for token in (_SECOND_TEXT, sep)]
            return first_half + second_half
        case {"type": "RobertaProcessing", "cls": [_, cls], "sep": [_, sep]}:
            return [_Piece(token) for token in (cls, _FIRST_TEXT, sep, sep, _SECOND_TEXT, sep)]

    # A TemplateProcessing lists its pieces. Other processors add no tokens, and have no such list.
    pieces = []
    for item in processor.get("pair", ()):
        if "Sequence" in item:
            piece = item["Sequence"]
            tokens = [_FIRST_TEXT if piece["id"] == "A" else _SECOND_TEXT]
        else:
            piece = item["SpecialToken"]
            tokens = processor["special_tokens"][piece["id"]]["ids"]
        pieces += [_Piece(token, piece["type_id"]) for token in tokens]
    return pieces
