"""Run the user's function on each batch."""

from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.errors import UsageError
from shardmill.records import Origins, Records
from shardmill.sources.columns import ColumnRequest, match_name, match_path, no_column, unexpected_columns
from shardmill.stages.stage import Account, Batches, Context, Stage
from shardmill.user_function import UserFunction


class Transform(Stage):
    def applies(self) -> bool:
        return self.recipe.transform is not None

    def key(self) -> dict[str, Any]:
        assert self.recipe.transform
        return {"transform": {"function": self.recipe.transform.function, "sha256": self.recipe.transform.sha256}}

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        assert self.recipe.transform
        for records in batches:
            result = apply(self.recipe.transform, records)
            account.replaced += len(records)
            account.added += len(result)
            if len(result):
                yield pick_columns(result, self.recipe.wanted, self.recipe.keeps_all)


def apply(function: UserFunction, records: Records) -> Records:
    """As with `datasets.map`, a result with as many rows as the input keeps the input's other columns.

    Any other result can't be matched to the input row by row, so its origin is the start of the batch.
    """
    origins = records.origins
    where = f"{origins.url(0)}, {origins.place(0)} to {origins.positions[-1]}"
    columns = function({name: list(values) for name, values in records.columns.items()}, where)
    rows = max(map(len, columns.values()), default=0)
    if rows == len(records):
        return replace(records, columns=records.columns | columns)
    unit, size = f"transformed batch from {origins.files[0].unit}", origins.sizes.sum() // max(rows, 1)
    origins = Origins.in_file(origins.url(0), unit, np.full(rows, origins.positions[0]), np.full(rows, size))
    return replace(records, origins=origins, columns=columns)


def pick_columns(records: Records, wanted: tuple[ColumnRequest, ...], closed: bool = False) -> Records:
    """The wanted columns of a transform's result."""
    columns, names = {}, list(records.columns)
    where = f"the transform's result for {records.origins.url(0)}, {records.origins.place(0)},"
    for column in wanted:
        path = match_path(column.name, names)
        if path is None and column.need != "none":
            raise UsageError(f"{where} {no_column(column, names)}")
        if path:
            values = records.columns[path[0]]
            for step in path[1:]:
                values = [value.get(step) if isinstance(value, dict) else None for value in values]
            columns[column.name] = values
    if closed and (extra := [name for name in names if match_name(name, columns) is None]):
        raise UsageError(f"{where} {unexpected_columns(extra)}.")
    return replace(records, columns=columns)
