"""Keep the share of the records that --sample asks for, by a hash of each one's text."""

from typing import Any

from shardmill.pipeline.draws import sample_draw
from shardmill.pipeline.identify import identifying_inputs, record_hashes
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.sources.columns import ColumnRequest

_FLOAT_BITS = 53


class Sample(StreamingStage):
    """The stage of --sample. It keeps the same records however the sources are divided into shards."""

    def applies(self) -> bool:
        return self.recipe.read.sample is not None

    def needs(self) -> list[ColumnRequest]:
        return identifying_inputs(self.recipe)

    def key(self) -> dict[str, Any]:
        return sample_draw(self.recipe).key()

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        share = self.recipe.read.sample
        assert share is not None
        seed = sample_draw(self.recipe).seed
        for records in batches:
            hashes = record_hashes(self.recipe, records, seed)
            draws = (hashes >> (64 - _FLOAT_BITS)) / 2**_FLOAT_BITS  # from 0 up to 1
            yield account.drop(records, draws >= share)
