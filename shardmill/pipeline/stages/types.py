"""Bring each column to its one type, and set the columns that stages need apart from those to store."""

from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from shardmill.errors import SourceError
from shardmill.pipeline.lookup import with_urls_and_ids
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import Records, Values, as_list
from shardmill.sources.features import class_names, feature_of, other_classes
from shardmill.sources.types import TypedColumn, conform


class Types(StreamingStage):
    """The stage that converts columns to their types, and rejects each record with a value that doesn't fit."""

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        typed_inputs = [
            TypedColumn(request.name, request.type, strict=request.type == pa.string(), declared=True)
            for request in self.recipe.inputs
            if request.type
        ]
        untyped_inputs = [request.name for request in self.recipe.inputs if not request.type]
        with_classes = [column for column in self.recipe.kept if class_names(column.feature)]
        for records in batches:
            if self.recipe.lookup_columns:
                records = with_urls_and_ids(records, self.recipe)
            for column in with_classes:
                _check_classes(records, column)
            # A column with a value that doesn't fit gives no array. It is tried again once that record is gone.
            while True:
                inputs, input_reasons = _conform_all(records, typed_inputs)
                kept, kept_reasons = _conform_all(records, self.recipe.kept)
                reasons = kept_reasons | input_reasons
                if not reasons:
                    break
                records = account.reject(records, reasons)
            for name in untyped_inputs:
                inputs[name] = as_list(_values_or_nulls(records, name))
            yield replace(records, inputs=inputs, columns=kept)


def _check_classes(records: Records, column: TypedColumn) -> None:
    """Raise if the records' file gives the column's numbers other names than the files that planning has read."""
    for file in set(records.origins.files):
        feature = feature_of(column.name, file.features)
        if problem := other_classes(column.name, feature, column.feature, expected_in=column.source):
            raise SourceError({file.url: problem})


def _conform_all(records: Records, columns: Iterable[TypedColumn]) -> tuple[dict[str, Values], dict[int, str]]:
    """Return each column as an array of its type, and the first reason for each row that doesn't fit."""
    arrays = {}
    reasons: dict[int, str] = {}
    for column in columns:
        arrays[column.name], misfits = conform(_values_or_nulls(records, column.name), column)
        reasons = misfits | reasons
    return arrays, reasons


def _values_or_nulls(records: Records, name: str) -> Values:
    return records.columns[name] if name in records.columns else [None] * len(records)
