"""The step that builds a plan's shards."""

import secrets
from typing import Any

import msgspec

from shardmill.common.text import format_size, plural
from shardmill.format.lease import Lease
from shardmill.format.receipt import Receipt, Receipts
from shardmill.format.rejects import read_rejects
from shardmill.options.run import has_local_workers
from shardmill.pipeline.planning import package_versions
from shardmill.report.records import too_many_rejects
from shardmill.storage import Location
from shardmill.tasks.build.disk_space import disk_space_warning
from shardmill.tasks.build.early_stop import RejectForecast
from shardmill.tasks.build.failures import explain_failures
from shardmill.tasks.build.receipts import find_receipts
from shardmill.tasks.build.shard import BuildShard, ShardWork
from shardmill.tasks.plan.csv_cuts import with_csv_cuts
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.run.executor import Executor, Requirements
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Step
from shardmill.tasks.run.task import Work

_SOURCES_PROBED = 8
_LEAST_SHARE_WITH_LIMIT = 0.1


def worker_requirements(plan: Plan, lease: Lease) -> Requirements:
    """Return what shows that a worker sees the same sources and output as this process, and has enough memory."""
    sources = plan.listing.sources[:_SOURCES_PROBED]
    first_files = [Location(files[0].url, plan.job.source_options) for files in sources if files]
    return Requirements(
        reads=[*first_files, plan.output / lease.path],
        writes=plan.output / f"leases/probe-{secrets.token_hex(6)}.json",
        memory=plan.budget.needed(),
        packages=package_versions(plan.recipe),
    )


class BuildShards(Step[Shard, Receipt]):
    """Builds every shard of a plan that has no receipt."""

    name = "build-shard"
    progress_name = "Source bytes read"
    is_main_step = True
    verb = "build"
    work_class: type[ShardWork[Any]] = BuildShard
    receipts: Receipts

    def __init__(self, plan: Plan, requirements: Requirements, reporter: Reporter) -> None:
        super().__init__(plan.shards, requirements, reporter)
        self.plan = plan
        self.forecast = RejectForecast(plan)
        self._total_weight = sum(shard.weight for shard in plan.shards)
        if plan.recipe.transform and has_local_workers(plan.job.run):
            self.most_deaths = 2  # Local workers die of memory, and a retry can't shrink a transform's batches.

    def find_receipts(self) -> Receipts:
        plan = self.plan
        if plan.job.write.repair:  # Every shard goes to a worker, which checks its files first.
            return Receipts()
        return find_receipts(plan.output, plan.shards, plan.recipe, plan.bundle, plan.job.source_options)

    def first_wanted(self) -> list[Shard]:
        """Return the shards to start with, once the stored receipts are known. If there are none, all is done."""
        return self.missing

    def prepare(self) -> list[Shard]:
        wanted = self.first_wanted()
        self.reporter.note(self.describe_work(len(wanted)))
        if wanted:
            for warning in self.plan.warnings:
                self.reporter.warn(warning)
            if space_warning := disk_space_warning(self.plan, wanted):
                self.reporter.warn(space_warning)
        # The heaviest go first, so that no worker is left with a long one at the end.
        return sorted(wanted, key=lambda shard: -shard.weight)

    def make_ready(self, units: list[Shard], executor: Executor) -> list[Shard]:
        return with_csv_cuts(self.plan, units, self.requirements, executor, self.reporter)

    def describe_work(self, shards_wanted: int) -> str:
        plan = self.plan
        verb = "check" if plan.job.write.repair else self.verb
        sources = f"{plural(len(plan.listing.files), 'file')}, {format_size(plan.source_bytes)}"
        return f"{sources}, in {plural(len(plan.shards), 'shard')}: {shards_wanted:,} to {verb}."

    def work(self, unit: Shard) -> Work:
        max_rejected = self.plan.job.write.max_rejected
        would_fail_build_if_all_bad = unit.weight > 2 * max_rejected * self._total_weight
        return self.work_class(
            shard=unit,
            recipe=self.plan.recipe,
            root=self.plan.output,
            source_options=self.plan.job.source_options,
            repair=self.plan.job.write.repair,
            max_rejected=max_rejected if would_fail_build_if_all_bad else 1,
            share_of_build=self._share_of_build(unit),
        )

    def _share_of_build(self, shard: Shard) -> float:
        share = shard.weight / max(self._total_weight, 1)
        # With --max-tokens, it isn't known how many of the shards will be needed.
        return max(share, _LEAST_SHARE_WITH_LIMIT) if self.plan.job.encode.max_tokens else share

    def check(self, receipt: Receipt) -> None:
        self.forecast.add(receipt.counts)
        is_last = len(self.receipts) >= len(self.units)
        if not is_last and self.forecast.will_fail(len(self.receipts)):
            examples = read_rejects(self.plan.output, self.receipts.values())
            raise too_many_rejects(self.forecast.counts, self.plan.job.write.max_rejected, examples, so_far=True)

    def explain(self, failures: list[tuple[Shard, BaseException]]) -> BaseException:
        return explain_failures(self.plan, failures)

    def final_receipts(self) -> Receipts:
        """Return the receipts to publish, in order.

        Each names its sources as they are now, since a kept shard's files may have been moved, touched or added to.
        """
        for shard in self.units:
            receipt = self.receipts[shard.key]
            if receipt.sources != shard.sources or receipt.basis != shard.basis:
                self.receipts[shard.key] = msgspec.structs.replace(receipt, sources=shard.sources, basis=shard.basis)
        final = self.receipts.only(shard.key for shard in self.units)
        assert len(final) == len(self.units), "two shards have one key"
        return final
