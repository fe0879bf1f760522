"""The step that builds a plan's shards, and its forms that only scan them or stop at --max-tokens."""

import math
import secrets
import shlex

import msgspec

from shardmill.common.text import format_size, inert, plural, size_flag
from shardmill.errors import DiskFullError, ShardmillError, SourceError, WorkerDied
from shardmill.format.lease import Lease
from shardmill.format.receipt import Counts, Receipt, Receipts
from shardmill.format.rejects import is_hopeless, read_rejects, too_many_rejects
from shardmill.storage import Location
from shardmill.tasks.build.disk_space import disk_space_warning
from shardmill.tasks.build.receipts import REVISION, find_receipts, whole_receipt
from shardmill.tasks.build.shard import BuildShard
from shardmill.tasks.plan.planner import Plan, cut_csv_shards
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.run.executor import Requirements, Work
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Step

_USUAL_TOKENS_PER_BYTE = 0.2
_FIRST_SHARDS = 3
_PLAIN = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")


class BuildShards(Step[Shard, Receipt]):
    name, progress_name = "build-shard", "Source bytes read"
    verb = "build"
    receipts: Receipts

    def __init__(self, plan: Plan, lease: Lease, reporter: Reporter) -> None:
        firsts = [Location(files[0].url, plan.job.source_options) for files in plan.listing.sources[:8] if files]
        probe = plan.output / f"leases/probe-{secrets.token_hex(6)}.json"
        super().__init__(
            plan.shards, Requirements([*firsts, plan.output / lease.path], probe, plan.budget.needed()), reporter
        )
        self._plan, self._repair = plan, plan.job.write.repair
        if plan.recipe.transform and not plan.job.run.scheduler:
            self.most_deaths = 2  # Local workers die of memory, and a retry can't shrink a transform's batches.
        self._counts, self._ended, self._weight = Counts(), 0, sum(shard.weight for shard in plan.shards)
        # Only of plain text is the size of the records known beforehand. Another encoding may treble it.
        is_plain = all(file.name.endswith(_PLAIN) for file in plan.listing.files) and not plan.job.encode.max_tokens
        self._most_bytes = 3 * plan.source_bytes if is_plain else math.inf

    def find_receipts(self) -> Receipts:
        """A repair sends every shard to a worker, which checks its files first."""
        keys = [shard.key for shard in self.units]
        return Receipts() if self._repair else find_receipts(self._plan.output, keys, self._plan.bundle)

    def prepare(self) -> list[Shard]:
        return self._ready(self.missing)

    def _ready(self, missing: list[Shard]) -> list[Shard]:
        plan = self._plan
        self.reporter.note(
            f"{plural(len(plan.listing.files), 'file')}, {format_size(plan.source_bytes)}, in "
            f"{plural(len(plan.shards), 'shard')}: {len(missing):,} to {'check' if self._repair else self.verb}."
        )
        if missing:
            for warning in filter(None, [*plan.warnings, disk_space_warning(plan, missing)]):
                self.reporter.warn(warning)
        # The heaviest go first, so that no worker is left with a long one at the end.
        return sorted(cut_csv_shards(plan, missing), key=lambda shard: -shard.weight)

    def check(self, receipt: Receipt) -> None:
        """Publishing has the last word on rejects. This stops a build that is sure to fail there, or all but sure."""
        counts = self._counts = self._counts + receipt.counts
        self._ended += 1
        limit, is_last = self._plan.job.write.max_rejected, len(self.receipts) >= len(self.units)
        is_sure = counts.rejected_bytes > limit * self._most_bytes
        is_all_bad = self._ended == len(self.receipts) >= _FIRST_SHARDS and is_hopeless(counts, limit)
        if (is_sure or is_all_bad) and not is_last:
            raise too_many_rejects(counts, limit, read_rejects(self._plan.output, self.receipts.values()), so_far=True)

    def work(self, unit: Shard) -> Work:
        plan, limit = self._plan, self._plan.job.write.max_rejected
        is_large_part = unit.weight > 2 * limit * self._weight  # if it is all bad, so much fails the build
        return BuildShard(
            unit, plan.recipe, plan.output, plan.job.source_options, self._repair, limit if is_large_part else 1
        )

    def final_receipts(self) -> Receipts:
        """In order, and up to date: a kept shard's files may have been moved, touched or added to since."""
        for shard in self.units:
            receipt = self.receipts[shard.key]
            if (receipt.sources, receipt.basis) != (shard.sources, shard.basis):
                self.receipts[shard.key] = msgspec.structs.replace(receipt, sources=shard.sources, basis=shard.basis)
        final = self.receipts.only(shard.key for shard in self.units)
        assert len(final) == len(self.units), "two shards have one key"
        return final

    def explain(self, failures: list[tuple[Shard, BaseException]]) -> BaseException:
        corrupt: dict[str, str] = {}
        lines: list[str] = []
        general: list[str] = []
        for shard, error in failures:
            if isinstance(error, SourceError):
                corrupt |= error.causes
            elif isinstance(error, WorkerDied):
                more = f" and the {len(shard.ranges) - 1:,} files after it" if len(shard.ranges) > 1 else ""
                memory = self._plan.budget.total
                smaller = ", or a lower --transform-batch-size" if self._plan.recipe.transform else ""
                lines.append(
                    f"workers kept dying on {shard.ranges[0].file.url}{more}. If they needed more than their "
                    f"{format_size(memory)} of memory, pass --worker-memory {size_flag(2 * memory)}{smaller}."
                )
            elif isinstance(error, DiskFullError) or not isinstance(error, ShardmillError):
                return error
            elif not general:  # the shards that were running beside it say much the same
                general = [str(error)]
        lines = general + lines
        if corrupt:
            lines.append(f"{plural(len(corrupt), 'source file')} can't be read:")
            lines += [f"  {inert(url)} {corrupt[url]}" for url in sorted(corrupt)]
            patterns = [*self._plan.job.read.exclude, *sorted(corrupt)]  # the flag replaces a job file's list
            flags = " ".join(f"--exclude {shlex.quote(pattern)}" for pattern in patterns)
            if len(corrupt) < len(self._plan.listing.files):
                lines.append(f"To publish without {'it' if len(corrupt) == 1 else 'them'}, pass: {flags}")
            else:
                lines.append("There is no other source file. Mend the above, or name other sources.")
        return ShardmillError("\n".join([*lines, "Nothing was published. Finished shards are kept for the next run."]))


