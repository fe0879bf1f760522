"""Send each training record to the split that --split-by names for it.

That takes two stages. `NameSplits` comes early, so that a record with a bad value is rejected before it counts towards
any limit. `SplitBy` comes late, so that the stages between them see the records in their sources' order.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from shardmill.common.text import MIB, size_flag
from shardmill.errors import UsageError
from shardmill.format.splits import is_training
from shardmill.options.budget import Budget
from shardmill.options.score_rule import score_rules
from shardmill.options.split_rule import MOST_SPLITS, SplitRule, parse_split_rule, too_many_splits
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import NEW_SPLIT, as_list
from shardmill.sources.columns import ColumnRequest, match_name

# Each split that a shard has met holds a part of an upload, a row group, and with --pack a pool of documents.
_UPLOAD_MEMORY = 6 * MIB
_TOKEN_GROUP_MEMORY = 2 * MIB
_OTHER_GROUP_MEMORY = 5 * MIB
_POOL_MEMORY = 3 * MIB
_SHARE_OF_ROOM = 2  # They get half of a worker's room, since they are held beside the tokenizer's caches.


class _SplitByStage(StreamingStage):
    def applies(self) -> bool:
        return bool(self.recipe.read.split_by)

    @property
    def _rule(self) -> SplitRule:
        return parse_split_rule(self.recipe.read.split_by or "")

    @property
    def _is_by_score(self) -> bool:
        return any(score.name == self._rule.column for score in score_rules(self.recipe.curate.score))


class NameSplits(_SplitByStage):
    """The stage that notes each training record's new split among its inputs."""

    def applies(self) -> bool:
        return super().applies() and not self._is_by_score

    def check_options(self) -> None:
        if match_name(self._rule.column, self.recipe.shape.texts.values()):
            raise UsageError(f"--split-by {self._rule.column} names the text itself. Name a column such as its topic.")

    def needs(self) -> list[ColumnRequest]:
        return [ColumnRequest(self._rule.column, "--split-by", must_be_seen=True)]

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        rule = self._rule
        for records in batches:
            if not is_training(records.split):
                yield records
                continue
            splits = []
            reasons = {}
            for row, value in enumerate(as_list(records.inputs[rule.column])):
                try:
                    splits.append(rule.split_of(value))
                except ValueError as error:
                    reasons[row] = str(error)
            records = account.reject(records, reasons)
            yield replace(records, inputs=records.inputs | {NEW_SPLIT: splits})


class NameSplitsByScore(NameSplits):
    """It takes the place of `NameSplits` where the column is a --score, which exists only after curation."""

    def applies(self) -> bool:
        return bool(self.recipe.read.split_by) and self._is_by_score

    def needs(self) -> list[ColumnRequest]:
        return []


class SplitBy(_SplitByStage):
    """The stage that divides each batch of training records by the splits that `NameSplits` has noted."""

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        met: set[str] = set()
        for records in batches:
            if not is_training(records.split):
                yield records
                continue
            rows_by_split = defaultdict(list)
            for row, split in enumerate(records.inputs[NEW_SPLIT]):
                rows_by_split[split].append(row)
            met.update(rows_by_split)
            self._check_count(len(met), context.budget)
            for split, rows in rows_by_split.items():
                yield replace(records[np.array(rows)], split=split)

    def _check_count(self, splits: int, budget: Budget) -> None:
        if splits > MOST_SPLITS:
            raise too_many_splits(self._rule.column)
        each = _UPLOAD_MEMORY + (_OTHER_GROUP_MEMORY if self.recipe.kept else _TOKEN_GROUP_MEMORY)
        if self.recipe.encode.pack:
            each += _POOL_MEMORY
        if not budget.has_room(_SHARE_OF_ROOM * each * splits):
            enough = size_flag(budget.needed(_SHARE_OF_ROOM * each * splits))
            for_most = size_flag(budget.needed(_SHARE_OF_ROOM * each * MOST_SPLITS))
            raise UsageError(
                f"--split-by has met {splits} values in one shard, and a worker writes a file for each. Pass "
                f"--worker-memory {enough} or more: {for_most} holds all {MOST_SPLITS} that it allows."
            )
