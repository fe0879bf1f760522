"""Run the user's function on each batch."""

from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shardmill.curate.documents import Documents
from shardmill.errors import UsageError
from shardmill.format.arrays import from_numpy, string_array
from shardmill.format.columns import DOC_LENGTHS
from shardmill.format.fates import Fate
from shardmill.format.funnel import REMOVED, TRANSFORM
from shardmill.pipeline.drop_log import DropLog, Drops
from shardmill.pipeline.lookup import with_urls_and_ids
from shardmill.pipeline.row_matching import match_rows
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.pipeline.user_function import UserFunction
from shardmill.records.batch import Origins, Records, Values, as_list, values_at
from shardmill.sources.columns import ColumnRequest, match_name, match_path, no_column, unexpected_columns
from shardmill.sources.even_batches import BATCH_ROWS


class Transform(StreamingStage):
    """The stage that replaces each batch with what the function of --transform returns for it."""

    def applies(self) -> bool:
        return self.recipe.transform is not None

    def key(self) -> dict[str, Any]:
        assert self.recipe.transform
        return {"transform": {"function": self.recipe.transform.function, "sha256": self.recipe.transform.sha256}}

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        assert self.recipe.transform
        wanted = self.recipe.wanted
        for rows in batches:
            account.replaced += len(rows)
            for records in self._unpacked(rows):
                work = partial(transformed, self.recipe.transform, records, wanted, closed=self.recipe.keeps_all)
                result = context.call_user_code(work, self.recipe.transform.title)
                self._note_removed(records, result, context.drop_log)
                account.added += len(result)
                yield result

    def _note_removed(self, given: Records, result: Records, log: DropLog) -> None:
        """Tell of the records that the function removed, if its results could be matched to them."""
        if len(result) >= len(given) or any(file.is_transformed for file in result.origins.files[:1]):
            return
        drops = Drops(
            fate=Fate(TRANSFORM, REMOVED),
            records=with_urls_and_ids(given, self.recipe),
            documents=Documents.of_texts(string_array(self._texts_of(given))),
            places=np.flatnonzero(~np.isin(given.origins.positions, result.origins.positions)),
        )
        if len(drops.places):  # The documents of one packed row share a position.
            log.note_dropped(drops)

    def _texts_of(self, records: Records) -> list[str]:
        name = match_name(self.recipe.read.text_column, records.columns)
        values = as_list(records.columns[name]) if name else [""] * len(records)
        return [value if isinstance(value, str) else "" for value in values]

    def _unpacked(self, rows: Records) -> list[Records]:
        """Return the batches to give the function. It gets the documents of a packed dataset, and not its rows."""
        if not self.recipe.tokenized or DOC_LENGTHS not in rows.columns:
            return [rows]
        spans = []  # the row of each document, and its tokens in that row
        for row, lengths in enumerate(rows.columns[DOC_LENGTHS]):
            spans += [(row, slice(start, end)) for start, end in pairwise(accumulate(lengths, initial=0))]
        columns = {}
        for name, lists in rows.columns.items():
            if name != DOC_LENGTHS:
                columns[name] = [lists[row][tokens] for row, tokens in spans]
        documents = replace(rows, origins=rows.origins[np.array([row for row, _ in spans])], columns=columns)
        batch_size = self.recipe.read.transform_batch_size or BATCH_ROWS
        return [documents[start : start + batch_size] for start in range(0, len(documents), batch_size)]


def transformed(
    function: UserFunction, records: Records, wanted: tuple[ColumnRequest, ...] | None, *, closed: bool = False
) -> Records:
    """Return the wanted columns of what the function makes of the records. If `closed`, it must make no others."""
    result = _apply(function, records)
    if wanted is None or closed:
        named = [column.name for column in wanted or ()]
        unasked = [name for name in records.lent if not match_name(name, named)]
        result = replace(
            result, columns={name: values for name, values in result.columns.items() if name not in unasked}
        )
    if wanted is None or not len(result):
        return result
    return _pick_columns(result, wanted, closed=closed)


def _apply(function: UserFunction, records: Records) -> Records:
    """Return the records that the function makes of these.

    As with `datasets.map`, a result with as many rows as the input keeps the input's other columns. If any other
    result can't be matched to the input row by row, the origin of its records is the start of the batch.
    """
    origins = records.origins
    given = {name: as_list(values) for name, values in records.columns.items()}
    copies = {name: list(values) for name, values in given.items()}  # The function may change its lists.
    returned = function(copies, where=f"{origins.url(0)}, {origins.place(0)} to {origins.positions[-1]}")

    columns: dict[str, Values] = dict(returned)
    for name, values in returned.items():
        if name in given and values:
            columns[name] = _restore_untouched(records.columns[name], given[name], values)
    rows = max(map(len, returned.values()), default=0)
    if matched := match_rows(given, returned):
        origins = origins[np.array(matched)]
    elif rows != len(records):
        origins = _start_of_batch(origins, rows)
    return replace(records, origins=origins, columns=records.columns | columns if rows == len(records) else columns)


def _restore_untouched(original: Values, given: list[Any], returned: list[Any]) -> Values:
    """Take values that came back untouched from their Arrow array, since Python holds no nanoseconds."""
    if isinstance(original, list):
        return returned
    rows_by_id = {id(value): row for row, value in enumerate(given)}
    if not all(id(value) in rows_by_id for value in returned):
        return returned
    rows = np.array([rows_by_id[id(value)] for value in returned], np.int64)
    taken = original.take(from_numpy(rows))
    return taken if as_list(taken) == returned else returned


def _start_of_batch(origins: Origins, rows: int) -> Origins:
    """Return the origins of records that were made from a whole batch. They share its bytes evenly."""
    return Origins.in_file(
        replace(origins.files[0], is_transformed=True),
        positions=np.full(rows, origins.positions[0]),
        sizes=np.full(rows, origins.sizes.sum() // max(rows, 1)),
        numbers=np.full(rows, origins.numbers[0]),
    )


def _pick_columns(records: Records, wanted: tuple[ColumnRequest, ...], *, closed: bool) -> Records:
    names = list(records.columns)
    where = f"the transform's result for {records.origins.url(0)}, {records.origins.place(0)},"
    columns = {}
    for column in wanted:
        if path := match_path(column.name, names):
            columns[column.name] = values_at(records, path)
        elif column.need != "none":  # The column isn't optional.
            raise UsageError(f"{where} {no_column(column, names)}")
    if closed:
        extra = [name for name in names if match_name(name, columns) is None]
        if extra:
            raise UsageError(f"{where} {unexpected_columns(extra)}.")
    return replace(records, columns=columns)
