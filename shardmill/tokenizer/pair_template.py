"""How a tokenizer's post-processor joins two texts. `tokenizers` 1.x can't encode a pair, so this reads its JSON."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.errors import UsageError
from shardmill.format.arrays import Array

FIRST, SECOND = -1, -2


@dataclass(frozen=True)
class PairTemplate:
    pieces: tuple[tuple[int, int], ...]  # a special token's id, FIRST or SECOND, each with its type id

    @property
    def special_tokens(self) -> int:
        return len(self.pieces) - 2

    def join(self, first: Array, second: Array) -> tuple[Array, Array]:
        """The ids, and their type ids."""
        parts: list[Any] = [first if n == FIRST else second if n == SECOND else [n] for n, _ in self.pieces]
        return np.concatenate(parts), np.repeat([kind for _, kind in self.pieces], list(map(len, parts)))


def read_pair_template(name: str, processor: dict[str, Any] | None) -> PairTemplate:
    for step in (processor or {}).get("processors", [processor or {}]):
        if len(pieces := _pieces(step)) > 2:
            return PairTemplate(tuple(pieces))
    raise UsageError(
        f"the tokenizer {name} has no tokens that keep two texts apart. Use one that has, as BERT's does, or "
        "join the texts in a --transform."
    )


def _pieces(step: dict[str, Any]) -> list[tuple[int, int]]:
    if step.get("type") in ("BertProcessing", "RobertaProcessing"):
        opening, end = step["cls"][1], step["sep"][1]
        if step["type"] == "BertProcessing":
            return [(opening, 0), (FIRST, 0), (end, 0), (SECOND, 1), (end, 1)]
        return [(number, 0) for number in (opening, FIRST, end, end, SECOND, end)]
    pieces = []
    for item in step.get("pair", ()):
        ((kind, piece),) = item.items()
        text = [FIRST if piece["id"] == "A" else SECOND]
        ids = text if kind == "Sequence" else step["special_tokens"][piece["id"]]["ids"]
        pieces += [(number, piece["type_id"]) for number in ids]
    return pieces
