"""Hold documents to --max-length and --pack-overflow, and count them by length."""

from dataclasses import replace

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.format.columns import INPUT_IDS, LABELS, REJECTED
from shardmill.format.receipt import Counts
from shardmill.options.shape import ShapeKind
from shardmill.pipeline.ledger import length_histogram
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.pipeline.stages.pack import cut_to_fit
from shardmill.records.batch import Records
from shardmill.records.tokens import Tokens

NO_LIMIT = 2**31


class Lengths(StreamingStage):
    """The stage that truncates or rejects documents with too many tokens, and skips those with none.

    Of data with a loss mask, it also skips what has nothing to train on.
    """

    def applies(self) -> bool:
        return self.recipe.tokenizer is not None

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        limits = _Limits(self.recipe)
        tallies = context.ledger.tallies
        for records in batches:
            records, is_truncated, reasons = limits.apply(records)
            records = account.reject(records, reasons)
            assert records.tokens is not None
            tokens = records.tokens
            is_truncated = np.delete(is_truncated, list(reasons))
            tallies.truncated += int(np.count_nonzero(is_truncated))
            if tokens.mask is not None and (self.recipe.tokenized or limits.split_at):
                tokens = _without_untrained(tokens, limits.split_at or NO_LIMIT, tallies)
                records = replace(records, tokens=tokens)
            context.ledger.lengths += length_histogram(tokens.lengths)
            yield account.skip(records, tokens.lengths == 0)  # A tokenizer's normalizer may leave nothing of a text.


def _without_untrained(tokens: Tokens, row_length: int, tallies: Counts) -> Tokens:
    """Take out of each document the pieces with nothing to train on, of those that packing will cut it into.

    What is left is cut into the other pieces, just as they were. Doing this here keeps --max-tokens exact.
    """
    pieces, piece_counts = cut_to_fit(tokens, row_length)
    assert pieces.mask is not None
    trained_before = running_total(pieces.mask)
    # No model is trained on the first token of a piece, since nothing comes before it.
    is_kept = trained_before[pieces.edges[1:]] > trained_before[pieces.edges[:-1] + 1]
    # A plain text that was merged with conversations keeps all its pieces, as it does by itself.
    is_plain_text = np.diff(trained_before[tokens.edges]) == tokens.lengths
    is_kept |= np.repeat(is_plain_text, piece_counts)
    if is_kept.all():
        return tokens

    first_pieces = running_total(piece_counts)
    kept_counts = np.diff(running_total(is_kept)[first_pieces])
    tallies.nothing_to_train += int(np.count_nonzero((piece_counts > 0) & (kept_counts == 0)))
    tallies.untrained_pieces += int((piece_counts - kept_counts)[kept_counts > 0].sum())
    tallies.divided += int(np.count_nonzero((piece_counts > 1) & (kept_counts == 1)))  # `Pack` counts the others.
    kept = pieces[np.flatnonzero(is_kept)]
    return replace(kept, edges=kept.edges[running_total(kept_counts)])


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
        self.split_at = options.pack if overflow == "split" else None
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
        if tokens.mask is not None and is_truncated.any():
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
