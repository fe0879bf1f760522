"""Stop before the first training document that would pass the shard's share of --max-tokens."""

import numpy as np

from shardmill.format.splits import is_training
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage


class Limit(StreamingStage):
    """All training splits count together. Held-out records always pass, and don't count."""

    def applies(self) -> bool:
        return self.recipe.encode.max_tokens is not None

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        ledger = context.ledger
        tokens_left = context.token_limit
        ledger.is_cut_short = tokens_left == 0
        for records in batches:
            running_total = records.token_edges[1:]
            if not is_training(records.split):
                ledger.held_out_tokens += int(running_total[-1])
                yield records
            elif tokens_left is None:
                yield records
            elif ledger.is_cut_short:
                yield account.drop(records, np.ones(len(records), np.bool_))
            else:
                is_over = running_total > tokens_left
                ledger.is_cut_short = bool(is_over.any())  # From here on, `Read` passes over training records.
                tokens_left -= int(running_total[-1])
                yield account.drop(records, is_over)
            if ledger.is_cut_short and not context.may_have_held_out:
                return
