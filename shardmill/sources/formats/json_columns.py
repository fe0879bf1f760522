"""Parse the columns of Arrow's JSON type, which is `Json()` in `datasets`. Each value is stored as JSON text.

`datasets` gives that type to any column or nested field whose values have no one type, such as texts with a number
among them. Such a column becomes a Python list, as the columns of JSON Lines are.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.common.text import MIB
from shardmill.common.verbatim import VerbatimObject
from shardmill.format.arrays import is_list, to_python
from shardmill.options.budget import BYTES_PER_VALUE
from shardmill.sources.formats.jsonl import ABSENT, MOST_GROWTH, SURROGATE, nested_field

_Convert = Callable[[Any], Any]


class _BadValue(Exception):
    """A record is to be rejected. The message is the end of the reason."""


def has_json(kind: pa.DataType) -> bool:
    """Return whether a type is JSON, or has it at any depth."""
    if isinstance(kind, pa.JsonType):
        return True
    return any(has_json(kind.field(number).type) for number in range(kind.num_fields))


def features_of(schema: pa.Schema) -> dict[str, Any]:
    """Return what `datasets` noted of each column in a file's schema, if it wrote the file."""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        return dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    return {}


def feature_within(feature: Any, key: str) -> Any:
    """Return a field's feature within a struct's, or under the key "feature" the items' within a list's."""
    return feature.get(key) if isinstance(feature, dict) else None


class JsonColumn:
    """Parses the JSON in one column.

    `kind` and `feature` describe the stored column. `fields` leads to the wanted part within its parsed values, if any.
    With `is_required`, a record that lacks that part is a bad one.
    """

    def __init__(
        self, kind: pa.DataType, feature: Any, *, fields: tuple[str, ...], is_required: bool, record_limit: int
    ) -> None:
        self._fields = fields
        self._is_required = is_required
        self._record_limit = record_limit
        self._surrogates = 0
        self._convert = self._converter(kind, feature)

    def parse(self, stored: pa.Array) -> tuple[list[Any], dict[int, str], int]:
        """Return the values, what is wrong with each bad row, and the number of lone surrogates that were replaced."""
        self._surrogates = 0
        values = to_python(stored)
        faults = {}
        for row, value in enumerate(values):
            try:
                values[row] = self._wanted_part(self._convert(value))
            except _BadValue as error:
                faults[row] = str(error)
        return values, faults, self._surrogates

    def _wanted_part(self, value: Any) -> Any:
        for name in self._fields:
            value = nested_field(value, name)
            if value is ABSENT and self._is_required:
                raise _BadValue(f'is not there: the record has no field "{name}"')
            if value is ABSENT:
                return None
        return value

    def _converter(self, kind: pa.DataType, feature: Any) -> _Convert:
        """Return a function that parses the JSON within one Python value of this type."""
        if not has_json(kind) or feature_within(feature, "decode") is False:
            return lambda value: value
        if isinstance(kind, pa.JsonType):
            return self._parse_text
        if pa.types.is_map(kind):
            convert_entry = self._converter(kind.item_type, None)
            return lambda pairs: pairs and [(key, convert_entry(item)) for key, item in pairs]
        if is_list(kind):
            convert_item = self._converter(kind.value_type, feature_within(feature, "feature"))
            return lambda items: items and [convert_item(item) for item in items]
        convert_field = {field.name: self._converter(field.type, feature_within(feature, field.name)) for field in kind}
        return lambda struct: struct and {name: convert_field[name](item) for name, item in struct.items()}

    def _parse_text(self, text: str | None) -> Any:
        if text is None:
            return None
        is_container = not text.startswith('"')
        if is_container and len(text) > MIB and text.count(",") * BYTES_PER_VALUE > MOST_GROWTH * self._record_limit:
            raise _BadValue("holds too many values for --max-record-size")
        try:
            try:
                return _with_verbatim_objects(msgspec.json.decode(text))
            except msgspec.DecodeError:  # Python's parser also takes NaN and lone surrogates.
                mended, count = SURROGATE.subn("\ufffd", json.dumps(json.loads(text), ensure_ascii=False))
                self._surrogates += count
                return _with_verbatim_objects(json.loads(mended))
        except RecursionError:
            raise _BadValue("is nested too deeply") from None
        except ValueError as error:
            raise _BadValue(f"is not valid JSON: {error}") from None


def _with_verbatim_objects(value: Any) -> Any:
    """Mark a value's outermost objects, so that their nulls aren't taken for a struct's absent fields."""
    if isinstance(value, list):
        return [_with_verbatim_objects(item) for item in value]
    return VerbatimObject(value) if isinstance(value, dict) else value
