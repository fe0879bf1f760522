"""Run a recipe's stages of curation in one pass, so that each record is turned into a document only once.

With --dedup a shard is read twice. The scan stores what the stages before deduplication made of each document, and the
build gives those stages' judgements again through `replay.py`.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.curate.documents import Documents, read_documents
from shardmill.errors import ShardmillError
from shardmill.options.shape import ColumnRole
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.funnel_counter import count_judgement
from shardmill.pipeline.long_documents import check_room_to_judge
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.replay import Replay, verdicts_of
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.pipeline.stages.dedup import Dedup
from shardmill.records.batch import Records
from shardmill.sources.columns import ColumnRequest, match_name
from shardmill.sources.types import conform, named_column

_SMALL_BATCH = 16


class CurationPass(StreamingStage):
    """Stands in the row of streaming stages for all stages of curation."""

    name = "curate"

    def __init__(self, recipe: Recipe, stages: list[CurationStage]) -> None:
        super().__init__(recipe)
        self._stages = stages
        self._before_dedup = next((n for n, stage in enumerate(stages) if isinstance(stage, Dedup)), 0)
        # Of those stages, these edit the texts. Each has a column of `Batch.edited_sizes`.
        self._editing = [stage for stage in stages[: self._before_dedup] if stage.edits]
        self._columns = self._document_columns()

    def needs(self) -> list[ColumnRequest]:
        return list(self._columns.values())

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        replay = Replay(self._stages[: self._before_dedup + 1], context.drop_log)
        if context.sampling and any(stage.most_in_sample() for stage in self._stages):
            batches = _in_small_batches(batches, context)
        first = 0
        for records in batches:
            documents, bad_conversations = self._read(records)
            records = account.reject(records, bad_conversations)
            batch = Batch.of(records, documents, first=first, edits=len(self._editing))
            first += len(records)
            replay.start_batch(context.matcher.recall(documents, edits=len(self._editing)) if context.matcher else None)
            for number in range(len(self._stages)):
                batch = self._apply(number, batch, replay, account, context)
            context.drop_log.note_kept(batch.records)
            yield batch.records
        if context.matcher:
            context.matcher.finish()

    def _document_columns(self) -> dict[ColumnRole, ColumnRequest]:
        """Return the columns that make up a document.

        Where all columns are stored, a file with a column that the first records lack is refused, since the column
        would be lost. To ask for such a column here would let it pass. So an optional one is read only if it is kept.
        """
        if not any(stage.reads_texts for stage in self._stages):
            is_at_hand = self.recipe.encodes_text and self.recipe.shape.is_single_text
            return self.recipe.shape_columns if is_at_hand else {}
        columns = self.recipe.shape_columns
        if not self.recipe.keeps_all:
            return columns
        kept = self.recipe.kept_names
        return {role: c for role, c in columns.items() if c.need != "none" or match_name(c.name, kept)}

    def _read(self, records: Records) -> tuple[Documents, dict[int, str]]:
        if self._columns:
            inputs = {role: records.inputs[column.name] for role, column in self._columns.items()}
            return read_documents(inputs, is_chat=self.recipe.shape.is_chat)
        # No stage needs a text. If one is stored, it still serves the funnel and the examples.
        name = match_name(self.recipe.read.text_column, records.columns)
        has_text = name is not None and records.columns[name].type == pa.string()
        return Documents.of_texts(
            records.columns[name] if name and has_text else pa.nulls(len(records), pa.string())
        ), {}

    def _apply(self, number: int, batch: Batch, replay: Replay, account: Account, context: Context) -> Batch:
        """Take a batch through one stage, and return what is left of it."""
        stage = self._stages[number]
        is_before_dedup = number < self._before_dedup
        if stage.uses_compiler:
            check_room_to_judge(context.budget, batch.records.origins, batch.documents.sizes)
        if is_before_dedup and replay.recalled:
            judgement = replay.judge(stage, number, batch, context)
        else:
            judgement = stage.judge(batch, context)
        reasons = np.asarray(judgement.reasons, np.uint16)
        changed = self._with_changes(batch, stage, judgement)

        rows = batch.documents.rows
        if is_before_dedup:
            batch.verdicts[rows] = verdicts_of(reasons, stage_number=number)
        if stage in self._editing:
            edit = self._editing.index(stage)
            if replay.recalled:  # It has edited only some of the texts.
                sizes = replay.recalled.edited_sizes[rows, edit]
                changed = replace(changed, documents=replace(changed.documents, sizes=sizes))
            batch.edited_sizes[rows, edit] = changed.documents.sizes

        count_judgement(stage, judgement, context, before=batch, after=changed.documents)
        records = account.drop(changed.records, reasons > 0)
        return replace(batch, records=records, documents=changed.documents.where(reasons == 0))

    def _with_changes(self, batch: Batch, stage: CurationStage, judgement: Judgement) -> Batch:
        """Return the batch with the columns that a stage has computed, and with the texts as it has edited them."""
        records = batch.records if judgement.records is None else judgement.records
        if computed := _computed_columns(stage, judgement):
            stored = {column.name: computed[column.name] for column in stage.adds()}
            records = replace(records, columns=records.columns | stored, inputs=records.inputs | computed)
        if judgement.texts is not None:
            name = self.recipe.read.text_column
            records = replace(records, inputs=records.inputs | {name: judgement.texts})
            if stored_name := match_name(name, records.columns):
                records = replace(records, columns=records.columns | {stored_name: judgement.texts})
        if judgement.texts is None and judgement.records is None:
            return replace(batch, records=records)
        documents, _ = self._read(records)
        return replace(batch, records=records, documents=replace(documents, rows=batch.documents.rows))


def _computed_columns(stage: CurationStage, judgement: Judgement) -> dict[str, pa.Array]:
    """Return a stage's columns with the types that it declared, so that every shard has the same schema."""
    columns = {}
    for column in stage.computes():
        array, misfits = conform(judgement.columns[column.name], named_column(column.name, column.type))
        if misfits:
            raise ShardmillError(
                f"the {stage.name} stage gave a wrong value: {misfits[min(misfits)]}. This is a bug in shardmill; "
                "please report it."
            )
        columns[column.name] = array
    return columns


def _in_small_batches(batches: Batches, context: Context) -> Batches:
    """Cut batches up, and report progress between the pieces, so that a preview can end after a few documents."""
    for records in batches:
        for start in range(0, len(records), _SMALL_BATCH):
            yield records[start : start + _SMALL_BATCH]
            context.on_progress()
