"""Work out which of the records that a transform was given each of its results was made from.

A function that filters or sorts a batch returns the very objects that it got, in at least one column. That shows
where each result came from. Numbers and single characters show nothing, since Python shares those objects.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

Columns = dict[str, list[Any]]
_UNKNOWN = -1


def match_rows(given: Columns, returned: Columns) -> list[int] | None:
    """Return the given row of each returned one, or None if that can't be told, or if one has made several."""
    names = [name for name in returned if name in given]
    if any(_is_untouched(given[name], returned[name]) for name in names):  # That is common, and quick to see.
        return list(range(len(given[names[0]])))
    for key_of in (_identity, _equal_text):
        matches = [_match(given[name], returned[name], key_of) for name in names]
        found = [rows for rows in matches if rows is not None]
        if found:
            # If the columns disagree, as when one of them is shuffled, no row is any one record.
            return found[0] if all(rows == found[0] for rows in found) else None
    return None


def _is_untouched(given: list[Any], returned: list[Any]) -> bool:
    """Return whether a column came back as it was, and would have shown any move."""
    is_same = len(given) == len(returned) and all(map(operator.is_, given, returned))
    return is_same and len(set(map(id, given))) == len(given)


def _match(given: list[Any], returned: list[Any], key_of: Callable[[Any], Hashable]) -> list[int] | None:
    row_of_key: dict[Hashable, int] = {}
    for row, value in enumerate(given):
        key = key_of(value)
        row_of_key[key] = _UNKNOWN if key in row_of_key or key is None else row
    rows = [row_of_key.get(key_of(value), _UNKNOWN) for value in returned]
    return rows if _UNKNOWN not in rows and len(set(rows)) == len(rows) else None


def _identity(value: Any) -> Hashable:
    return id(value) if isinstance(value, str | bytes | list | dict) and len(value) > 1 else None


def _equal_text(value: Any) -> Hashable:
    """A function that goes through a library such as pandas returns copies."""
    return value if isinstance(value, str) else None
