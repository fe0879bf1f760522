"""Tell the nulls that a record's author wrote from those that only stand for a struct's absent fields."""

from typing import Any


class VerbatimObject(dict[str, Any]):
    """An object that was parsed from JSON within a Parquet or Arrow file. Its nulls, at any depth, were written."""


def without_absent_fields(value: Any) -> Any:
    """Return a copy of a value from Parquet or Arrow, without the nulls that its structs have for other rows' keys."""
    if isinstance(value, VerbatimObject):
        return value
    if isinstance(value, dict):
        return {name: without_absent_fields(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_absent_fields(item) for item in value]
    return value
