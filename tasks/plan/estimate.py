"""Estimate a build's rows, tokens and stored size, from the first records of a few shards."""

import math
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import MIB
from shardmill.format.writer import parquet_options
from shardmill.pipeline.curation_pass import CurationPass
from shardmill.pipeline.ledger import Ledger
from shardmill.pipeline.planning import with_columns
from shardmill.records.batch import Records
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.plan.trial import Enough, run_trial, sample_matcher

_SHARDS_SAMPLED = 8
_STORED_BYTES_SAMPLED = MIB  # of each
_MOST_RECORD_BYTES = 32 * MIB  # A file may be very well compressed.
_MOST_ROW_BYTES = 64 * MIB  # A transform's output may be vast.


@dataclass(frozen=True)
class Estimate:
    """What a whole build is expected to come to. `size` is in stored bytes."""

    rows: int
    tokens: int
    size: int

    def scaled(self, factor: float) -> "Estimate":
        return Estimate(round(self.rows * factor), round(self.tokens * factor), round(self.size * factor))


def estimate(plan: Plan) -> Estimate:
    # A trial can start only where a file does.
    candidates = [shard for shard in plan.shards if shard.ranges[0].start == 0 and shard.size]
    step = max(math.ceil(len(candidates) / _SHARDS_SAMPLED), 1)
    chosen = candidates[::step]
    options = plan.recipe.encode
    # Packing would hold rows back for longer than a trial lasts.
    unpacked = with_columns(replace(plan.recipe, encode=options.model_copy(update={"pack": None})))
    estimates = [_ShardTrial(replace(plan, recipe=unpacked), shard).extrapolate() for shard in chosen]

    total = Estimate(
        rows=sum(one.rows for one in estimates),
        tokens=sum(one.tokens for one in estimates),
        size=sum(one.size for one in estimates),
    )
    covered_bytes = sum(span.file.size for shard in chosen for span in shard.ranges)
    total = total.scaled(plan.source_bytes / max(covered_bytes, 1))
    if options.max_tokens and total.tokens > options.max_tokens:
        total = total.scaled(options.max_tokens / total.tokens)
    if options.pack:
        total = replace(total, rows=math.ceil(total.tokens / options.pack))
    return total


class _ShardTrial:
    """Makes the first rows of one shard, and notes how many of its stored bytes they took."""

    def __init__(self, plan: Plan, shard: Shard) -> None:
        self._plan = plan
        self._files = [span.file for span in shard.ranges]
        self._ledger = Ledger(on_reject=lambda reject: self._check_wanted())
        self._batches: list[pa.RecordBatch] = []
        self._row_bytes = 0
        self._bytes_used = 0

    def extrapolate(self) -> Estimate:
        """Return the estimate for the whole of the shard's files, also if the shard is only a range of one."""
        plan = self._plan
        is_complete = run_trial(plan, self._files, self._ledger, matcher=sample_matcher(plan), write=self._add_rows)
        if not self._batches:
            return Estimate(rows=0, tokens=0, size=0)
        table = pa.Table.from_batches(self._batches)
        parquet = pa.MockOutputStream()
        pq.write_table(table, parquet, **parquet_options(table.schema, plan.recipe.parquet_encoding))
        tokens = sum(len(batch[name].flatten()) for batch in self._batches for name in plan.recipe.id_columns)
        made = Estimate(rows=table.num_rows, tokens=tokens, size=parquet.size())
        if is_complete:
            return made
        curation = self._ledger.accounts.get(CurationPass.name)
        if curation and curation.passed:  # With a slow model, it has judged only some of the records that it was given.
            made = made.scaled(curation.received / (curation.passed + curation.dropped + curation.rejected))
        return made.scaled(sum(file.size for file in self._files) / max(self._bytes_used, 1))

    def _add_rows(self, batch: pa.RecordBatch, _: Records) -> None:
        self._check_wanted()
        self._batches.append(batch)
        self._row_bytes += batch.nbytes
        if self._row_bytes > _MOST_ROW_BYTES:
            self._bytes_used = min(self._bytes_used, self._ledger.tallies.read_bytes)
            raise Enough

    def _check_wanted(self) -> None:
        # Only when more bytes are fetched are those before them sure to have given all their rows.
        has_fetched_more = self._ledger.source_bytes > self._bytes_used
        if has_fetched_more and self._bytes_used >= _STORED_BYTES_SAMPLED:
            raise Enough
        if self._ledger.tallies.read_bytes > _MOST_RECORD_BYTES:
            raise Enough
        self._bytes_used = self._ledger.source_bytes
