"""Give again the judgements that a scan has stored, so that a build with --dedup does little work twice.

A document's *verdict* is 0 if the stages before deduplication kept it. Otherwise it holds the number of the stage that
dropped the document, above the number of the reason.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.dedup.matchers import Recalled
from shardmill.format.arrays import Array, from_numpy
from shardmill.format.fates import Fate
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.drop_log import DropLog
from shardmill.pipeline.stage import Context

_REASON_BITS = 12
MOST_REASONS = 2**_REASON_BITS - 1


def verdicts_of(reasons: Array, stage_number: int) -> Array:
    return np.where(reasons > 0, (stage_number << _REASON_BITS) | reasons, 0)


class Replay:
    """Follows one shard. `recalled` is what the scan has stored of the batch in hand, or None if there was no scan."""

    def __init__(self, stages_up_to_dedup: list[CurationStage], log: DropLog) -> None:
        self._stages = stages_up_to_dedup
        self._log = log
        self._needs_text = np.zeros(0, np.bool_)
        self.recalled: Recalled | None = None

    def start_batch(self, recalled: Recalled | None) -> None:
        """Work out whose texts are needed: those that stay, and those that may be stored as examples."""
        self.recalled = recalled
        if recalled is None:
            return
        verdicts = recalled.verdicts | verdicts_of(recalled.duplicates, stage_number=len(self._stages) - 1)
        self._needs_text = verdicts == 0
        for verdict in np.unique(verdicts[verdicts > 0]).tolist():
            stage_number, reason_number = divmod(verdict, 1 << _REASON_BITS)
            stage = self._stages[stage_number]
            rows = np.flatnonzero(verdicts == verdict)
            needed = self._log.needs_texts(Fate(stage.name, stage.reasons[reason_number - 1]), len(rows))
            self._needs_text[rows[needed]] = True

    def judge(self, stage: CurationStage, number: int, batch: Batch, context: Context) -> Judgement:
        """Return a stage's judgement. Of the texts that it edits, those that aren't needed come back as null."""
        assert self.recalled
        rows = batch.documents.rows
        stage_numbers, all_reasons = np.divmod(self.recalled.verdicts[rows], 1 << _REASON_BITS)
        reasons = np.where(stage_numbers == number, all_reasons, 0)
        if stage.computes():
            return replace(stage.judge(batch, context), reasons=reasons)
        if not stage.edits:
            return Judgement(reasons)
        is_needed = self._needs_text[rows] & (reasons == 0)
        edited = stage.judge(batch.where(is_needed), context).texts
        places = np.where(is_needed, np.cumsum(is_needed) - 1, is_needed.sum())
        return Judgement(reasons, texts=pa.concat_arrays([edited, pa.nulls(1, pa.string())]).take(from_numpy(places)))
