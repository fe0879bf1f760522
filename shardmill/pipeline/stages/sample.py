"""Keep a share of the records, by a hash of each one's text."""

import xxhash

from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.pipeline.stages.split import content_hashes


class Sample(Stage):
    def applies(self) -> bool:
        return self.recipe.read.sample is not None

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        # Never the seed of --validation-fraction, or a small sample would all be held out.
        seed = xxhash.xxh3_64_intdigest(f"sample {self.recipe.read.seed}".encode())
        for records in batches:
            draws = (content_hashes(self.recipe, records, seed) >> 11) / 2**53
            yield account.drop(records, draws >= (self.recipe.read.sample or 1))
