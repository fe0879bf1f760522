"""Whether the output can be written, and whether it will fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardmill.common.text import format_size
from shardmill.errors import DiskFullError, ShardmillError
from shardmill.format.lease import Lease
from shardmill.storage.local import file_system
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.plan.sample import estimate
from shardmill.tasks.plan.shards import Shard

_MOST_EXPANSION = 4  # sampling takes a moment, so it is skipped where even this multiple of the input would fit


def check_writable(plan: Plan) -> None:
    with full_disk_explained(plan, lambda: plan.shards), Lease(plan.output, "build"):
        pass


def disk_space_warning(plan: Plan, missing: list[Shard]) -> str | None:
    if not plan.output.is_local:
        return None
    mount, free = file_system(plan.output.url)
    if free > _MOST_EXPANSION * sum(shard.weight for shard in missing) or free > (need := _need(plan, missing)):
        return None
    return (
        f"{plan.output} may not fit: it needs about {format_size(need)} more, and its file system, {mount}, "
        f"has {format_size(free)} free."
    )


@contextmanager
def full_disk_explained(plan: Plan, missing: Callable[[], list[Shard]]) -> Iterator[None]:
    try:
        yield
    except DiskFullError as error:
        raise DiskFullError(
            f"{error} The build needs about {format_size(max(_need(plan, missing()), 2**20))} more. "
            "Free some space and run it again: finished shards are kept."
        ) from None


def _need(plan: Plan, missing: list[Shard]) -> float:
    if plan.recipe.transform is None:  # a transform runs on the workers
        try:
            return estimate(plan).size * sum(shard.size for shard in missing) / max(plan.source_bytes, 1)
        except ShardmillError:
            pass  # the shard with the bad file will say so
    return sum(shard.weight for shard in missing)
