"""Connect to a Dask cluster, our own or an existing one, and check its workers."""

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
_CHECK_SECONDS = 120


@contextmanager
def connect(
    run: RunOptions, budget: Budget, tasks: int, needs: Requirements, reporter: PrefectReporter, local: Client | None
) -> Iterator[Client]:
    with ExitStack() as stack:
        if run.scheduler:
            client = stack.enter_context(_join(run.scheduler))
        else:
            client = local or stack.enter_context(local_cluster.start(run, budget, tasks))
            local_cluster.grow(client, run, budget, tasks)
            local_cluster.wait_for_workers(client)
            needs = Requirements([], memory=needs.memory)  # these workers reach what this process does
        with suppress(KeyError):  # a scheduler may have no dashboard
            stack.enter_context(reporter.linked(client.dashboard_link, "Dask dashboard"))
        if not workers_of(client):  # an adaptive cluster grows only once it has tasks
            reporter.note("Waiting for a Dask worker to join.")
        with suppress(Stalled):  # one that doesn't answer is dealt with when it has a task
            Watchdog(min(run.stall_timeout, _CHECK_SECONDS)).run(lambda: _check_workers(client, needs))
        if run.report:
            os.makedirs(os.path.dirname(os.path.abspath(run.report)), exist_ok=True)
            stack.enter_context(client.as_current())
            stack.enter_context(performance_report(run.report))
        yield client


def workers_of(client: Client) -> dict[str, dict[str, Any]]:
    return dict(client.scheduler_info(n_workers=-1).get("workers", {}))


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
            client.close(timeout=2)


def _check_workers(client: Client, needs: Requirements) -> None:
    problems = []
    workers = workers_of(client)
    for address, answer in client.run(check, needs, code_version(), on_error="return").items():
        worker = workers.get(address, {})
        if isinstance(answer, ImportError | AttributeError):
            answer = f"it lacks shardmill {code_version()} ({answer}). Install that on every worker."
        elif isinstance(answer, OSError):
            continue  # it has just left
        elif answer is None and 0 < (limit := worker.get("memory_limit") or 0) < needs.memory:
            answer = f"it has {format_size(limit)} of memory, and needs {format_size(needs.memory)}. Raise its limit."
        if answer is not None:
            problems.append(f"the Dask worker {worker.get('name', '')} at {address} can't take part: {answer}")
    if problems:
        raise UsageError("\n".join(problems))
