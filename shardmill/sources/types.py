"""The one type that each kept column has in every shard, and how values are brought to it."""

import json
import re
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.common.text import inert
from shardmill.errors import UsageError
from shardmill.format import tensors
from shardmill.format.arrays import is_list, is_numeric, to_numpy
from shardmill.format.manifest import StoredColumn, Tensor
from shardmill.records.batch import as_list

_FAILURES = (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError)
_DEEPEST = 32  # lists that nest deeper are stored as JSON text; Parquet's readers give up at about 100 levels
_ALIASES = {"int": "int64", "float": "float64", "str": "string", "bytes": "binary", "json": "string"}


@dataclass(frozen=True)
class TypedColumn:
    name: str
    type: pa.DataType
    tensor: Tensor | None = None
    json: bool = False  # stored as JSON text: the one lossless form for objects whose fields vary
    strict: bool = False  # only text will do; a number isn't turned into its digits
    declared: bool = False  # whether the user gave the type. If not, only values that it holds unchanged fit.
    is_json_text: bool = False  # for `json`: whether the source has it as JSON text already
    source: str = ""  # where an undeclared type came from

    def describe(self) -> StoredColumn:
        return StoredColumn(self.name, "json" if self.json else str(self.type).replace("item: ", ""), self.tensor)


def named_column(name: str, type_name: str) -> TypedColumn:
    return TypedColumn(name, _parse_type(type_name), json=type_name == "json", declared=True)


def _parse_type(text: str) -> pa.DataType:
    if inner := re.fullmatch(r"list<(.+)>", text):
        return pa.list_(_parse_type(inner[1]))
    try:
        return plain_type(pa.type_for_alias(_ALIASES.get(text, text)))
    except ValueError:
        raise UsageError(
            f'--keep has no type "{text}". Use string, int64, float64, bool, json, list<TYPE> or another '
            "Arrow type name."
        ) from None


def plain_type(kind: pa.DataType) -> pa.DataType:
    """A type for the same values that Parquet gives back unchanged, and that every reader knows."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_map(kind):
        return pa.list_(pa.struct({"key": plain_type(kind.key_type), "value": plain_type(kind.item_type)}))
    if is_list(kind):
        return pa.list_(plain_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    if pa.types.is_timestamp(kind) and kind.unit == "s":
        return pa.timestamp("ms", kind.tz)
    narrower = {
        pa.large_string(): pa.string(),
        pa.string_view(): pa.string(),
        pa.large_binary(): pa.binary(),
        pa.binary_view(): pa.binary(),
        pa.date64(): pa.date32(),
        pa.time32("s"): pa.time32("ms"),
    }
    return narrower.get(kind, kind)


def infer_column(name: str, samples: list[Any]) -> TypedColumn:
    """A column that holds every sample. Each sample is one batch's column."""
    for values in samples:
        if isinstance(values, pa.FixedShapeTensorArray):
            row = values[:1].to_numpy_ndarray()
            tensor = Tensor(row.dtype.name, row.shape[1:])
            return TypedColumn(name, tensors.stored_type(tensor), tensor)
    try:
        arrays = [_to_arrow(values) for values in samples]
        kinds = [plain_type(array.type) for array in arrays]
        if pa.uint64() in kinds and all(map(pa.types.is_integer, set(kinds) - {pa.null()})):
            kinds = [array.cast(pa.uint64()).type for array in arrays]
        schemas = [pa.schema({name: kind}) for kind in kinds or [pa.null()]]
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _FAILURES:
        scalars = all(not isinstance(v, list | dict) for s in samples if isinstance(s, list) for v in s)
        scalars &= all(isinstance(s, list) or not s.type.num_fields for s in samples)
        return TypedColumn(name, pa.string(), json=not scalars)
    if ("struct<" in str(kind) or str(kind).count("<") > _DEEPEST) and any(
        isinstance(values, list) for values in samples
    ):
        return TypedColumn(name, pa.string(), json=True)
    column = TypedColumn(name, _without_null(kind))
    # Long integers beside fractions, for one, have no numeric type in common.
    return (
        TypedColumn(name, pa.string()) if is_numeric(kind) and any(conform(s, column)[1] for s in samples) else column
    )


def _without_null(kind: pa.DataType) -> pa.DataType:
    if is_list(kind):
        return pa.list_(_without_null(kind.value_type))
    return pa.string() if pa.types.is_null(kind) else kind


def conform(values: Any, column: TypedColumn, first: int = 0) -> tuple[pa.Array | None, dict[int, str]]:
    """The values as the column's type, or else the reason for each row that doesn't fit.

    With some rows left out by their reasons, a second call gives the array.
    """
    try:
        return _convert(values, column), {}
    except _FAILURES as error:
        if len(values) == 1:
            return None, {first: _reason(column, error)}
    half = len(values) // 2
    left, left_reasons = conform(values[:half], column, first)
    right, right_reasons = conform(values[half:], column, first + half)
    reasons = left_reasons | right_reasons
    return (None, reasons) if reasons else (pa.concat_arrays([left, right]), {})


