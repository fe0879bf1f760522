"""Lay records out as rows of the schema, and hand them to whoever stores or shows them."""

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import list_array
from shardmill.format.layout import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.records import Records
from shardmill.stages.stage import Account, Batches, Context, Stage


class Write(Stage):
    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        for records in batches:
            columns = records.columns | _token_columns(records)
            rows = pa.record_batch({column.name: columns[column.name] for column in self.recipe.schema})
            context.ledger.tallies.rows += rows.num_rows
            context.ledger.tallies.tokens += 0 if records.tokens is None else len(records.tokens.ids)
            context.ledger.tallies.documents += rows.num_rows if records.row_edges is None else 0  # or Pack has
            context.write(rows, records)
            yield records


def _token_columns(records: Records) -> dict[str, pa.Array]:
    tokens, row_edges = records.tokens, records.row_edges
    if tokens is None:
        return {}
    edges = tokens.edges if row_edges is None else tokens.edges[row_edges]
    columns = {INPUT_IDS: list_array(edges, tokens.ids)}
    if tokens.mask is not None:
        columns[LOSS_MASK] = list_array(edges, tokens.mask)
    if row_edges is not None:
        columns[DOC_LENGTHS] = list_array(row_edges, tokens.lengths.astype(np.int32))
    return columns
