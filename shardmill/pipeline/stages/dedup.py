"""Drop the documents that repeat an earlier one. The context's matcher knows which those are: see `dedup/`."""

from collections import Counter

import numpy as np

from shardmill.dedup.keys import EXACT, KINDS, Rank
from shardmill.dedup.matchers import Candidates
from shardmill.format.arrays import Array
from shardmill.format.splits import is_training
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.identify import is_for_validation
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Context
from shardmill.pipeline.stages.mask_pii import MaskPii
from shardmill.records.batch import Records


class Dedup(CurationStage):
    """The reason for a drop is whether the copy is exact or near."""

    reasons = KINDS
    advice = "Check that the text column is the right one."

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.uses_compiler = recipe.curate.dedup == "near"
        self.flag = "--dedup"

    def applies(self) -> bool:
        return self.recipe.curate.dedup != "none"

    def judge(self, batch: Batch, context: Context) -> Judgement:
        assert context.matcher
        candidates = Candidates(
            documents=batch.documents,
            records=batch.records,
            ranks=self._ranks(batch.records),
            first=batch.first,
            verdicts=batch.verdicts,
            edited_sizes=batch.edited_sizes,
        )
        return Judgement(context.matcher.match(candidates))

    def meaning(self, reason: str) -> str:
        if reason == EXACT:
            return "An earlier document has the same text."
        return "An earlier document shares about 77% or more of its runs of 5 words."

    def _ranks(self, records: Records) -> Array:
        if not is_training(records.split):
            return np.full(len(records), Rank.HELD_OUT)
        if self.recipe.read.validation_fraction:
            if self.recipe.curate.mask_pii:  # A record's split follows from its text as it is stored.
                records = MaskPii(self.recipe).masked(records, Counter())
            return np.where(is_for_validation(self.recipe, records), Rank.MOVED_TO_VALIDATION, Rank.TRAINING)
        return np.full(len(records), Rank.TRAINING)
