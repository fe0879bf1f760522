"""Put the errors of a build's shards into one message, with what to do about each."""

import shlex

from shardmill.common.text import format_size, inert, plural, size_flag
from shardmill.errors import DiskFullError, ShardmillError, SourceError, WorkerDied
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.plan.shards import Shard


def explain_failures(plan: Plan, failures: list[tuple[Shard, BaseException]]) -> BaseException:
    unreadable: dict[str, str] = {}
    deaths: list[str] = []
    other_errors: list[str] = []
    for shard, error in failures:
        if isinstance(error, SourceError):
            unreadable |= error.causes
        elif isinstance(error, WorkerDied):
            deaths.append(_explain_death(plan, shard))
        elif isinstance(error, ShardmillError) and not isinstance(error, DiskFullError):
            other_errors.append(str(error))
        else:  # A full disk is explained further up, and a bug needs its traceback.
            return error
    lines = [
        *other_errors[:1],  # The shards that were running beside the first say much the same.
        *deaths,
        *_explain_unreadable(plan, unreadable),
        "Nothing was published. Finished shards are kept for the next run.",
    ]
    return ShardmillError("\n".join(lines))


def _explain_death(plan: Plan, shard: Shard) -> str:
    files = shard.ranges[0].file.url
    if len(shard.ranges) > 1:
        files += f" and the {len(shard.ranges) - 1:,} files after it"
    memory = plan.budget.total
    remedy = f"pass --worker-memory {size_flag(2 * memory)}"
    if plan.recipe.transform:
        remedy += ", or a lower --transform-batch-size"
    return f"workers kept dying on {files}. If they needed more than their {format_size(memory)} of memory, {remedy}."


def _explain_unreadable(plan: Plan, causes: dict[str, str]) -> list[str]:
    if not causes:
        return []
    urls = sorted(causes)
    lines = [f"{plural(len(urls), 'source file')} can't be read:"]
    lines += [f"  {inert(url)} {causes[url]}" for url in urls]
    if len(urls) >= len(plan.listing.files):
        return [*lines, "There is no other source file. Mend the above, or name other sources."]
    patterns = [*plan.job.read.exclude, *urls]  # The flag replaces a job file's list, so that is repeated.
    flags = " ".join(f"--exclude {shlex.quote(pattern)}" for pattern in patterns)
    return [*lines, f"To publish without {'it' if len(urls) == 1 else 'them'}, pass: {flags}"]
