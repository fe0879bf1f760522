"""Hold documents to --max-length and --pack-overflow, and count them by length."""

from dataclasses import replace

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.format.columns import INPUT_IDS, LABELS, REJECTED
from shardmill.options import is_chat
from shardmill.pipeline.ledger import LENGTH_BINS
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.records.tokens import Tokens


class Lengths(Stage):
    def applies(self) -> bool:
        return self.recipe.tokenizer is not None

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        options, overflow = self.recipe.encode, self.recipe.encode.pack_overflow
        if overflow == "auto":
            overflow = "reject" if self.recipe.has_mask else "split"
        most = min(options.max_length or 2**31, options.pack if options.pack and overflow == "truncate" else 2**31)
        stays_open = is_chat(options) or options.chosen_column
        closing = len(self.recipe.tokenizer.suffix) if self.recipe.tokenizer and not stays_open else 0
        for records in batches:
            assert records.tokens is not None
            reasons: dict[int, str] = {}
            tokens, truncated = _cut(records.tokens, most, closing, reasons)
            others, lengths = {}, tokens.lengths
            for name, other in records.others.items():
                limit = (options.max_target_length or 2**31) if name == LABELS else most
                others[name], is_cut = _cut(other, limit, closing, reasons)
                truncated |= is_cut
            for row in np.flatnonzero(truncated).tolist() if options.chosen_column else ():
                if np.array_equal(tokens.document(row), others[REJECTED + INPUT_IDS].document(row)):
                    reasons.setdefault(row, f"cutting it to {most:,} tokens leaves the sides equal; see --max-length")
            if options.pack and overflow == "reject":
                for row in np.flatnonzero(lengths > options.pack).tolist():
                    reasons[row] = f"{lengths[row]:,} tokens don't fit --pack {options.pack}; see --pack-overflow"
            records = account.reject(replace(records, tokens=tokens, others=others), reasons)
            truncated, lengths = np.delete(truncated, list(reasons)), np.delete(lengths, list(reasons))
            context.ledger.tallies.truncated += int(np.count_nonzero(truncated))
            context.ledger.lengths += np.bincount(np.frexp(lengths[lengths > 0])[1] - 1, minlength=LENGTH_BINS)
            yield account.skip(records, lengths == 0)  # a normalizer may leave nothing of a text


def _cut(whole: Tokens, most: int, closing: int, reasons: dict[int, str]) -> tuple[Tokens, Array]:
    """The tokens, and which documents were cut. One that has nothing left to train on gets a reason."""
    truncated, tokens = whole.lengths > most, whole.truncated(most, closing)
    if tokens.mask is not None:
        trained = np.diff(running_total(tokens.mask)[tokens.edges])
        for row in np.flatnonzero(truncated & (trained <= closing)).tolist():
            reasons[row] = f"cutting it to {most:,} tokens leaves nothing to train on; see --max-length"
    return tokens, truncated
