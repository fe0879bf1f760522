"""Print a dataset's rows, for people or as JSON. Text from records is always escaped before a terminal gets it."""

import base64
import json
import math
from collections.abc import Callable
from itertools import accumulate, groupby, pairwise
from typing import Any

import click

from shardmill.common.text import inert, plural

Decode = Callable[[list[int]], str]
"""Turns token ids into text."""

# Text is shortened to this many characters: for a document with no mask, for each stretch of one that is or isn't
# trained on, and for the value of any other column.
_DOCUMENT_CHARACTERS = 600
_STRETCH_CHARACTERS = 2000
_VALUE_CHARACTERS = 300
_IDS_SHOWN = 16
_TIME_KINDS = "mM"  # These are NumPy's letters for durations and dates, which `tolist` may turn into bare integers.


def print_json(value: Any, indent: int | None = None) -> None:
    click.echo(json_text(value, indent))


def json_text(value: Any, indent: int | None = None) -> str:
    return json.dumps(_jsonable(value), indent=indent)


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if hasattr(value, "tolist") and value.dtype.kind not in _TIME_KINDS:
        return _jsonable(value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    return str(value)


def print_row(
    number: int, row: dict[str, Any], decode: Decode | None, split: str | None = None, *, has_target: bool
) -> None:
    heading = f"row {number} ({split})" if split else f"row {number}"
    print_under(heading, row, decode, has_target=has_target)


def print_under(
    heading: str, row: dict[str, Any], decode: Decode | None, *, has_target: bool, whole: bool = False
) -> None:
    """Print a row under a heading: its decoded tokens, with what is trained on between ⟦ and ⟧, then its other columns.

    `decode` is None for a row with no tokens. With `whole`, the decoded text is not shortened.
    """
    columns = dict(row)  # Each column is taken out of this as it is shown.
    lines = []
    if decode and "input_ids" in columns:
        ids = columns.pop("input_ids")
        mask = columns.pop("loss_mask", None)
        lengths = columns.pop("doc_lengths", None)
        heading += f": {_counts(ids, mask, lengths)}"
        for start, stop in pairwise(accumulate(lengths or [len(ids)], initial=0)):
            document_mask = mask[start:stop] if mask else None
            lines.append(_decoded(ids[start:stop], document_mask, decode, whole=whole))
        lines.append(f"ids: {_first_ids(ids)}")
        if has_target:
            target = columns.pop("labels")
            lines.append(f"labels: {_decoded(target, [True] * len(target), decode, whole=whole)}")
    elif decode:  # The row is a preference.
        for side in ("chosen", "rejected"):
            ids = columns.pop(f"{side}_input_ids")
            mask = columns.pop(f"{side}_loss_mask")
            lines.append(f"{side}, {plural(len(ids), 'token')}: {_decoded(ids, mask, decode, whole=whole)}")
    for name, value in columns.items():
        lines.append(f"{inert(name)}: {_brief(value)}")
    click.echo("\n  ".join([click.style(heading, bold=True), *lines]))


def _counts(ids: list[int], mask: list[bool] | None, lengths: list[int] | None) -> str:
    counts = [plural(len(ids), "token")]
    if mask:
        counts.append(f"{sum(mask):,} ⟦trained⟧")
    if lengths:
        counts.append(plural(len(lengths), "document"))
    return ", ".join(counts)


def _first_ids(ids: list[int]) -> str:
    shown = " ".join(map(str, ids[:_IDS_SHOWN]))
    return f"{shown} …" if len(ids) > _IDS_SHOWN else shown


def _decoded(ids: list[int], mask: list[bool] | None, decode: Decode, *, whole: bool) -> str:
    def shown(text: str, most: int) -> str:
        return inert(text if whole else _without_middle(text, most))

    if not mask:
        return shown(decode(ids), _DOCUMENT_CHARACTERS)
    stretches = []
    for is_trained, pairs in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
        text = shown(decode([token for token, _ in pairs]), _STRETCH_CHARACTERS)
        stretches.append(click.style(f"⟦{text}⟧", fg="green") if is_trained else text)
    return "".join(stretches)


def _without_middle(text: str, most: int) -> str:
    """Return at most `most` characters of a text: three quarters from its start, and the rest from its end."""
    if len(text) <= most:
        return text
    head = most * 3 // 4
    tail = most - head
    return f"{text[:head]} … {text[-tail:]}"


def _brief(value: Any) -> str:
    is_tensor = getattr(value, "ndim", 0) > 0
    if is_tensor:
        return f"{value.dtype} tensor of shape {value.shape}"
    return inert(str(value), _VALUE_CHARACTERS)
