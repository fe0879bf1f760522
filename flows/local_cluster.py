"""Start, grow and repair the Dask cluster that a run has on its own machine when no scheduler is named.

A *nanny* is what Dask has beside each worker process, to start it and to start another if it dies.
"""

import logging
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec
from typing import Any

import dask
from dask.system import cpu_count
from distributed import Client, LocalCluster
from distributed.system import memory_limit

from shardmill.common.text import MIB, parse_size
from shardmill.options import RunOptions
from shardmill.options.budget import Budget

WORKER_ENVIRONMENT = {
    # Dask's default gives every freed batch back to the kernel, only to fault it in again.
    "MALLOC_TRIM_THRESHOLD_": str(32 * MIB),
    "MALLOC_MMAP_THRESHOLD_": str(8 * MIB),
    # Threads that fetch and upload then don't each keep a heap.
    "MALLOC_ARENA_MAX": "2",
    # obstore, which reads from S3, would start a thread for each core of the machine, in every worker.
    "TOKIO_WORKER_THREADS": "2",
    # Ask for huge pages, where the kernel gives them on request: gigatoken's lookups land all over a large table.
    "GLIBC_TUNABLES": ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")])),
}
_DASK_SETTINGS = {
    # Workers hold no results to spill, and one that is paused for memory never wakes. The nanny still
    # kills one that outgrows its budget.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.terminate": 0.98,
    # At 0, shards that were only queued on a dying worker take the blame.
    "distributed.scheduler.allowed-failures": 1,
    # Dask drops no worker for missing its heartbeats. Stuck work is left to --stall-timeout.
    "distributed.scheduler.worker-ttl": None,
    # This long after a worker dies, Dask looks again. If the replacement happens to be down too, it ends their nanny
    # for good. So that look is put off beyond any run.
    "distributed.deploy.lost-worker-timeout": "10000h",
    "distributed.scheduler.default-task-durations": {"build-shard": "5s", "scan-shard": "5s"},
    # Dask's own monitoring runs less often and keeps less. At the default 20 ms, each tick takes the GIL from a shard.
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "1s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.worker.memory.monitor-interval": "200ms",
    "distributed.admin.low-level-log-length": 100,
    "distributed.diagnostics.computations.max-history": 1,
    "distributed.diagnostics.computations.nframes": 0,
    **{f"distributed.nanny.pre-spawn-environ.{name}": value for name, value in WORKER_ENVIRONMENT.items()},
}


def default_workers(budget: Budget) -> int:
    """Return how many workers this machine has the cores and the memory for, within any container's limits."""
    return int(min(cpu_count(), budget.workers_in(memory_limit())))


def started_early(run: RunOptions, tasks: int) -> AbstractContextManager[Client | None]:
    """Start a local cluster if one is sure to be wanted, so that its workers load while the caller goes on."""
    if run.scheduler or not tasks:
        return nullcontext()
    return start(run, Budget(parse_size(run.worker_memory)), tasks)


def wait_for_workers(client: Client) -> None:
    """Wait until every worker has started. `Client.wait_for_workers` would wait for ever for one that can't."""

    async def wait() -> None:
        cluster: Any = client.cluster
        await cluster
        for nanny in list(cluster.workers.values()):
            await nanny  # This raises if its worker couldn't start.

    client.sync(wait)


def grow(client: Client, run: RunOptions, budget: Budget, tasks: int) -> None:
    """Add workers to a local cluster, which may have been started for a step with fewer tasks."""
    if client.cluster is None:  # The cluster is someone else's.
        return
    wanted = min(run.workers or default_workers(budget), tasks)
    if len(client.cluster.worker_spec) < wanted:
        client.cluster.scale(wanted)


@contextmanager
def start(run: RunOptions, budget: Budget, tasks: int) -> Iterator[Client]:
    """Yield a client of a new local cluster, without waiting for its workers. The block's end stops them."""
    settings = _DASK_SETTINGS | {"distributed.worker.profile.enabled": bool(run.report)}
    with (
        dask.config.set(settings),
        _main_script_hidden(),
        _environment_restored(),
        _dask_log_quieted(),
        tempfile.TemporaryDirectory() as scratch,
    ):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Port .* is already in use")  # Dask picks another, and we show it.
            cluster = LocalCluster(
                n_workers=0,
                threads_per_worker=1,
                memory_limit=budget.total,
                host="127.0.0.1",
                dashboard_address=run.dashboard_address,
                worker_dashboard_address=None,
                local_directory=scratch,
                silence_logs=logging.CRITICAL,
            )
        with cluster, Client(cluster, set_as_default=False) as client:
            grow(client, run, budget, tasks)
            yield client


@contextmanager
def _dask_log_quieted() -> Iterator[None]:
    """Keep Dask from logging each step of starting and stopping, as it would under Prefect's logging set-up."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _main_script_hidden() -> Iterator[None]:
    """Have each worker run `flows/spawned.py`. multiprocessing would run the caller's main script again in each."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("shardmill.flows.spawned", None)
    try:
        yield
    finally:
        main.__spec__ = spec


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Undo the variables, such as OMP_NUM_THREADS=1, that Dask sets in this process for its workers to inherit."""
    names = [*dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED"]
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def replace_worker(client: Client, address: str) -> bool:
    """Kill a local worker, so that its nanny starts another. Return False if the cluster is someone else's."""
    if client.cluster is None:
        return False
    for nanny in client.cluster.workers.values():
        if nanny.worker_address == address and nanny.pid:
            with suppress(ProcessLookupError):
                os.kill(nanny.pid, signal.SIGKILL)
    return True
