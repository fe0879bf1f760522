"""Hold a file's columns against the `features` that its Hub dataset's card declares.

`datasets` casts each column to its feature, and shardmill takes it as the file has it. The two agree unless a cast
would turn one *family* of values into another, such as a label's name into its number. That is refused.
"""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardmill.common.text import inert
from shardmill.errors import ColumnError
from shardmill.format.arrays import is_list
from shardmill.records.batch import Records, Values
from shardmill.sources.columns import match_path
from shardmill.sources.settings import DeclaredTypes

_Leaves = Iterator[tuple[tuple[str, ...], str]]

_NESTING_KEYS = ("struct", "list", "large_list", "sequence", "dtype")
_FAMILY_OF_PYTHON_TYPE = {str: "text", int: "numbers", float: "numbers", bool: "booleans"}
_MOST_LEAVES = 100_000  # YAML's aliases can make a few lines stand for billions.
_DEEPEST = 64


def parse_features(features: Any) -> DeclaredTypes:
    """Return the types in a card's list of features. Those that no cast changes, such as images, are left out."""
    leaves = []
    unvisited: list[tuple[tuple[str, ...], Any]] = [((), features)]
    for _ in range(_MOST_LEAVES):
        if not unvisited:
            break
        path, feature = unvisited.pop()
        if isinstance(feature, list) and len(path) < _DEEPEST:
            unvisited += [((*path, str(field.get("name"))), field) for field in feature if isinstance(field, dict)]
        elif isinstance(feature, dict) and "class_label" in feature:
            leaves.append((path, "class labels"))
        elif isinstance(feature, dict):
            unvisited += [(path, feature[key]) for key in _NESTING_KEYS if key in feature]
        elif isinstance(feature, str) and path and (family := _family_of_name(feature)):
            leaves.append((path, family))
    return tuple(leaves)


def _family_of_name(dtype: str) -> str | None:
    if dtype.startswith(("int", "uint", "float", "double")):
        return "numbers"
    return {"string": "text", "large_string": "text", "string_view": "text", "bool": "booleans", "json": "JSON"}.get(
        dtype
    )


def check_declared_types(records: Records, declared: DeclaredTypes, *, url: str, source_format: str) -> None:
    """Raise if a column that was read holds another family of values than the card declares."""
    families = dict(declared)
    column_names = {path[0] for path in families}
    for name, values in records.columns.items():
        column_path = match_path(name, column_names)
        if column_path is None:
            continue
        for path, found in _found_leaves(values, column_path):
            if path in families and not _agree(families[path], found, values, source_format):
                cause = f'holds {found} in "{inert(".".join(path))}", where the card of its dataset declares'
                remedy = (
                    "Load it with datasets, and build from what to_parquet writes. To read the files as they are, "
                    "name them with a glob."
                )
                raise ColumnError({url: f"{cause} {families[path]}. {remedy}"})


def _agree(declared: str, found: str, values: Values, source_format: str) -> bool:
    if source_format == "csv":  # Every cell is text, and --keep NAME:TYPE makes numbers of it.
        if declared == "class labels":
            return all(cell.lstrip("-").isdigit() for cell in values.unique().to_pylist() if cell)
        return declared != "JSON"
    if declared == "JSON":  # Text in a typed file is still to be parsed, unless its own type was JSON.
        return found != "text" or source_format.startswith("json") or isinstance(values, list)
    return found == ("numbers" if declared == "class labels" else declared)


def _found_leaves(values: Values, path: tuple[str, ...]) -> _Leaves:
    """Yield the path and the family of each leaf of a column. Python's values are looked at only at their top."""
    if not isinstance(values, list):
        yield from _leaves_of_type(values.type, path)
        return
    for python_type in set(map(type, values)).intersection(_FAMILY_OF_PYTHON_TYPE):
        yield path, _FAMILY_OF_PYTHON_TYPE[python_type]


def _leaves_of_type(kind: pa.DataType, path: tuple[str, ...]) -> _Leaves:
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _leaves_of_type(field.type, (*path, field.name))
    elif is_list(kind) or pa.types.is_dictionary(kind):
        yield from _leaves_of_type(kind.value_type, path)
    elif kind in (pa.string(), pa.large_string(), pa.string_view()):
        yield path, "text"
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        yield path, "numbers"
    elif pa.types.is_boolean(kind):
        yield path, "booleans"
