"""The *features* of Hugging Face's `datasets` that say more than an Arrow type: media, and the names of classes.

A feature is held as the JSON value that `datasets` puts in a file's schema, such as `{"_type": "Image"}`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.common.text import listed
from shardmill.format.manifest import StoredColumn
from shardmill.sources.columns import match_path
from shardmill.sources.media import MEDIA_TYPE
from shardmill.sources.types import plain_type

Feature = dict[str, Any]

_METADATA_KEY = b"huggingface"
_MEDIA = ("Image", "Audio", "Video", "Pdf")
_LISTS = ("List", "LargeList", "Sequence")


def media_and_classes(noted: Mapping[str, Any]) -> dict[str, Feature]:
    """Return those that have media or classes in them, of the features that `datasets` noted for a file's columns."""
    try:
        features = {name: _as_stored(feature) for name, feature in noted.items()}
    except (LookupError, TypeError, AttributeError, RecursionError):  # The note is malformed.
        return {}
    return {name: feature for name, feature in features.items() if _says_more_than_type(feature)}


def schema_metadata(columns: Iterable[StoredColumn]) -> dict[bytes, bytes] | None:
    """Return what tells `datasets` the features of a data file's columns, or None if none has any."""
    features = {column.name: column.feature for column in columns if column.feature}
    return {_METADATA_KEY: msgspec.json.encode({"info": {"features": features}})} if features else None


def feature_of(name: str, features: Mapping[str, Feature]) -> Feature | None:
    """Return the feature of the column that --keep names, which may be a nested field."""
    path = match_path(name, features)
    if path is None:
        return None
    feature = features[path[0]]
    for field in path[1:]:
        if _kind(feature) or field not in feature:
            return None
        feature = feature[field]
    return feature if _says_more_than_type(feature) else None


def arrow_type(feature: Feature) -> pa.DataType | None:
    """Return the type that a feature's values are stored with, or None if it has a part that isn't known here."""
    kind = _kind(feature)
    if kind in _MEDIA:
        return MEDIA_TYPE
    if kind == "ClassLabel":
        return pa.int64()
    if kind == "Value":
        return _value_type(feature)
    if kind == "List":
        item_type = arrow_type(feature["feature"])
        return None if item_type is None else pa.list_(item_type)
    if kind is None:
        fields = {name: arrow_type(field) for name, field in feature.items()}
        return None if any(field is None for field in fields.values()) else pa.struct(fields)
    return None


def class_names(feature: Feature | None) -> list[list[str]]:
    """Return the names of each ClassLabel within a feature."""
    return [leaf.get("names", []) for leaf in _leaves(feature or {}) if _kind(leaf) == "ClassLabel"]


def other_classes(name: str, feature: Feature | None, expected: Feature | None, *, expected_in: str) -> str | None:
    """Return a message if both features have classes, and those differ. The caller puts the file's name before it."""
    for names, expected_names in zip(class_names(feature), class_names(expected), strict=False):
        if names != expected_names:
            return (
                f'numbers the classes of "{name}" as {listed(names, 5)}, but {expected_in} as '
                f"{listed(expected_names, 5)}. Renumber one of them, or pass --keep {name}:TYPE, such as {name}:int64, "
                "to store the bare numbers."
            )
    return None


def without_decoding_settings(feature: Feature) -> Feature:
    """Return a feature whose media are decoded as they are, with no sampling rate or colour mode of its choice."""
    kind = _kind(feature)
    if kind in _MEDIA:
        return {"_type": kind}
    if kind == "List":
        return feature | {"feature": without_decoding_settings(feature["feature"])}
    return feature if kind else {name: without_decoding_settings(field) for name, field in feature.items()}


def _kind(feature: Feature) -> str | None:
    """Return the name of a feature's class, or None for a struct, which maps its fields' names to features."""
    kind = feature.get("_type")
    return kind if isinstance(kind, str) else None


def _as_stored(feature: Any) -> Feature:
    """Return a feature in today's spelling, for the plain Arrow type that its values get in a dataset."""
    if isinstance(feature, list):
        return _list_of(_as_stored(feature[0]))
    kind = _kind(feature)
    if kind is None:
        return {name: _as_stored(field) for name, field in feature.items()}
    if kind in _LISTS:
        item = _as_stored(feature["feature"])
        if kind == "Sequence" and _kind(item) is None:  # It stands for a struct of lists.
            return {name: _list_of(field) for name, field in item.items()}
        return _list_of(item)
    if kind == "Value":
        return {"dtype": feature["dtype"].removeprefix("large_").removesuffix("_view"), "_type": kind}
    return {name: value for name, value in feature.items() if value is not None and name != "id"}


def _list_of(item: Feature) -> Feature:
    return {"feature": item, "_type": "List"}


def _value_type(feature: Feature) -> pa.DataType | None:
    try:
        return plain_type(pa.type_for_alias(feature["dtype"]))
    except ValueError:
        return None


def _says_more_than_type(feature: Feature) -> bool:
    return any(_kind(leaf) in (*_MEDIA, "ClassLabel") for leaf in _leaves(feature))


def _leaves(feature: Feature) -> Iterator[Feature]:
    kind = _kind(feature)
    if kind == "List":
        yield from _leaves(feature["feature"])
    elif kind is None:
        for field in feature.values():
            yield from _leaves(field)
    else:
        yield feature
