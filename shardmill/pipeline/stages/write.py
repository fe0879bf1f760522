"""Lay records out as rows of the schema, and hand them to whoever stores or shows them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import list_array
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import Records
from shardmill.sources.features import schema_metadata


class Write(StreamingStage):
    """The last stage. It counts the rows and tokens that the shard ends up with."""

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        tallies = context.ledger.tallies
        first_id_column = self.recipe.shape.id_columns[0]
        metadata = schema_metadata(self.recipe.schema)
        for records in batches:
            columns = records.columns | _token_columns(records, first_id_column)
            rows = pa.record_batch(
                {column.name: columns[column.name] for column in self.recipe.schema}, metadata=metadata
            )
            tallies.rows += rows.num_rows
            if records.tokens is not None:
                tallies.tokens += int(records.token_edges[-1])
            if records.row_edges is None:  # `Pack` has counted the documents of packed rows.
                tallies.documents += rows.num_rows
            context.write(rows, records)
            yield records


class CountRows(StreamingStage):
    """It takes the place of `Write` in a run that ends early, such as a scan, and only counts what is left."""

    name = "write"

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        for records in batches:
            context.ledger.tallies.rows += len(records)
            yield records


def _token_columns(records: Records, first_id_column: str) -> dict[str, pa.Array]:
    """Return the columns of ids and masks, with a list for each row."""
    tokens = records.tokens
    if tokens is None:
        return {}
    columns = {}
    if records.row_edges is not None:
        columns[DOC_LENGTHS] = list_array(records.row_edges, tokens.lengths.astype(np.int32))
        tokens = replace(tokens, edges=tokens.edges[records.row_edges])
    for name, sequences in {first_id_column: tokens, **records.others}.items():
        columns[name] = list_array(sequences.edges, sequences.ids)
        if sequences.mask is not None:
            mask_name = name.replace(INPUT_IDS, LOSS_MASK)  # as chosen_loss_mask goes with chosen_input_ids
            columns[mask_name] = list_array(sequences.edges, sequences.mask)
    return columns
