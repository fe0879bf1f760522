"""Take one dropped document out of its batch, and bring it into the form in which it is stored."""

from collections.abc import Callable
from typing import Any

import msgspec

from shardmill.dedup.keys import NEAR
from shardmill.format.columns import INPUT_IDS
from shardmill.format.dropped import SHOWN_OF_NEAR_DUPLICATE, SHOWN_OF_TEXT, Dropped
from shardmill.format.origins import Within
from shardmill.pipeline.drop_log import Case, Drops
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Values, as_list
from shardmill.sources.columns import match_name

_SHOWN_OF_VALUE = 200
_SHOWN_ITEMS = 20


class DroppedDocument:
    """A dropped document, copied out of its batch. Finding its evidence takes time, so that waits for `finish`."""

    def __init__(self, drops: Drops, place: int, within: Within, recipe: Recipe, *, in_full: bool) -> None:
        records, documents = drops.records, drops.documents
        self._in_full = in_full
        self._explain = drops.explain
        text = documents.bodies[place].as_py()
        text_columns = recipe.shape.texts.values() if recipe.shape.is_single_text else ()
        inputs = {
            name: text if name in text_columns else _value_at(values, place) for name, values in records.inputs.items()
        }
        whole_text = text if documents.wholes is documents.bodies else documents.wholes[place].as_py()
        self._case: Case | None = Case(drops.fate.reason, text, whole_text, inputs)

        # Before a transform, a record still has all of its columns.
        stored = [column.name for column in recipe.schema]
        columns = {
            name: _value_at(values, place)
            for name, values in records.columns.items()
            if match_name(name, stored) and not match_name(name, text_columns)
        }
        if in_full and not text_columns:
            columns |= {name: inputs[name] for name in recipe.shape.columns.values() if name in inputs}
        if in_full and records.tokens is not None:
            columns[INPUT_IDS] = records.tokens[place : place + 1].ids.tolist()
        origins = records.origins
        self._dropped = Dropped(
            stage=drops.fate.stage,
            reason=drops.fate.reason,
            file=origins.url(place).encode(errors="backslashreplace").decode(),
            position=origins.place(place),
            content=text,
            document=drops.first + int(documents.rows[place]),
            within=within,
            number=int(origins.numbers[place]),
            url=(origins.urls[place] or None) if origins.urls is not None else None,
            id=(origins.ids[place] or None) if origins.ids is not None else None,
            columns=columns if in_full else _shortened(columns),
        )
        self.size = len(whole_text)

    def finish(self, redact: Callable[[str], str]) -> Dropped:
        """Return what is stored. From the first call on, only that is held."""
        if self._case is None:
            return self._dropped
        dropped = self._dropped
        evidence = self._explain(self._case)
        self._case = None
        if self._in_full:
            dropped.content = redact(dropped.content)
        else:
            # It is cut to its size only afterwards, since the half of an address would not be recognised.
            shown = SHOWN_OF_NEAR_DUPLICATE if dropped.reason == NEAR else SHOWN_OF_TEXT
            dropped.content = redact(dropped.content[: shown + SHOWN_OF_TEXT])[:shown]
        dropped.url, dropped.id, dropped.columns = _redacted([dropped.url, dropped.id, dropped.columns], redact)
        if evidence:
            fields = _redacted(msgspec.structs.asdict(evidence), redact)
            dropped.evidence = msgspec.structs.replace(evidence, **fields)
        return dropped


def _value_at(values: Values, place: int) -> Any:
    return values[place] if isinstance(values, list) else as_list(values[place : place + 1])[0]


def _shortened(value: Any) -> Any:
    if hasattr(value, "tolist") and value.ndim:
        return f"a tensor of shape {value.shape}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, str) and len(value) > _SHOWN_OF_VALUE:
        return value[:_SHOWN_OF_VALUE].rsplit(" ", 1)[0] + " …"  # Half of a word may be half of an address.
    if isinstance(value, list | tuple):
        return [_shortened(item) for item in value[:_SHOWN_ITEMS]]
    if isinstance(value, dict):
        return {str(name): _shortened(item) for name, item in value.items()}
    return value


def _redacted(value: Any, redact: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list | tuple):
        return [_redacted(item, redact) for item in value]
    if isinstance(value, dict):
        return {str(name): _redacted(item, redact) for name, item in value.items()}
    return value
