"""The one type that each kept column has in every shard, and how values are brought to it."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.common.text import inert
from shardmill.errors import UsageError
from shardmill.format import tensors
from shardmill.format.arrays import is_list, is_numeric, to_numpy
from shardmill.format.manifest import StoredColumn, Tensor
from shardmill.records.batch import Values, as_list

_FAILURES = (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError)
# Lists that nest deeper are stored as JSON text. Parquet's readers give up at about 100 levels.
_DEEPEST = 32
_ALIASES = {"int": "int64", "float": "float64", "str": "string", "bytes": "binary", "json": "string"}
_PLAINER_TYPES = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.date64(): pa.date32(),
    pa.time32("s"): pa.time32("ms"),
}


@dataclass(frozen=True)
class TypedColumn:
    """A column with its settled type, and with the rules for which values fit it. `conform` applies them."""

    name: str
    type: pa.DataType
    tensor: Tensor | None = None
    json: bool = False  # Whether it is stored as JSON text, the one lossless form for objects whose fields vary.
    strict: bool = False  # Whether only text will do, so that a number isn't turned into its digits.
    declared: bool = False  # Whether the user gave the type. If not, only values that it holds unchanged fit.
    is_json_text: bool = False  # With `json`, whether the source has it as JSON text already.
    source: str = ""  # Where a type that wasn't declared came from, for messages.
    feature: dict[str, Any] | None = None  # See `features.py`.

    def describe(self) -> StoredColumn:
        """Return the column as a manifest records it."""
        type_name = "json" if self.json else str(self.type).replace("item: ", "")
        return StoredColumn(self.name, type_name, self.tensor, feature=self.feature)


def named_column(name: str, type_name: str) -> TypedColumn:
    """Return the column that --keep NAME:TYPE declares."""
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
    """Return a type for the same values that Parquet gives back unchanged, and that every reader knows."""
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
    return _PLAINER_TYPES.get(kind, kind)


def infer_column(name: str, samples: list[Values]) -> TypedColumn:
    """Return a column that can hold every sample. Each sample is the column of one batch."""
    for values in samples:
        if isinstance(values, pa.FixedShapeTensorArray):
            first_row = values[:1].to_numpy_ndarray()
            tensor = Tensor(first_row.dtype.name, first_row.shape[1:])
            return TypedColumn(name, tensors.stored_type(tensor), tensor)
    try:
        kind = _common_type(name, samples)
    except _FAILURES:
        return TypedColumn(name, pa.string(), json=any(map(_has_nested_values, samples)))

    is_from_untyped_source = any(isinstance(values, list) for values in samples)
    if is_from_untyped_source and _is_better_as_json(kind):
        return TypedColumn(name, pa.string(), json=True)
    column = TypedColumn(name, _with_text_for_null(kind))
    if is_numeric(kind) and not all(_fits(values, column) for values in samples):
        # Long integers beside fractions, for one, have no numeric type in common.
        return TypedColumn(name, pa.string())
    return column


def _common_type(name: str, samples: list[Values]) -> pa.DataType:
    arrays = [_to_arrow(values) for values in samples]
    kinds = [plain_type(array.type) for array in arrays]
    are_integers = all(pa.types.is_integer(kind) or pa.types.is_null(kind) for kind in kinds)
    if are_integers and pa.uint64() in kinds:
        # Arrow would choose int64. The cast fails if any value is negative.
        kinds = [array.cast(pa.uint64()).type for array in arrays]
    schemas = [pa.schema({name: kind}) for kind in kinds or [pa.null()]]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _has_nested_values(values: Values) -> bool:
    if isinstance(values, list):
        return any(isinstance(value, list | dict) for value in values)
    return bool(values.type.num_fields)


def _is_better_as_json(kind: pa.DataType) -> bool:
    """Return whether a type has objects, whose fields may vary in later records, or lists that nest too deeply."""
    depth = 0
    while is_list(kind):
        kind = kind.value_type
        depth += 1
    return (pa.types.is_struct(kind) and not _has_bytes(kind)) or depth > _DEEPEST


def _has_bytes(kind: pa.DataType) -> bool:
    """Return whether there are bytes within a type, which JSON can't hold."""
    return kind == pa.binary() or any(_has_bytes(kind.field(index).type) for index in range(kind.num_fields))


def _with_text_for_null(kind: pa.DataType) -> pa.DataType:
    if is_list(kind):
        return pa.list_(_with_text_for_null(kind.value_type))
    return pa.string() if pa.types.is_null(kind) else kind


def _fits(values: Values, column: TypedColumn) -> bool:
    _, reasons = conform(values, column)
    return not reasons


def conform(values: Values, column: TypedColumn, first: int = 0) -> tuple[pa.Array | None, dict[int, str]]:
    """Return the values as the column's type, or else None and the reason for each row that doesn't fit.

    A second call, without those rows, gives the array. Rows are numbered from `first`.
    """
    try:
        return _convert(values, column), {}
    except _FAILURES as error:
        if len(values) == 1:
            return None, {first: _reason(column, error)}
    # Halving finds the rows at fault. It also converts values that fit one by one, but have no Arrow type in common.
    half = len(values) // 2
    left, left_reasons = conform(values[:half], column, first)
    right, right_reasons = conform(values[half:], column, first + half)
    if left_reasons or right_reasons:
        return None, left_reasons | right_reasons
    return pa.concat_arrays([left, right]), {}


