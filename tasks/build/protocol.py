"""The build protocol: plan, take a lease, find any duplicates, build the shards that have no receipt, publish."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

from shardmill.errors import ShardmillError, Stalled
from shardmill.format.lease import Lease, live_leases
from shardmill.format.sidecar import MissingSidecar
from shardmill.options import Job
from shardmill.storage import Location
from shardmill.tasks.build.disk_space import full_disk_explained
from shardmill.tasks.build.publish import PlanAgain, publish, store_inputs
from shardmill.tasks.build.steps import BuildFirstTokens, BuildShards
from shardmill.tasks.build.summary import Summary, curation_warnings, summarize
from shardmill.tasks.dedup.protocol import Deduplicated, find_duplicates
from shardmill.tasks.plan.planner import Plan, make_plan
from shardmill.tasks.run.executor import Executor, Requirements, watch
from shardmill.tasks.run.reporter import HeldReporter, Reporter
from shardmill.tasks.run.step import Stats, run_step

_MOST_PLANS = 5


def build(job: Job, executor: Executor, reporter: Reporter, plan: Plan | None = None) -> Summary:
    """The command passes the `plan` that it made before Prefect started, so that a mistake would show at once."""
    stats = Stats()
    for _ in range(_MOST_PLANS):
        try:
            return _follow(plan or executor.call("plan", partial(make_plan, job)), executor, reporter, stats)
        except (PlanAgain, MissingSidecar):
            reporter.note("The dataset changed during this build, so it is planned again. Finished shards are kept.")
            plan = None
    raise ShardmillError(f"{job.output} kept changing during this build. Run it again when no other build is.")


def build_if_idle(plan: Plan, reporter: Reporter) -> Summary | None:
    """The same protocol, given up without a word at the first sign of work. It needs no flow."""
    if watch("looking for leases", partial(live_leases, plan.output, "gc"), plan.job.run.stall_timeout):
        return None
    held = HeldReporter()
    try:
        summary = _follow(plan, _Unwilling(plan.job.run), held, Stats())
    except (_HasWork, PlanAgain, MissingSidecar):
        return None
    held.pass_on(reporter)
    return summary


class _HasWork(Exception):
    pass


class _Unwilling(Executor):
    def start(self, name: str, tasks: int, requirements: Requirements) -> NoReturn:
        raise _HasWork

    def before_publishing(self) -> NoReturn:
        raise _HasWork


def _follow(plan: Plan, executor: Executor, reporter: Reporter, stats: Stats) -> Summary:
    lease, step, found = Lease(plan.output, "build"), None, Deduplicated(plan)
    with full_disk_explained(plan, lambda: step.missing if step else plan.shards), _held(lease, executor):
        for note in plan.notes:
            reporter.note(note)
        for warning in plan.listing.warnings:
            reporter.warn(warning)
        _wait_for_gc(plan.output, executor, reporter)
        executor.watch("storing the tokenizer", partial(store_inputs, plan))
        with executor.same_workers():
            if plan.job.curate.dedup != "none":
                found = find_duplicates(plan, lease, executor, reporter, stats)
            step = (BuildFirstTokens if plan.job.encode.max_tokens else BuildShards)(found.plan, lease, reporter)
            run_step(step, executor, stats)
        receipts = step.final_receipts()
        if not lease.unbroken:  # gc may have got in; publishing will see whether it took anything
            with _held(Lease(plan.output, "build"), executor):
                _wait_for_gc(plan.output, executor, reporter)
        published = executor.call("publish", partial(publish, found.plan, receipts, executor.before_publishing))
        with suppress(Stalled):
            executor.watch("removing sorted keys", found.clear_up)
    for warning in curation_warnings(plan, published.manifest):
        reporter.warn(warning)
    return executor.watch("reading the rejects", partial(summarize, found.plan, published, receipts, stats))


@contextmanager
def _held(lease: Lease, executor: Executor) -> Iterator[None]:
    executor.watch("taking a lease", lease.__enter__)
    try:
        yield
    finally:
        with suppress(Stalled):  # it expires by itself
            executor.watch("giving up a lease", lease.__exit__)


def _wait_for_gc(root: Location, executor: Executor, reporter: Reporter) -> None:
    is_running = partial(executor.watch, "looking for leases", partial(live_leases, root, "gc"))
    if is_running():
        reporter.note(f"Waiting for the garbage collection of {root} to end.")
        while is_running():
            time.sleep(1)
