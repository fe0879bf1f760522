"""The body of the build flow: plan, build the missing shards, publish."""

import secrets
import shlex
import time
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from shardmill.config import Job
from shardmill.errors import DiskFullError, ShardmillError, SourceError
from shardmill.flows import cluster, worker
from shardmill.flows.fan_out import FanOut, Work, WorkerDied
from shardmill.flows.report import BuildResult, Effort, announce
from shardmill.flows.watcher import Progress, Watcher
from shardmill.format.lease import Lease, live_leases
from shardmill.format.receipt import Receipt
from shardmill.storage import Location
from shardmill.tasks.build_shard import Assignment, Outcome
from shardmill.tasks.plan import Plan, cut_csv_shards, make_plan
from shardmill.tasks.publish import PlanAgain, Published, publish, store_tokenizer
from shardmill.tasks.receipts import find_receipts
from shardmill.tasks.room import full_disk_explained, room_warning
from shardmill.tasks.shards import Shard
from shardmill.text import format_size, inert, plural, size_flag

_MOST_PLANS = 5
_SHRINK = 4
"""Batches are divided by this after each death of a shard's worker."""


@dataclass
class _Run:
    """One plan on its way to a version. Prefect's tasks get it as a closure, and never look inside."""

    plan: Plan
    watcher: Watcher
    effort: Effort
    receipts: dict[str, Receipt] = field(default_factory=dict)
    missing: list[Shard] = field(default_factory=list)


def run_build(job: Job) -> BuildResult:
    watcher, effort = Watcher(), Effort()
    plan = watcher.attended.plan if watcher.attended else None
    for _ in range(_MOST_PLANS):
        run = _Run(plan or _as_task("plan", partial(make_plan, job)), watcher, effort)
        run.missing += run.plan.shards
        try:
            with full_disk_explained(run.plan, run.missing), Lease(run.plan.output, "build") as lease:
                published = _build_and_publish(run, lease)
            return announce(run.plan, published, list(run.receipts.values()), effort, watcher)
        except PlanAgain:
            watcher.note("The dataset changed during this build, so it is planned again. Finished shards are kept.")
            plan = None
    raise ShardmillError(f"{job.output} kept changing during this build. Run it again when no other build is.")


def _as_task(name: str, step: Any) -> Any:
    """Run a step as a Prefect task, but keep its result, which may be large, out of Prefect's hands."""
    results = []

    @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
    def run_step() -> None:
        results.append(step())

    run_step()
    return results[0]


def _build_and_publish(run: _Run, lease: Lease) -> Published:
    plan, watcher = run.plan, run.watcher
    for note in plan.notes:
        watcher.note(note)
    _wait_for_gc(plan.output, watcher)
    if not plan.job.write.repair:  # a repair sends every shard to a worker, which checks its files first
        run.receipts = find_receipts(plan.output, [shard.key for shard in plan.shards])
    run.missing[:] = [shard for shard in plan.shards if shard.key not in run.receipts]
    files = plural(sum(map(len, plan.listing.sources)), "file")
    watcher.note(
        f"{files}, {format_size(plan.source_bytes)}, in {plural(len(plan.shards), 'shard')}: "
        f"{len(run.missing):,} to {'check' if plan.job.write.repair else 'build'}."
    )
    store_tokenizer(plan)
    if run.missing:
        for warning in filter(None, [*plan.warnings, room_warning(plan, run.missing)]):
            watcher.warn(warning)
        _build_missing(run, lease)
    if not lease.unbroken:  # gc may have got in; publishing will see whether it took anything
        with Lease(plan.output, "build"):
            _wait_for_gc(plan.output, watcher)
    receipts = run.receipts = {shard.key: run.receipts[shard.key] for shard in plan.shards}
    published: Published = _as_task("publish", partial(publish, plan, list(receipts.values())))
    return published


