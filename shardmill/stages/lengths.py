"""Hold documents to --max-length and --pack-overflow, and count them by length."""

from dataclasses import replace

import numpy as np

from shardmill.config import is_chat
from shardmill.format.arrays import running_total
from shardmill.ledger import LENGTH_BINS
from shardmill.stages.stage import Account, Batches, Context, Stage


class Lengths(Stage):
    def applies(self) -> bool:
        return self.recipe.tokenizer is not None

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        options, overflow = self.recipe.encode, self.recipe.encode.pack_overflow
        if overflow == "auto":
            overflow = "reject" if self.recipe.has_mask else "split"
        most = min(options.max_length or 2**31, options.pack if options.pack and overflow == "truncate" else 2**31)
        closing = len(self.recipe.tokenizer.suffix) if self.recipe.tokenizer and not is_chat(options) else 0
        for records in batches:
            assert records.tokens is not None
            truncated, tokens = records.tokens.lengths > most, records.tokens.truncated(most, closing)
            lengths, reasons = tokens.lengths, {}
            if tokens.mask is not None:
                trained = np.diff(running_total(tokens.mask)[tokens.edges])
                for row in np.flatnonzero(truncated & (trained <= closing)).tolist():
                    reasons[row] = f"cutting it to {most:,} tokens leaves nothing to train on"
            if options.pack and overflow == "reject":
                for row in np.flatnonzero(lengths > options.pack).tolist():
                    reasons[row] = f"{lengths[row]:,} tokens don't fit --pack {options.pack}; see --pack-overflow"
            records = account.reject(replace(records, tokens=tokens), reasons)
            truncated, lengths = np.delete(truncated, list(reasons)), np.delete(lengths, list(reasons))
            context.ledger.tallies.truncated += int(np.count_nonzero(truncated))
            context.ledger.lengths += np.bincount(np.frexp(lengths[lengths > 0])[1] - 1, minlength=LENGTH_BINS)
            yield account.skip(records, lengths == 0)  # a normalizer may leave nothing of a text
