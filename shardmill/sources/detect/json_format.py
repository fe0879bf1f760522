"""Whether a file is JSON, and then whether its records are lines, the elements of an array, or rows of a table."""

import json
import re
from typing import Any

import pydantic_core

from shardmill.sources.columns import match_path
from shardmill.sources.detect.head import TextHead

_ANY_CONTAINER = re.compile(rb"[\[{]")
# This is an object with a key, an array of such objects, or an empty array. Prose may start with a bracket too.
_PLAINLY_RECORDS = re.compile(rb'(\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*\]\s*$')
_LINES_SAMPLED = 20


def find_json_format(head: TextHead, is_said_to_be_json: bool) -> str | None:
    """Return "jsonl" for one value to a line, "json" for an array or for values that span lines, or else None."""
    body = head.data.lstrip()
    opening = _ANY_CONTAINER if is_said_to_be_json else _PLAINLY_RECORDS
    if not opening.match(body):
        return None
    lines = _first_lines(body, head)
    whole_objects = len([line for line in lines if line.startswith(b"{") and _is_json(line)])

    if body.startswith(b"["):
        # JSON Lines may have an array on its first line, and objects on the others.
        return "jsonl" if whole_objects and _is_json(lines[0]) else "json"
    if not lines or _is_json(lines[0]) or 2 * whole_objects >= len(lines):
        return "jsonl"
    # The first line is not a whole value. Either it is damaged, or its value goes on below.
    goes_on = len(lines) > 1 and not lines[1].startswith(b"{")
    opens_a_list = lines[0].rstrip().endswith(b"[")
    return "json" if goes_on or opens_a_list else "jsonl"


def may_hold_table(head: TextHead, text_column: str) -> bool:
    """Return whether a file starts with an object that is no plain record, and may be its only one.

    The reader of JSON tables finds out for certain.
    """
    first = _only_value(head.data.decode(errors="replace").strip())
    if not isinstance(first, dict):
        return False
    nested = {name for name, value in first.items() if isinstance(value, dict | list)}
    path = match_path(text_column, first)
    return path[0] in nested if path else bool(nested)


def _only_value(text: str) -> Any:
    """Return as much as there is of the first JSON value. Return None if it is invalid, or something follows it."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        try:
            return pydantic_core.from_json(text, allow_partial=True)
        except ValueError:
            return None
    return value if end == len(text) else None


def _first_lines(body: bytes, head: TextHead) -> list[bytes]:
    """Return the first few lines, without any that is blank or may be cut off."""
    lines = body.split(head.newline, _LINES_SAMPLED)
    whole_lines = lines[:_LINES_SAMPLED] if head.is_whole else lines[:-1]
    return [line for line in whole_lines if line.strip()]


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True
