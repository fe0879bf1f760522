"""Print rows, for people and as JSON. Text from records is never sent to a terminal as it is."""

import base64
import json
import math
import sys
from collections.abc import Callable
from itertools import accumulate, groupby, pairwise
from typing import Any

import click

from shardmill.common.text import inert, plural

Decode = Callable[[list[int]], str]
_SHOWN = 2000


def print_json(value: Any, indent: int | None = None) -> None:
    click.echo(json.dumps(_jsonable(value), indent=indent))


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if hasattr(value, "tolist") and value.dtype.kind not in "mM":
        return _jsonable(value.tolist())
    return value if value is None or isinstance(value, str | int | float) else str(value)


def print_row(
    number: int, row: dict[str, Any], decode: Decode | None, split: str | None = None, *, has_target: bool
) -> None:
    print_under(f"row {number}" + (f" ({split})" if split else ""), row, decode, has_target=has_target)


def print_under(
    heading: str, row: dict[str, Any], decode: Decode | None, *, has_target: bool, whole: bool = False
) -> None:
    """Decoded tokens, with the part that is trained on between ⟦ and ⟧, then any other columns."""
    row, lines = dict(row), []
    if decode and "input_ids" not in row:
        for side in ("chosen", "rejected"):
            ids, mask = row.pop(f"{side}_input_ids"), row.pop(f"{side}_loss_mask")
            lines.append(f"{side}, {plural(len(ids), 'token')}: {_decoded(ids, mask, decode, whole)}")
    elif decode:
        ids, mask, lengths = row.pop("input_ids"), row.pop("loss_mask", None), row.pop("doc_lengths", None)
        heading += f": {plural(len(ids), 'token')}" + (f", {sum(mask):,} ⟦trained⟧" if mask else "")
        heading += f", {plural(len(lengths), 'document')}" if lengths else ""
        for start, stop in pairwise(accumulate(lengths or [len(ids)], initial=0)):
            lines.append(_decoded(ids[start:stop], mask and mask[start:stop], decode, whole))
        lines.append(f"ids: {' '.join(map(str, ids[:16]))}{' …' if len(ids) > 16 else ''}")
        if has_target:
            target = row.pop("labels")
            lines.append(f"labels: {_decoded(target, [True] * len(target), decode, whole)}")
    lines += [f"{inert(name)}: {_brief(value)}" for name, value in row.items()]
    click.echo("\n  ".join([click.style(heading, bold=True), *lines]))


def _decoded(ids: list[int], mask: list[bool] | None, decode: Decode, whole: bool) -> str:
    if not mask:
        return _shorten(decode(ids), sys.maxsize if whole else 600)
    parts = []
    for trained, run in groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
        text = _shorten(decode([token for token, _ in run]), sys.maxsize if whole else _SHOWN)
        parts.append(click.style(f"⟦{text}⟧", fg="green") if trained else text)
    return "".join(parts)


def _shorten(text: str, most: int) -> str:
    return inert(text if len(text) <= most else f"{text[: most * 3 // 4]} … {text[-most // 4 :]}")


def _brief(value: Any) -> str:
    if getattr(value, "ndim", 0):
        return f"{value.dtype} tensor of shape {value.shape}"
    return inert(str(value), 300)
