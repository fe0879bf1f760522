"""Nested values, such as a list of messages, as files store them."""

import ast
import json
from typing import Any

_PYTHON_LITERAL_OPENINGS = ("[{'", "[['", "{'")


def parse_cell(value: Any) -> Any:
    """Return the structure that a text spells, or the value itself if it spells none.

    CSV cells, and many Parquet columns, hold their structure as JSON text. pandas writes Python's form instead.
    """
    if not isinstance(value, str):
        return value
    try:
        if value.startswith(_PYTHON_LITERAL_OPENINGS):
            # Going through JSON turns tuples into lists, and refuses what JSON can't hold.
            return json.loads(json.dumps(ast.literal_eval(value)))
        return json.loads(value)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return value


def without_nulls(value: Any) -> Any:
    """Return a copy whose dicts, at any depth, lack the keys that were null.

    A Parquet struct has every key that any row has, so there a null means that the key is absent.
    """
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def strings_in(value: Any, *, keys: bool = True) -> list[str]:
    """Return every string in a nested value, outermost first. `keys` says whether dicts' keys count."""
    strings = []
    queue = [value]
    for item in queue:  # The loop also reaches what it appends.
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict):
            if keys:
                queue += item.keys()
            queue += item.values()
        elif isinstance(item, list):
            queue += item
    return strings