def _reason(column: TypedColumn, error: Exception) -> str:
    if column.tensor:
        return f'tensor "{column.name}" {inert(str(error), 200)}'
    if column.strict:
        return f'"{column.name}" is not text'
    remedy = f"set its type with --keep {column.name}:TYPE, such as --keep {column.name}:string"
    source = f", as it is in {column.source}" if column.source else ""
    return f'"{column.name}" is not {column.describe().type}{source} ({inert(str(error), 100)}); {remedy}'


def _convert(values: Values, column: TypedColumn) -> pa.Array:
    """Return all the values as the column's type, or raise one of `_FAILURES`."""
    if len(values) == 0:
        return pa.nulls(0, column.type)
    if column.json:
        return _to_json_text(values, is_json_text=column.is_json_text)
    if column.tensor:
        return _to_tensors(values, column.tensor)
    if isinstance(values, list) and column.type == pa.string() and not column.strict:
        # Numbers and booleans become text as JSON spells them.
        values = [json.dumps(value) if type(value) in (int, float, bool) else value for value in values]
    array = _to_arrow(values)
    return array if array.type == column.type else _checked_cast(array, column)


def _to_json_text(values: Values, is_json_text: bool) -> pa.Array:
    texts = []
    for value in as_list(values):
        stays_as_it_is = value is None or (is_json_text and isinstance(value, str))
        texts.append(value if stays_as_it_is else json.dumps(value, ensure_ascii=False))
    return pa.array(texts, pa.string())


def _to_tensors(values: Values, tensor: Tensor) -> pa.Array:
    if isinstance(values, list) and all(isinstance(value, np.ndarray) for value in values):
        values = [value.reshape(-1) if value.shape == tensor.shape else value for value in values]
    return tensors.to_stored(tensors.stack(_to_arrow(values), tensor), tensor)


def _to_arrow(values: Values) -> pa.Array:
    """Return a column as an Arrow array, of whatever type its values suggest."""
    if not isinstance(values, list):
        return values
    is_boolean = {type(value) is bool for value in values if value is not None}
    if is_boolean == {True, False}:
        raise TypeError("booleans among other values")  # Arrow would make numbers of them.
    # Arrow takes only NumPy arrays of one dimension.
    values = [value.tolist() if isinstance(value, np.ndarray) and value.ndim != 1 else value for value in values]
    # Arrow would cut pandas' Timestamps to microseconds.
    with_nanoseconds = next((value for value in values if getattr(value, "nanosecond", 0)), None)
    if with_nanoseconds is not None:
        return pa.array(values, pa.timestamp("ns", with_nanoseconds.tzinfo))
    try:
        return pa.array(values)
    except OverflowError:
        if not all(isinstance(value, int | None) for value in values):
            raise
        return pa.array(values, pa.uint64())


def _checked_cast(array: pa.Array, column: TypedColumn) -> pa.Array:
    """Cast an array to the column's type, and refuse the casts by which Arrow would change a value in silence."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if not _may_cast(array.type, column):
        raise TypeError(f"found {array.type}")
    if array.type == pa.string() and column.type != pa.binary():
        array = pc.if_else(pc.equal(array, ""), None, array)  # An empty CSV cell has no value.
    cast = array.cast(column.type)

    before = _innermost(array)
    after = _innermost(cast)
    if pa.types.is_integer(after.type) and _has_hexadecimal_text(before):
        raise ValueError("found a number that is not decimal")
    if not column.declared and not _is_unchanged(before, after):
        raise ValueError(f"{as_list(array)[0]!r} would change")
    if column.type == pa.bool_() and _has_numbers_but_0_and_1(array):
        raise ValueError("found a number other than 0 and 1")
    return cast


def _may_cast(found: pa.DataType, column: TypedColumn) -> bool:
    if column.strict and plain_type(found) not in (pa.string(), pa.binary(), pa.null()):
        return False
    if found == pa.bool_() and column.type != pa.string():
        return False
    return not _loses_fields(found, column.type)


def _loses_fields(found: pa.DataType, wanted: pa.DataType) -> bool:
    """Return whether a cast would drop fields of a struct, which Arrow does without a word."""
    if is_list(found) and is_list(wanted):
        return _loses_fields(found.value_type, wanted.value_type)
    if pa.types.is_struct(found) and pa.types.is_struct(wanted):
        return any(
            wanted.get_field_index(field.name) < 0 or _loses_fields(field.type, wanted[field.name].type)
            for field in found
        )
    return False


def _has_hexadecimal_text(array: pa.Array) -> bool:
    return plain_type(array.type) == pa.string() and bool(pc.any(pc.match_substring_regex(array, "[xX]")).as_py())


def _has_numbers_but_0_and_1(array: pa.Array) -> bool:
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    return is_number and not np.isin(to_numpy(array.drop_null()), (0, 1)).all()


def _innermost(array: pa.Array) -> pa.Array:
    """Return the values of lists, however deeply they nest, or any other array as it is."""
    return _innermost(array.flatten()) if is_list(array.type) else array


def _is_unchanged(before: pa.Array, after: pa.Array) -> bool:
    """Return whether the values that a cast gave would cast back to what they were."""
    if before.null_count == len(before) or plain_type(before.type) == after.type or after.type == pa.string():
        return True
    if pa.types.is_struct(before.type):
        names = [field.name for field in before.type]
        return all(_is_unchanged(_innermost(before.field(name)), _innermost(after.field(name))) for name in names)
    if _has_time_zone(before.type) != _has_time_zone(after.type):
        return False
    original = before.drop_null()
    cast_back = after.drop_null().cast(before.type)
    if is_numeric(original.type):
        return np.array_equal(to_numpy(original), to_numpy(cast_back), equal_nan=True)
    return bool(original.equals(cast_back))


def _has_time_zone(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) and kind.tz)
