"""Run the user's function on each batch."""

from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shardmill.errors import UsageError
from shardmill.format.arrays import from_numpy
from shardmill.format.columns import DOC_LENGTHS
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.pipeline.user_function import UserFunction
from shardmill.records.batch import Origins, Records, Values, as_list
from shardmill.sources.columns import ColumnRequest, match_name, match_path, no_column, unexpected_columns
from shardmill.sources.even_batches import BATCH_ROWS


class Transform(Stage):
    def applies(self) -> bool:
        return self.recipe.transform is not None

    def key(self) -> dict[str, Any]:
        assert self.recipe.transform
        return {"transform": {"function": self.recipe.transform.function, "sha256": self.recipe.transform.sha256}}

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        assert self.recipe.transform
        for rows in batches:
            account.replaced += len(rows)
            for records in _documents(rows, self.recipe.read.transform_batch_size) if self.recipe.tokenized else [rows]:
                result = apply(self.recipe.transform, records)
                account.added += len(result)
                if len(result):
                    yield pick_columns(result, self.recipe.wanted, self.recipe.keeps_all)


def _documents(rows: Records, most: int | None) -> list[Records]:
    """A tokenized dataset's rows, which may be packed, as batches of documents."""
    if (lengths := rows.columns.get(DOC_LENGTHS)) is None:
        return [rows]
    spans = [
        (row, slice(*span)) for row, sizes in enumerate(lengths) for span in pairwise(accumulate(sizes, initial=0))
    ]
    columns = {
        name: [lists[row][span] for row, span in spans] for name, lists in rows.columns.items() if name != DOC_LENGTHS
    }
    documents = replace(rows, origins=rows.origins[np.array([row for row, _ in spans])], columns=columns)
    return [documents[start : start + (most or BATCH_ROWS)] for start in range(0, len(documents), most or BATCH_ROWS)]


def _as_they_were(original: Values, given: list[Any], returned: list[Any]) -> Values:
    """Python holds some times only roughly. Values that come back untouched are taken from the Arrow array."""
    if isinstance(original, list):
        return returned
    places = {id(value): row for row, value in enumerate(given)}
    if not all(id(value) in places for value in returned):
        return returned
    taken = original.take(from_numpy(np.array([places[id(value)] for value in returned], np.int64)))
    return taken if as_list(taken) == returned else returned


def apply(function: UserFunction, records: Records) -> Records:
    """As with `datasets.map`, a result with as many rows as the input keeps the input's other columns.

    Any other result can't be matched to the input row by row, so its origin is the start of the batch.
    """
    origins = records.origins
    where = f"{origins.url(0)}, {origins.place(0)} to {origins.positions[-1]}"
    if len(records) == 1 and origins.url(0).endswith(".json") and origins.positions[0] == 1:
        where += " (it got the file as one record; if that is a table, pass --format json-table)"
    given = {name: as_list(values) for name, values in records.columns.items()}
    columns = function({name: list(values) for name, values in given.items()}, where)
    columns |= {
        n: _as_they_were(records.columns[n], given[n], columns[n]) for n in columns if n in given and columns[n]
    }
    rows = max(map(len, columns.values()), default=0)
    if rows == len(records):
        return replace(records, columns=records.columns | columns)
    unit, size = f"transformed batch from {origins.files[0].unit}", origins.sizes.sum() // max(rows, 1)
    positions, sizes, numbers = (np.full(rows, value) for value in (origins.positions[0], size, origins.numbers[0]))
    origins = Origins.in_file(origins.url(0), unit, positions, sizes, numbers)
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
                values = [value.get(step) if isinstance(value, dict) else None for value in as_list(values)]
            columns[column.name] = values
    if closed and (extra := [name for name in names if match_name(name, columns) is None]):
        raise UsageError(f"{where} {unexpected_columns(extra)}.")
    return replace(records, columns=columns)
