"""Find out whether local files that were touched, copied or added to still hold the bytes of their shards.

That reads all of them, so it is a step for the workers. `reuse.py` says which shards are in doubt.
"""

from dataclasses import replace
from functools import partial

from shardmill.format.receipt import SourceRange
from shardmill.options.budget import Budget
from shardmill.tasks.plan.planner import Plan, choose_shards
from shardmill.tasks.plan.reuse import digest_sources
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.run.executor import Executor, Requirements
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, Step, run_step
from shardmill.tasks.run.task import OnProgress, Outcome, Work


def with_sources_compared(plan: Plan, requirements: Requirements, executor: Executor, reporter: Reporter) -> Plan:
    """Return the plan with no unconfirmed shard: each is either kept, or its files are divided anew."""
    digests: dict[tuple[SourceRange, ...], str | None] = {}
    while plan.unconfirmed:  # Files that fall out of one shard may then seem to be those of another.
        step = _HashSources(plan.unconfirmed, requirements, reporter)
        run_step(step, executor, Stats())
        digests.update((tuple(shard.sources), step.receipts[shard.key]) for shard in plan.unconfirmed)
        shards, unconfirmed = executor.watch("the plan step", partial(choose_shards, plan, plan.bundle, digests))
        plan = replace(plan, shards=shards, unconfirmed=unconfirmed)
    return plan


def compared_here(plan: Plan) -> Plan:
    """Return the plan with its touched files compared in this process. A dry run has no workers to do that."""
    return with_sources_compared(plan, Requirements(reads=[]), Executor(plan.job.run), Reporter())


class _HashSources(Step[Shard, str | None]):
    name = "compare-sources"
    progress_name = "Touched source bytes compared"

    def work(self, unit: Shard) -> Work:
        return partial(_hash_sources, unit)


def _hash_sources(shard: Shard, _: Budget, __: OnProgress) -> Outcome[str | None]:
    return Outcome(digest_sources(shard.ranges))
