"""Lay a stored row out for a page: its tokens one by one, its trained part, and its other columns."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmill.explore.texts import Texts, documents_in_row
from shardmill.explore.upstream import Trail, Upstreams
from shardmill.explore.version import Address, Version
from shardmill.format.columns import INPUT_IDS, LABELS, LOSS_MASK, LOSS_MASKS
from shardmill.reader.batch.targets import IGNORED_LABEL

_CHARACTERS_FOR_A_TOKEN = 4


class Token(NamedTuple):
    text: str
    ids: list[int]  # several, if they share a character
    is_trained: bool


@dataclass(frozen=True)
class ShownColumn:
    """One column of a document. It has either `tokens` or a `text`."""

    name: str
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    length: int = 0  # of all of its tokens or characters, shown or not
    trained: int | None = None  # how many of its tokens are trained on, if not all are
    is_cut: bool = False


@dataclass(frozen=True)
class ShownDocument:
    address: Address
    trail: Trail
    columns: list[ShownColumn]


class DocumentShower:
    """Shows a stretch of each column: `most_tokens` from token `start` on, or about as much of a text."""

    def __init__(self, version: Version, texts: Texts, upstreams: Upstreams, *, start: int, most_tokens: int) -> None:
        self._version = version
        self._texts = texts
        self._upstreams = upstreams
        self._tokens = slice(start, start + most_tokens)
        self._characters = slice(start * _CHARACTERS_FOR_A_TOKEN, (start + most_tokens) * _CHARACTERS_FOR_A_TOKEN)

    def row(self, split: str, row: int, most_documents: int | None = None) -> tuple[list[ShownDocument], int]:
        """Return a row's first documents, and how many it has."""
        documents = documents_in_row(self._version.row(split, row), is_packed=bool(self._version.manifest.pack))
        shown = []
        for number, values in enumerate(documents[:most_documents]):
            address = Address(split, row, number)
            shown.append(ShownDocument(address, self._upstreams.trail(self._version, address), self._columns(values)))
        return shown, len(documents)

    def _columns(self, values: dict[str, Any]) -> list[ShownColumn]:
        columns = []
        for name, value in values.items():
            if name in self._texts.id_columns:
                columns.append(self._token_column(name, value, self._trained(name, values)))
            elif not (self._texts.id_columns and name.endswith(LOSS_MASKS)):
                text = _as_text(value)
                is_long = len(text) > self._characters.stop - self._characters.start
                shown = text[self._characters] if is_long else text
                columns.append(
                    ShownColumn(name, text=shown, length=len(text), is_cut=len(text) > self._characters.stop)
                )
        return columns

    def _trained(self, name: str, values: dict[str, Any]) -> list[bool] | None:
        """Return whether each token of a column is trained on, or None if nothing sets some apart."""
        count = len(values[name])
        if LABELS in self._texts.id_columns:  # The row has a source, and a target to train on.
            return [name == LABELS] * count
        names = LOSS_MASKS if name == INPUT_IDS else [name.replace(INPUT_IDS, LOSS_MASK)]
        masks = [values[one] for one in names if values.get(one)]
        if isinstance(labels := values.get(LABELS), list):
            masks.append([label != IGNORED_LABEL for label in labels])
        masks = [mask for mask in masks if len(mask) == count]
        return [all(flags) for flags in zip(*masks, strict=True)] if masks else None

    def _token_column(self, name: str, ids: list[int], trained: list[bool] | None) -> ShownColumn:
        shown_ids = ids[self._tokens]
        flags = (trained or [])[self._tokens]
        tokens = [Token(text, shown_ids[span], any(flags[span])) for text, span in self._texts.pieces(shown_ids)]
        is_cut = len(ids) > self._tokens.stop
        return ShownColumn(name, tokens, length=len(ids), trained=sum(trained) if trained else None, is_cut=is_cut)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_in_brief)


def _in_brief(value: Any) -> str:
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    return f"{value.dtype} tensor of shape {value.shape}" if getattr(value, "ndim", 0) else str(value)
