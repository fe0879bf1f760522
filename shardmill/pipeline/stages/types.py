"""Bring each column to its one type, and set the columns that stages need apart from those to store."""

from dataclasses import replace

import pyarrow as pa

from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.records.batch import as_list
from shardmill.sources.types import TypedColumn, conform


class Types(Stage):
    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        inputs = [
            TypedColumn(c.name, c.type, strict=c.type == pa.string(), declared=True)
            for c in self.recipe.inputs
            if c.type
        ]
        untyped = [column.name for column in self.recipe.inputs if not column.type]
        columns = [*inputs, *self.recipe.kept]
        for records in batches:
            while True:
                typed = [conform(records.columns.get(column.name, [None] * len(records)), column) for column in columns]
                reasons = {row: why for _, found in reversed(typed) for row, why in found.items()}
                if not reasons:
                    break
                records = account.reject(records, reasons)
            arrays = [(column.name, array) for column, (array, _) in zip(columns, typed, strict=True)]
            as_read = {name: as_list(records.columns.get(name, [None] * len(records))) for name in untyped}
            yield replace(records, inputs=dict(arrays[: len(inputs)]) | as_read, columns=dict(arrays[len(inputs) :]))
