"""Check that a cluster's workers can take part in a step, before any is given work."""

from contextlib import suppress

from shardmill.common.watchdog import Watchdog
from shardmill.errors import Stalled, UsageError
from shardmill.flows.clusters.base import Cluster
from shardmill.flows.worker import check, code_version
from shardmill.tasks.run.executor import Requirements

_CHECK_SECONDS = 120
_WORKERS_NAMED = 10


def check_workers(cluster: Cluster, requirements: Requirements, stall_timeout: float) -> None:
    """Raise if any worker has other code than ours, or doesn't meet the requirements."""
    seconds = min(stall_timeout, _CHECK_SECONDS)
    errors = {}
    with suppress(Stalled):  # A worker that doesn't answer is dealt with when it has a task.
        errors = Watchdog(seconds).run(
            lambda: cluster.client.run(check, requirements, code_version(), on_error="return")
        )
    problems = {address: problem for address, error in errors.items() if (problem := _problem_of(error))}
    if not problems:
        return
    workers = cluster.census(timeout=_CHECK_SECONDS).workers
    lines = [
        f"the Dask worker {workers[address].name} at {address} can't take part: {problem}"
        for address, problem in problems.items()
        if address in workers
    ]
    if len(lines) > _WORKERS_NAMED:
        lines[_WORKERS_NAMED:] = [f"Nor can {len(lines) - _WORKERS_NAMED:,} more."]
    if lines:
        raise UsageError("\n".join(lines))


def _problem_of(error: BaseException | None) -> str | None:
    """Return why a worker can't take part, if it can't. `error` is what its check raised."""
    if error is None or isinstance(error, OSError):  # With the latter, the worker has just left.
        return None
    if isinstance(error, ImportError | AttributeError):
        return f"it lacks shardmill {code_version()} ({error}). Install that on every worker."
    return str(error)