class ScanShards(BuildShards):
    """All of them, even with --max-tokens, since a held-out document anywhere wins over one of train."""

    name, progress_name, verb = "scan-shard", "Source bytes scanned for duplicates", "scan for duplicates"

    def work(self, unit: Shard) -> Work:
        return super().work(msgspec.structs.replace(unit, token_limit=None))


class BuildFirstTokens(BuildShards):
    """Train is the longest run of documents from its start that fits --max-tokens, however the work is spread.

    Shards are built in order, and only as many at once as seem to be needed. The one in which the limit falls is
    known once all before it are done. It is then built again, up to the tokens that are left, and later ones go.
    """

    def __init__(self, plan: Plan, lease: Lease, reporter: Reporter) -> None:
        super().__init__(plan, lease, reporter)
        self._left = plan.job.encode.max_tokens or 0
        self._settled = 0  # the number of units, from the first, that are sure to be needed as they are
        self._tokens_per_byte = _USUAL_TOKENS_PER_BYTE * (plan.job.read.sample or 1)

    def prepare(self) -> list[Shard]:
        return self._ready(self.revise(set()))

    def revise(self, running: set[str]) -> list[Shard]:
        self._settle()
        wanted = [shard for shard in self.units[: self._settled] if shard.key not in self.receipts]
        expected = 0.0
        for shard in self.units[self._settled :]:
            if shard.token_limit is None or expected < self._left:
                receipt = self.receipts.get(shard.key)
                wanted += [] if receipt else [shard]
                if shard.key in self.failures or (receipt and receipt.is_cut_short):
                    expected = self._left
                elif shard.token_limit:
                    expected += receipt.counts.tokens if receipt else shard.weight * self._tokens_per_byte
        return [shard for shard in wanted if shard.key not in running and shard.key not in self.failures]

    def _settle(self) -> None:
        while self._settled < len(self.units):
            shard = self.units[self._settled]
            if shard.token_limit:
                last, receipt = shard.limited(self._left), self.receipts.get(shard.key)
                too_many = (
                    receipt.counts.tokens > self._left if receipt else last is not shard and self._was_built(last)
                )
                if too_many or (receipt and (receipt.is_cut_short or receipt.counts.tokens == self._left)):
                    held_out = [later for later in self.units[self._settled :] if later.token_limit is None]
                    self.units = [*self.units[: self._settled], last if too_many else shard, *held_out]
                    self._settled = len(self.units)
                    self._was_built(last)
                    return
                if receipt is None:
                    return
                self._left -= receipt.counts.tokens
                self._tokens_per_byte = (self._tokens_per_byte + receipt.counts.tokens / max(shard.weight, 1)) / 2
            self._settled += 1

    def _was_built(self, shard: Shard) -> bool:
        """The plan has no key for a limited shard, so its receipt wasn't looked for."""
        receipt = None if self._repair or shard.key in self.receipts else whole_receipt(self._plan.output, shard.key)
        if receipt and receipt.revision >= REVISION:
            self.receipts[shard.key] = receipt
        return shard.key in self.receipts
