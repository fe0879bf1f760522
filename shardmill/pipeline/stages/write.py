"""Lay records out as rows of the schema, and hand them to whoever stores or shows them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import list_array
from shardmill.format.columns import CHOSEN, DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.records.batch import Records


class Write(Stage):
    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        for records in batches:
            columns = records.columns | _token_columns(records, CHOSEN if self.recipe.encode.chosen_column else "")
            rows = pa.record_batch({column.name: columns[column.name] for column in self.recipe.schema})
            context.ledger.tallies.rows += rows.num_rows
            context.ledger.tallies.tokens += 0 if records.tokens is None else int(records.token_edges[-1])
            context.ledger.tallies.documents += rows.num_rows if records.row_edges is None else 0  # or Pack has
            context.write(rows, records)
            yield records


def _token_columns(records: Records, side: str) -> dict[str, pa.Array]:
    tokens, row_edges = records.tokens, records.row_edges
    if tokens is None:
        return {}
    edges = tokens.edges if row_edges is None else tokens.edges[row_edges]
    columns = {}
    for name, one in {side + INPUT_IDS: replace(tokens, edges=edges), **records.others}.items():
        columns[name] = list_array(one.edges, one.ids)
        if one.mask is not None:
            columns[name.replace(INPUT_IDS, LOSS_MASK)] = list_array(one.edges, one.mask)
    if row_edges is not None:
        columns[DOC_LENGTHS] = list_array(row_edges, tokens.lengths.astype(np.int32))
    return columns
