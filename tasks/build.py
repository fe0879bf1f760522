"""The build protocol: plan, take a lease, build the shards that have no receipt, publish."""

import secrets
import shlex
import time
from functools import partial

from shardmill.config import Job
from shardmill.errors import DiskFullError, ShardmillError, SourceError, WorkerDied
from shardmill.format.lease import Lease, live_leases
from shardmill.format.receipt import Receipt
from shardmill.storage import Location
from shardmill.tasks.build_shard import BuildShard
from shardmill.tasks.disk_space import disk_space_warning, full_disk_explained
from shardmill.tasks.executor import Executor, Requirements, Work
from shardmill.tasks.plan import Plan, cut_csv_shards, make_plan
from shardmill.tasks.publish import PlanAgain, publish, store_tokenizer
from shardmill.tasks.receipts import find_receipts
from shardmill.tasks.reporter import Reporter
from shardmill.tasks.shards import Shard
from shardmill.tasks.step import Stats, Step, run_step
from shardmill.tasks.summary import Summary, summarize
from shardmill.text import format_size, inert, plural, size_flag

_MOST_PLANS = 5


def build(job: Job, executor: Executor, reporter: Reporter, plan: Plan | None = None) -> Summary:
    """The command passes the `plan` that it made before Prefect started, so that a mistake would show at once."""
    stats = Stats()
    for _ in range(_MOST_PLANS):
        try:
            return _follow(plan or executor.call("plan", partial(make_plan, job)), executor, reporter, stats)
        except PlanAgain:
            reporter.note("The dataset changed during this build, so it is planned again. Finished shards are kept.")
            plan = None
    raise ShardmillError(f"{job.output} kept changing during this build. Run it again when no other build is.")


def _follow(plan: Plan, executor: Executor, reporter: Reporter, stats: Stats) -> Summary:
    lease = Lease(plan.output, "build")
    step = BuildShards(plan, lease, reporter)
    with full_disk_explained(plan, lambda: step.missing), lease:
        for note in plan.notes:
            reporter.note(note)
        _wait_for_gc(plan.output, reporter)
        store_tokenizer(plan)
        receipts = run_step(step, executor, stats)
        if not lease.unbroken:  # gc may have got in; publishing will see whether it took anything
            with Lease(plan.output, "build"):
                _wait_for_gc(plan.output, reporter)
        published = executor.call("publish", partial(publish, plan, receipts))
    return summarize(plan, published, receipts, stats)


def _wait_for_gc(root: Location, reporter: Reporter) -> None:
    if live_leases(root, "gc"):
        reporter.note(f"Waiting for the garbage collection of {root} to end.")
        while live_leases(root, "gc"):
            time.sleep(1)


class BuildShards(Step[Shard, Receipt]):
    name, progress_name = "build-shard", "Source bytes read"

    def __init__(self, plan: Plan, lease: Lease, reporter: Reporter) -> None:
        firsts = [Location(files[0].url, plan.job.source_options) for files in plan.listing.sources[:8] if files]
        probe = plan.output / f"leases/probe-{secrets.token_hex(6)}.json"
        super().__init__(
            plan.shards, Requirements([*firsts, plan.output / lease.path], probe, plan.least_memory), reporter
        )
        self._plan, self._repair = plan, plan.job.write.repair

    def find_receipts(self) -> dict[str, Receipt]:
        """A repair sends every shard to a worker, which checks its files first."""
        return {} if self._repair else find_receipts(self._plan.output, [shard.key for shard in self.units])

    def prepare(self) -> list[Shard]:
        plan, missing = self._plan, self.missing
        self.reporter.note(
            f"{plural(len(plan.listing.files), 'file')}, {format_size(plan.source_bytes)}, in "
            f"{plural(len(plan.shards), 'shard')}: {len(missing):,} to {'check' if self._repair else 'build'}."
        )
        if missing:
            for warning in filter(None, [*plan.warnings, disk_space_warning(plan, missing)]):
                self.reporter.warn(warning)
        # The heaviest go first, so that no worker is left with a long one at the end.
        return sorted(cut_csv_shards(plan, missing), key=lambda shard: -shard.weight)

    def work(self, unit: Shard) -> Work:
        return BuildShard(unit, self._plan.recipe, self._plan.output, self._plan.job.source_options, self._repair)

    def explain(self, failures: list[tuple[Shard, BaseException]]) -> BaseException:
        corrupt: dict[str, str] = {}
        lines: list[str] = []
        general: list[str] = []
        for shard, error in failures:
            if isinstance(error, SourceError):
                corrupt |= error.causes
            elif isinstance(error, WorkerDied):
                more = f" and the {len(shard.ranges) - 1:,} files after it" if len(shard.ranges) > 1 else ""
                lines.append(
                    f"workers kept dying on {shard.ranges[0].file.url}{more}, even with smaller batches. If they ran "
                    f"out of memory, pass --worker-memory {size_flag(2 * self._plan.budget.total)}."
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