def _reason(column: TypedColumn, error: Exception) -> str:
    if column.tensor:
        return f'tensor "{column.name}" {inert(str(error), 200)}'
    if column.strict:
        return f'"{column.name}" is not text'
    remedy = f"set its type with --keep {column.name}:TYPE, such as --keep {column.name}:string"
    source = f", as it is in {column.source}" if column.source else ""
    return f'"{column.name}" is not {column.describe().type}{source} ({inert(str(error), 100)}); {remedy}'


def _to_arrow(values: Any) -> pa.Array:
    if not isinstance(values, list):
        return values
    if len({type(value) is bool for value in values if value is not None}) > 1:
        raise TypeError("booleans among other values")  # Arrow would make numbers of them
    values = [v.tolist() if isinstance(v, np.ndarray) and v.ndim != 1 else v for v in values]
    if exact := next((value for value in values if getattr(value, "nanosecond", 0)), None):  # one of pandas' Timestamps
        return pa.array(values, pa.timestamp("ns", exact.tzinfo))
    try:
        return pa.array(values)
    except OverflowError:
        if not all(isinstance(value, int | None) for value in values):
            raise
        return pa.array(values, pa.uint64())


def _convert(values: Any, column: TypedColumn) -> pa.Array:
    if len(values) == 0:
        return pa.nulls(0, column.type)
    if column.json:
        as_is = str | None if column.is_json_text else NoneType
        return pa.array(
            [v if isinstance(v, as_is) else json.dumps(v, ensure_ascii=False) for v in as_list(values)], pa.string()
        )
    if column.type == pa.string() and not column.strict and isinstance(values, list):
        values = [json.dumps(v) if type(v) in (int, float, bool) else v for v in values]  # as JSON spells them
    if column.tensor and isinstance(values, list) and all(isinstance(value, np.ndarray) for value in values):
        values = [value.reshape(-1) if value.shape == column.tensor.shape else value for value in values]
    array = _to_arrow(values)
    if column.tensor:
        return tensors.to_stored(tensors.stack(array, column.tensor), column.tensor)
    if array.type == column.type:
        return array
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    textual = plain_type(array.type) in (pa.string(), pa.binary(), pa.null())
    counted = array.type == pa.bool_() and column.type != pa.string()
    if (column.strict and not textual) or counted or _loses_fields(array.type, column.type):
        raise TypeError(f"found {array.type}")
    if array.type == pa.string() and column.type != pa.binary():  # an empty CSV cell has no value
        array = pc.if_else(pc.equal(array, ""), None, array)
    cast = array.cast(column.type)
    before, after = _innermost(array), _innermost(cast)
    is_text = plain_type(before.type) == pa.string()
    if is_text and pa.types.is_integer(after.type) and pc.any(pc.match_substring_regex(before, "[xX]")).as_py():
        raise ValueError("found a number that is not decimal")
    if not column.declared and not _is_unchanged(before, after):
        raise ValueError(f"{as_list(array)[0]!r} would change")
    numeric = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    if numeric and column.type == pa.bool_() and not np.isin(to_numpy(array.drop_null()), (0, 1)).all():
        raise ValueError("found a number other than 0 and 1")
    return cast


def _innermost(array: pa.Array) -> pa.Array:
    return _innermost(array.flatten()) if is_list(array.type) else array


def _is_unchanged(before: pa.Array, after: pa.Array) -> bool:
    if before.null_count == len(before) or plain_type(before.type) == after.type or after.type == pa.string():
        return True
    if pa.types.is_struct(before.type):
        return all(
            _is_unchanged(_innermost(before.field(f.name)), _innermost(after.field(f.name))) for f in before.type
        )
    if bool(getattr(before.type, "tz", None)) != bool(getattr(after.type, "tz", None)):
        return False
    old, new = before.drop_null(), after.drop_null().cast(before.type)
    return (
        np.array_equal(to_numpy(old), to_numpy(new), equal_nan=True) if is_numeric(old.type) else bool(old.equals(new))
    )


def _loses_fields(found: pa.DataType, wanted: pa.DataType) -> bool:
    """Arrow casts a struct to a narrower one without a word."""
    if is_list(found) and is_list(wanted):
        return _loses_fields(found.value_type, wanted.value_type)
    if pa.types.is_struct(found) and pa.types.is_struct(wanted):
        return any(wanted.get_field_index(f.name) < 0 or _loses_fields(f.type, wanted[f.name].type) for f in found)
    return False
