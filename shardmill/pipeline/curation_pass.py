"""Run a recipe's stages of curation in one pass, so that each record is turned into a document only once.

With --dedup a shard is read twice. The scan stores the *verdict* of the stages before deduplication on each document,
and the build recalls it, so that those stages need not judge again. A verdict is 0 for a document that was kept.
Otherwise it holds the number of the stage that dropped the document, above the number of the reason.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.curate.documents import Documents, read_documents
from shardmill.errors import ShardmillError
from shardmill.format.arrays import Array
from shardmill.options.budget import CURATION_COPIES, Budget
from shardmill.options.shape import ColumnRole
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.funnel_counter import FunnelCounter
from shardmill.pipeline.long_documents import check_room
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.pipeline.stages.dedup import Dedup
from shardmill.records.batch import Records
from shardmill.sources.columns import ColumnRequest, match_name
from shardmill.sources.types import conform, named_column

_REASON_BITS = 12


class CurationPass(StreamingStage):
    """Stands in the row of streaming stages for all stages of curation."""

    name = "curate"

    def __init__(self, recipe: Recipe, stages: list[CurationStage]) -> None:
        super().__init__(recipe)
        self._stages = stages

    def needs(self) -> list[ColumnRequest]:
        return list(self._columns().values())

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        columns = self._columns()
        is_chat = self.recipe.shape.is_chat
        uses_compiler = any(stage.uses_compiler for stage in self._stages)
        funnel = FunnelCounter(self._stages, context)
        first = 0
        for records in batches:
            inputs = {role: records.inputs[column.name] for role, column in columns.items()}
            documents, bad_conversations = read_documents(inputs, is_chat=is_chat)
            records = account.reject(records, bad_conversations)
            if uses_compiler:
                _check_fits(records, documents, context.budget)
            batch = Batch(records=records, documents=documents, first=first, verdicts=np.zeros(len(records), np.uint16))
            first += len(records)
            yield self._curate(batch, account, funnel, context)
        if context.matcher:
            context.matcher.finish()

    def _columns(self) -> dict[ColumnRole, ColumnRequest]:
        """Return the columns that make up a document.

        Where all columns are stored, a file with a column that the first records lack is refused, since the column
        would be lost. To ask for such a column here would let it pass. So an optional one is read only if it is kept.
        """
        columns = self.recipe.shape_columns
        if not self.recipe.keeps_all:
            return columns
        kept = self.recipe.kept_names
        return {role: c for role, c in columns.items() if c.need != "none" or match_name(c.name, kept)}

    def _curate(self, batch: Batch, account: Account, funnel: FunnelCounter, context: Context) -> Records:
        """Take one batch through every stage, and return the records that are left."""
        recalled = context.matcher.recall(batch.documents) if context.matcher else None
        for number, stage in enumerate(self._stages):
            if isinstance(stage, Dedup):
                recalled = None  # The scan stopped here.
            if recalled is not None and not stage.edits and not stage.adds():
                judgement = Judgement(_reasons_in(recalled[batch.documents.rows], stage_number=number))
            else:
                judgement = stage.judge(batch, context)
            reasons = np.asarray(judgement.reasons, np.uint16)
            changed = self._with_changes(batch, stage, judgement)
            funnel.count(stage, reasons, before=batch, after=changed.documents)

            is_dropped = reasons > 0
            batch.verdicts[batch.documents.rows[is_dropped]] = (number << _REASON_BITS) | reasons[is_dropped]
            batch = replace(
                batch,
                records=account.drop(changed.records, is_dropped),
                documents=changed.documents.where(~is_dropped),
            )
        return batch.records

    def _with_changes(self, batch: Batch, stage: CurationStage, judgement: Judgement) -> Batch:
        """Return the batch with the columns that a stage has added, and with the texts as it has edited them."""
        records = batch.records
        if added := _added_columns(stage, judgement):
            records = replace(records, columns=records.columns | added)
        if judgement.texts is None:
            return replace(batch, records=records)
        name = self.recipe.read.text_column
        records = replace(records, inputs=records.inputs | {name: judgement.texts})
        if stored_name := match_name(name, records.columns):
            records = replace(records, columns=records.columns | {stored_name: judgement.texts})
        return replace(batch, records=records, documents=Documents.of_texts(judgement.texts, batch.documents.rows))


def _reasons_in(verdicts: Array, stage_number: int) -> Array:
    """Return the reasons that one stage gave, from the verdicts of all stages."""
    stage_numbers, reasons = np.divmod(verdicts, 1 << _REASON_BITS)
    return np.where(stage_numbers == stage_number, reasons, 0)


def _added_columns(stage: CurationStage, judgement: Judgement) -> dict[str, pa.Array]:
    """Return a stage's columns with the types that it declared, so that every shard has the same schema."""
    columns = {}
    for column in stage.adds():
        array, misfits = conform(judgement.columns[column.name], named_column(column.name, column.type))
        if misfits:
            raise ShardmillError(
                f"the {stage.name} stage gave a wrong value: {misfits[min(misfits)]}. This is a bug in shardmill; "
                "please report it."
            )
        columns[column.name] = array
    return columns


def _check_fits(records: Records, documents: Documents, budget: Budget) -> None:
    if not len(documents):
        return
    sizes = documents.sizes
    longest = int(sizes.argmax())
    size = int(sizes[longest])
    check_room(budget, records.origins, longest, size=size, memory=CURATION_COPIES * size, purpose="judge")
