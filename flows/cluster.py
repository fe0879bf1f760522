"""Connect to a Dask cluster, our own or an existing one, and check that its workers can take part."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from distributed import Client, performance_report

from shardmill.common.text import format_size
from shardmill.common.watchdog import Watchdog
from shardmill.errors import ShardmillError, Stalled, UsageError
from shardmill.flows import local_cluster
from shardmill.flows.reporter import PrefectReporter
from shardmill.flows.worker import check, code_version
from shardmill.options import RunOptions
from shardmill.options.budget import Budget
from shardmill.tasks.run.executor import Requirements

_CONNECT_SECONDS = 15
_CLOSE_SECONDS = 2
_CHECK_SECONDS = 120
_ALL_WORKERS = -1


@contextmanager
def connect(
    run: RunOptions,
    budget: Budget,
    *,
    tasks: int,
    requirements: Requirements,
    reporter: PrefectReporter,
    early_client: Client | None,
) -> Iterator[Client]:
    """Yield a client of the cluster that `run` names, or else of a local one with workers for `tasks` tasks.

    `early_client` belongs to a local cluster that the command has already begun to start, and will stop.
    """
    with ExitStack() as stack:
        if run.scheduler:
            client = stack.enter_context(_join(run.scheduler))
        else:
            client = early_client or stack.enter_context(local_cluster.start(run, budget, tasks))
            local_cluster.grow(client, run, budget, tasks)
            local_cluster.wait_for_workers(client)
            # Local workers reach whatever this process does, so only their memory needs a check.
            requirements = Requirements(reads=[], memory=requirements.memory)
        with suppress(KeyError):  # A scheduler may have no dashboard.
            stack.enter_context(reporter.linked(client.dashboard_link, "Dask dashboard"))
        if not workers_of(client):  # An adaptive cluster grows only once it has tasks.
            reporter.note("Waiting for a Dask worker to join.")
        with suppress(Stalled):  # A worker that doesn't answer is dealt with when it has a task.
            Watchdog(min(run.stall_timeout, _CHECK_SECONDS)).run(lambda: _check_workers(client, requirements))
        if run.report:
            os.makedirs(os.path.dirname(os.path.abspath(run.report)), exist_ok=True)
            stack.enter_context(client.as_current())
            stack.enter_context(performance_report(run.report))
        yield client


def workers_of(client: Client) -> dict[str, dict[str, Any]]:
    """Return what the scheduler knows of each worker, by the worker's address."""
    return dict(client.scheduler_info(n_workers=_ALL_WORKERS).get("workers", {}))


@contextmanager
def _join(address: str) -> Iterator[Client]:
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ShardmillError(
            f"can't connect to the Dask scheduler at {address}: {error}. Check the address, and Dask's TLS settings."
        ) from None
    try:
        yield client
    finally:
        with suppress(TimeoutError, OSError):
            client.close(timeout=_CLOSE_SECONDS)


def _check_workers(client: Client, requirements: Requirements) -> None:
    """Raise if any worker has other code than ours, or doesn't meet the requirements."""
    workers = workers_of(client)
    errors = client.run(check, requirements, code_version(), on_error="return")
    lines = []
    for address, error in errors.items():
        worker = workers.get(address, {})
        problem = _problem_of(worker, error, needed_memory=requirements.memory)
        if problem is not None:
            lines.append(f"the Dask worker {worker.get('name', '')} at {address} can't take part: {problem}")
    if lines:
        raise UsageError("\n".join(lines))


def _problem_of(worker: dict[str, Any], error: BaseException | None, *, needed_memory: int) -> str | None:
    """Return why a worker can't take part, if it can't. `error` is what its check raised."""
    if isinstance(error, ImportError | AttributeError):
        return f"it lacks shardmill {code_version()} ({error}). Install that on every worker."
    if isinstance(error, OSError):  # The worker has just left.
        return None
    if error is not None:
        return str(error)
    limit = worker.get("memory_limit")
    if limit and limit < needed_memory:
        return f"it has {format_size(limit)} of memory, and needs {format_size(needed_memory)}. Raise its limit."
    return None