def _wait_for_gc(root: Location, watcher: Watcher) -> None:
    if live_leases(root, "gc"):
        watcher.note(f"Waiting for the garbage collection of {root} to end.")
        while live_leases(root, "gc"):
            time.sleep(1)


def _build_missing(run: _Run, lease: Lease) -> None:
    plan, job, watcher = run.plan, run.plan.job, run.watcher
    # The heaviest go first, so that no worker is left with a long one at the end.
    shards = sorted(cut_csv_shards(plan, run.missing), key=lambda shard: -shard.weight)
    topic, code = f"shardmill-{secrets.token_hex(6)}", worker.code_version()
    firsts = [Location(files[0].url, job.source_options) for files in plan.listing.sources[:8] if files]
    probe = plan.output / f"leases/probe-{secrets.token_hex(6)}.json"
    reach = (
        worker.Reach(code, [*firsts, plan.output / lease.path], probe) if job.run.scheduler else worker.Reach(code, [])
    )

    def call(shard: Shard, work: Work) -> tuple[Any, ...]:
        shrink = _SHRINK**work.deaths
        assignment = Assignment(
            shard, plan.recipe, plan.output, job.source_options, plan.memory, job.write.repair, shrink
        )
        return worker.run_shard, assignment, code, topic

    works = {Work(shard.label, partial(call, shard)): shard for shard in shards}
    failures: list[tuple[Shard, BaseException]] = []
    with cluster.connect(job.run, len(shards), reach, plan.least_memory, watcher) as client:
        started = time.monotonic()
        progress = Progress(watcher, sum(shard.size for shard in shards))
        client.subscribe_topic(topic, lambda event: progress.report(*event[1]))
        fan_out = FanOut(client, "build-shard", job.run.retries, plan.memory, watcher)
        with closing(fan_out.run(list(works), progress.show)) as ended:
            for work in ended:
                shard = works.pop(work)
                if work.error:
                    failures.append((shard, work.error))
                    if not isinstance(work.error, SourceError | WorkerDied):  # the rest would fail the same way
                        fan_out.start_no_more()
                    continue
                _take(run, shard, work.result)
                progress.report(shard.key, shard.size, work.result.receipt.counts.tokens, finished=True)
        progress.show(final=True)
        run.effort.seconds += time.monotonic() - started
    run.missing[:] = [shard for shard in run.missing if shard.key not in run.receipts]
    if failures:
        raise _explain(plan, failures)


def _take(run: _Run, shard: Shard, outcome: Outcome) -> None:
    run.receipts[shard.key] = outcome.receipt
    run.effort.add(shard, outcome)
    for warning in outcome.warnings:
        run.watcher.warn(warning)


def _explain(plan: Plan, failures: list[tuple[Shard, BaseException]]) -> BaseException:
    corrupt: dict[str, str] = {}
    lines: list[str] = []
    general: list[str] = []
    for shard, error in failures:
        if isinstance(error, SourceError):
            corrupt |= error.causes
        elif isinstance(error, WorkerDied):
            more = f" and the {len(shard.pieces) - 1:,} files after it" if len(shard.pieces) > 1 else ""
            lines.append(
                f"workers kept dying on {shard.pieces[0].file.url}{more}, even with smaller batches. If they ran "
                f"out of memory, pass --worker-memory {size_flag(2 * plan.memory)}."
            )
        elif isinstance(error, DiskFullError) or not isinstance(error, ShardmillError):
            return error
        elif not general:  # the shards that were running beside it say much the same
            general = [str(error)]
    lines = general + lines
    if corrupt:
        lines.append(f"{plural(len(corrupt), 'source file')} can't be read:")
        lines += [f"  {inert(url)} {corrupt[url]}" for url in sorted(corrupt)]
        flags = " ".join(f"--exclude {shlex.quote(url)}" for url in sorted(corrupt))
        lines.append(f"To publish without {'it' if len(corrupt) == 1 else 'them'}, add: {flags}")
    return ShardmillError("\n".join([*lines, "Nothing was published. Finished shards are kept for the next run."]))
