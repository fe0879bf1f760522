"""Hold documents to --max-length and --pack-overflow, and count them by length."""

from dataclasses import replace

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.format.columns import INPUT_IDS, LABELS, REJECTED
from shardmill.options.shape import ShapeKind
from shardmill.pipeline.ledger import length_histogram
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import Records
from shardmill.records.tokens import Tokens

NO_LIMIT = 2**31


class Lengths(StreamingStage):
    """The stage that truncates or rejects documents with too many tokens, and skips those with none."""

    def applies(self) -> bool:
        return self.recipe.tokenizer is not None

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        limits = _Limits(self.recipe)
        for records in batches:
            records, is_truncated, reasons = limits.apply(records)
            assert records.tokens is not None
            lengths = records.tokens.lengths
            records = account.reject(records, reasons)
            is_truncated = np.delete(is_truncated, list(reasons))
            lengths = np.delete(lengths, list(reasons))
            context.ledger.tallies.truncated += int(np.count_nonzero(is_truncated))
            context.ledger.lengths += length_histogram(lengths)
            yield account.skip(records, lengths == 0)  # A tokenizer's normalizer may leave nothing of a text.


class _Limits:
    """The most tokens that a recipe allows a document, and what becomes of a longer one."""

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.tokenizer
        options = recipe.encode
        overflow = options.pack_overflow
        if overflow == "auto":
            overflow = "reject" if recipe.has_mask else "split"
        self._truncate_at = options.max_length or NO_LIMIT
        if options.pack and overflow == "truncate":
            self._truncate_at = min(self._truncate_at, options.pack)
        self._truncate_targets_at = options.max_target_length or NO_LIMIT
        self._reject_over = options.pack if overflow == "reject" else None
        # So many tokens at a document's end, such as the end token, stay when it is truncated.
        self._closing_tokens = len(recipe.tokenizer.suffix) if recipe.shape.keeps_closing_tokens else 0
        self._is_preference = recipe.shape.kind is ShapeKind.PREFERENCE

    def apply(self, records: Records) -> tuple[Records, Array, dict[int, str]]:
        """Return the records as they are cut, whether each was cut, and the reason for each that must be rejected."""
        assert records.tokens is not None
        reasons: dict[int, str] = {}
        tokens, is_truncated = self._truncate(records.tokens, self._truncate_at, reasons)
        others = {}  # These are a record's further sequences, such as a target or a rejected answer.
        for name, other in records.others.items():
            limit = self._truncate_targets_at if name == LABELS else self._truncate_at
            others[name], is_other_truncated = self._truncate(other, limit, reasons)
            is_truncated |= is_other_truncated
        if self._is_preference:
            reasons = self._equal_sides(tokens, others[REJECTED + INPUT_IDS], is_truncated) | reasons
        reasons |= self._too_long_to_pack(tokens)
        return replace(records, tokens=tokens, others=others), is_truncated, reasons

    def _truncate(self, whole: Tokens, limit: int, reasons: dict[int, str]) -> tuple[Tokens, Array]:
        """Return the tokens, and whether each document was cut. One with nothing left to train on gets a reason."""
        is_truncated = whole.lengths > limit
        tokens = whole.truncated(limit, self._closing_tokens)
        if tokens.mask is not None:
            trained_tokens = np.diff(running_total(tokens.mask)[tokens.edges])
            for row in np.flatnonzero(is_truncated & (trained_tokens <= self._closing_tokens)).tolist():
                reasons[row] = f"cutting it to {limit:,} tokens leaves nothing to train on; see --max-length"
        return tokens, is_truncated

    def _equal_sides(self, chosen: Tokens, rejected: Tokens, is_truncated: Array) -> dict[int, str]:
        """Return a reason for each truncated preference record whose two sides no longer differ."""
        reason = f"cutting it to {self._truncate_at:,} tokens leaves the sides equal; see --max-length"
        rows = np.flatnonzero(is_truncated).tolist()
        return {row: reason for row in rows if np.array_equal(chosen.document(row), rejected.document(row))}

    def _too_long_to_pack(self, tokens: Tokens) -> dict[int, str]:
        if self._reject_over is None:
            return {}
        lengths = tokens.lengths
        rows = np.flatnonzero(lengths > self._reject_over).tolist()
        return {
            row: f"{lengths[row]:,} tokens don't fit --pack {self._reject_over}; see --pack-overflow" for row in rows
        }
