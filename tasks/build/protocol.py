"""The build protocol: plan, take a lease, find any duplicates, build the shards that have no receipt, and publish."""

from contextlib import ExitStack, suppress
from functools import partial

from shardmill.errors import DatasetError, ShardmillError, Stalled
from shardmill.format.sidecar import MissingSidecar
from shardmill.options import Job
from shardmill.report.summary import Summary
from shardmill.tasks.build.closing import closing_summary, closing_warnings
from shardmill.tasks.build.disk_space import full_disk_explained
from shardmill.tasks.build.first_tokens import build_step
from shardmill.tasks.build.leases import build_lease
from shardmill.tasks.build.publish import PlanAgain, publish, store_assets
from shardmill.tasks.build.steps import BuildShards, worker_requirements
from shardmill.tasks.card import refresh_card
from shardmill.tasks.dedup.protocol import find_duplicates, remove_spent_files
from shardmill.tasks.plan.compare_sources import with_sources_compared
from shardmill.tasks.plan.planner import Plan, make_plan
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.run.executor import Executor
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, run_step

_MOST_PLANS = 5


def build(job: Job, executor: Executor, reporter: Reporter, plan: Plan | None = None) -> Summary:
    """Build what is missing of a job's dataset, and publish it unless the latest version is the same.

    The command passes the `plan` that it made before Prefect started, so that a mistake would show at once.
    """
    stats = Stats()
    for _ in range(_MOST_PLANS):
        try:
            plan = plan or executor.call("plan", partial(make_plan, job))
            return _follow(plan, executor, reporter, stats)
        except (PlanAgain, MissingSidecar):
            reporter.note("The dataset changed during this build, so it is planned again. Finished shards are kept.")
            plan = None
    raise ShardmillError(f"{job.output} kept changing during this build. Run it again when no other build is.")


def report_plan(plan: Plan, reporter: Reporter) -> None:
    for note in plan.notes:
        reporter.note(note)
    for warning in plan.listing.warnings:
        reporter.warn(warning)


def _follow(plan: Plan, executor: Executor, reporter: Reporter, stats: Stats) -> Summary:
    step: BuildShards | None = None

    def unbuilt_shards() -> list[Shard]:
        return step.missing if step else plan.shards

    report_plan(plan, reporter)
    with full_disk_explained(plan, unbuilt_shards), ExitStack() as leases:
        lease = leases.enter_context(build_lease(plan.output, executor, reporter))
        executor.watch("storing the tokenizer and any models", partial(store_assets, plan))
        # A dataset from an earlier release has no card, and the files that this build adds must not show without one.
        with suppress(DatasetError):  # The build may be about to repair its index.
            executor.watch("writing the card", partial(refresh_card, plan.output))
        requirements = worker_requirements(plan, lease)
        spent_paths: list[str] = []
        with executor.same_workers():
            plan = with_sources_compared(plan, requirements, executor, reporter)
            if plan.has_dedup:
                plan, spent_paths = find_duplicates(plan, requirements, executor, reporter, stats)
            step = build_step(plan, requirements, reporter)
            run_step(step, executor, stats)
        receipts = step.final_receipts()

        if not lease.unbroken:  # A gc may have got in. Publishing will see whether it took anything.
            lease = leases.enter_context(build_lease(plan.output, executor, reporter))
        published = executor.call("publish", partial(publish, plan, receipts, lease))
        if plan.latest is None or published.manifest.version != plan.latest.version:
            executor.watch("writing the card", partial(refresh_card, plan.output))
        with suppress(Stalled):
            executor.watch("removing sorted keys", partial(remove_spent_files, plan.output, spent_paths))

    for warning in closing_warnings(plan, published.manifest, receipts):
        reporter.warn(warning)
    return executor.watch("reading the rejects", partial(closing_summary, plan, published, receipts, stats))
