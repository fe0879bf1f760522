"""Settle which kept columns have a feature of `datasets`, such as Image or ClassLabel, from the first records."""

from shardmill.errors import UsageError
from shardmill.records.batch import Records, as_list
from shardmill.sources.features import (
    Feature,
    arrow_type,
    class_names,
    feature_of,
    other_classes,
    without_decoding_settings,
)
from shardmill.sources.types import TypedColumn, conform


def column_with_feature(name: str, samples: list[Records]) -> TypedColumn | None:
    """Return the column with the feature that its sources give it, or None if they give it none that fits its values.

    A transform may have changed the values. As with `datasets.map`, the feature stays if they still have its type.
    """
    feature = _common_feature(name, samples)
    kind = arrow_type(feature) if feature else None
    if kind is None:
        return None
    if class_names(feature) and not _has_integers(name, samples):
        return None
    column = TypedColumn(name, kind, feature=feature)
    for records in samples:
        _, misfits = conform(records.columns[name], column)
        if misfits:
            return None
    return column


def _has_integers(name: str, samples: list[Records]) -> bool:
    """Return whether a column may still hold the numbers of classes. Text or fractions would only be cast to those."""
    values = [value for records in samples for value in as_list(records.columns[name])]
    while any(isinstance(value, list) for value in values):
        values = [item for value in values if isinstance(value, list) for item in value]
    return not any(isinstance(value, str | float) for value in values)


def _common_feature(name: str, samples: list[Records]) -> Feature | None:
    files = [records.origins.files[0] for records in samples]
    feature_by_url = {file.url: feature_of(name, file.features) for file in files}
    given = {url: feature for url, feature in feature_by_url.items() if feature}
    if not given:
        return None
    first_url, first = next(iter(given.items()))
    for url, feature in given.items():
        if problem := other_classes(name, feature, first, expected_in=first_url):
            raise UsageError(f"{url} {problem}")
    if class_names(first) and len(given) < len(feature_by_url):
        return None  # Nothing says that the numbers of the other files mean the same.
    if all(feature == first for feature in given.values()):
        return first
    plain = without_decoding_settings(first)
    return plain if all(without_decoding_settings(feature) == plain for feature in given.values()) else None
