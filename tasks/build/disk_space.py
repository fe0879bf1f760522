"""Find out whether the output can be written, and whether it will fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardmill.common.text import MIB, format_size
from shardmill.errors import DiskFullError, ShardmillError
from shardmill.format.lease import Lease
from shardmill.storage.local import file_system
from shardmill.tasks.plan.estimate import estimate
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.plan.shards import Shard

_MOST_EXPANSION = 4
"""An estimate takes a moment, so none is made where even this multiple of the input would fit."""


def check_writable(plan: Plan) -> None:
    """Raise unless a file can be written to the output. A lease serves as that file."""
    with full_disk_explained(plan, lambda: plan.shards), Lease(plan.output, "build"):
        pass


def disk_space_warning(plan: Plan, missing: list[Shard]) -> str | None:
    if not plan.output.is_local:
        return None
    mount, free = file_system(plan.output.url)
    if free > _MOST_EXPANSION * sum(shard.weight for shard in missing):
        return None
    needed = _space_needed(plan, missing)
    if free > needed:
        return None
    return (
        f"{plan.output} may not fit: it needs about {format_size(needed)} more, and its file system, {mount}, "
        f"has {format_size(free)} free."
    )


@contextmanager
def full_disk_explained(plan: Plan, missing: Callable[[], list[Shard]]) -> Iterator[None]:
    """If the disk fills within the block, add to the error how much space the missing shards need."""
    try:
        yield
    except DiskFullError as error:
        needed = max(_space_needed(plan, missing()), MIB)
        raise DiskFullError(
            f"{error} The build needs about {format_size(needed)} more. "
            "Free some space and run it again: finished shards are kept."
        ) from None


def _space_needed(plan: Plan, missing: list[Shard]) -> float:
    if plan.recipe.transform is None and not plan.job.curate.score:  # These may be meant only for the workers.
        with suppress(ShardmillError):  # The shard with the bad file will report it.
            missing_share = sum(shard.size for shard in missing) / max(plan.source_bytes, 1)
            return estimate(plan).size * missing_share
    return sum(shard.weight for shard in missing)
