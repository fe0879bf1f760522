"""Stop a build early if it is sure to fail on --max-rejected, or all but sure. Publishing has the last word."""

import math

from shardmill.format.receipt import Counts
from shardmill.tasks.plan.planner import Plan

_PLAIN_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_SHARDS_TO_JUDGE_BY = 3
_HOPELESS_SHARE = 0.9


def is_hopeless(counts: Counts, max_rejected: float) -> bool:
    """Return whether the records so far are all bad, and the user doesn't expect most records to be."""
    has_good_records = counts.tokens or counts.rows or counts.dropped
    are_nearly_all_rejected = counts.all_rejected > 0 and counts.rejected_share > _HOPELESS_SHARE
    expects_mostly_good = max_rejected < 0.5
    return expects_mostly_good and not has_good_records and are_nearly_all_rejected


class RejectForecast:
    """Adds up the receipts of one run as they come in, to tell whether the build will have too many rejects."""

    def __init__(self, plan: Plan) -> None:
        self._max_rejected = plan.job.write.max_rejected
        self._most_bytes = _most_record_bytes(plan)
        self.counts = Counts()
        self._shards = 0

    def add(self, counts: Counts) -> None:
        self.counts += counts
        self._shards += 1

    def will_fail(self, receipts_in_all: int) -> bool:
        """Return whether going on is of no use. `receipts_in_all` includes those that earlier runs left."""
        if self.counts.rejected_bytes > self._max_rejected * self._most_bytes:
            return True
        # A shard that an earlier run built may have good records, which these counts lack.
        has_seen_all_receipts = self._shards == receipts_in_all
        is_enough = self._shards >= _SHARDS_TO_JUDGE_BY
        return has_seen_all_receipts and is_enough and is_hopeless(self.counts, self._max_rejected)


def _most_record_bytes(plan: Plan) -> float:
    """Return the most bytes that the records can come to. Only of plain text is that known before it is read."""
    is_plain = all(file.name.endswith(_PLAIN_SUFFIXES) for file in plan.listing.files)
    if not is_plain or plan.job.encode.max_tokens:
        return math.inf
    return 3 * plan.source_bytes  # Text in another encoding may treble as UTF-8.
