"""Move a share of the training records to the validation split, by a hash of each one's text."""

from dataclasses import replace
from typing import Any

from shardmill.format.splits import VALIDATION, is_training
from shardmill.pipeline.draws import validation_draw
from shardmill.pipeline.identify import identifying_inputs, is_for_validation
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.sources.columns import ColumnRequest


class Split(StreamingStage):
    """The stage of --validation-fraction. Records that are already held out stay where they are."""

    def applies(self) -> bool:
        return self.recipe.read.validation_fraction > 0

    def needs(self) -> list[ColumnRequest]:
        return identifying_inputs(self.recipe)

    def key(self) -> dict[str, Any]:
        return validation_draw(self.recipe).key()

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        for records in batches:
            if not is_training(records.split):
                yield records
                continue
            is_moved = is_for_validation(self.recipe, records)
            yield records.where(~is_moved)
            yield replace(records.where(is_moved), split=VALIDATION)
