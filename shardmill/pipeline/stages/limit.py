"""Stop before the first training document that would pass the shard's share of --max-tokens."""

import numpy as np

from shardmill.format.splits import is_training
from shardmill.pipeline.ledger import Ledger, length_histogram
from shardmill.pipeline.overrun import Overrun
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import Records


class Limit(StreamingStage):
    """All training splits count together. Held-out records always pass, and don't count."""

    def applies(self) -> bool:
        return self.recipe.encode.max_tokens is not None

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        if context.token_limit is None:
            for records in batches:
                _count_if_held_out(records, context.ledger)
                yield records
            return
        ledger = context.ledger
        tokens_left = context.token_limit
        ledger.is_cut_short = tokens_left == 0
        overrun = Overrun(ledger, is_reached=tokens_left == 0)
        ledger.watcher = overrun
        for records in batches:
            _count_if_held_out(records, ledger)
            if not is_training(records.split):
                yield records
                continue
            running_total = records.token_edges[1:]
            if running_total[-1] >= tokens_left and not overrun.is_reached:
                overrun.reach(records.origins, row=int(np.searchsorted(running_total, tokens_left)))
            is_over = running_total > tokens_left
            ledger.is_cut_short = bool(is_over.any())  # From here on, `Read` passes over training records.
            tokens_left -= int(running_total[-1])
            assert records.tokens is not None
            ledger.lengths -= length_histogram(records.tokens.lengths[is_over])
            yield account.drop(records, is_over)
            if ledger.is_cut_short and not context.may_have_held_out:
                break
        overrun.finish()


def _count_if_held_out(records: Records, ledger: Ledger) -> None:
    if not is_training(records.split):
        ledger.held_out_tokens += int(records.token_edges[-1])
