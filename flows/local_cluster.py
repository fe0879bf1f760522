"""The Dask cluster that a run starts on its own machine."""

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
    "MALLOC_ARENA_MAX": "2",
    # Huge pages, where the kernel gives them on request: gigatoken's lookups land all over a large table.
    "GLIBC_TUNABLES": ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")])),
}
_LOCAL_SETTINGS = {
    # Workers hold no results to spill, and one that is paused for memory never wakes. The nanny still
    # kills one that outgrows its budget.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.terminate": 0.98,
    # At 0, shards that were only queued on a dying worker take the blame.
    "distributed.scheduler.allowed-failures": 1,
    "distributed.scheduler.worker-ttl": None,
    # This long after a death, Dask ends the nanny for good if its worker is down just then, as after another death.
    "distributed.deploy.lost-worker-timeout": "10000h",
    "distributed.scheduler.default-task-durations": {"build-shard": "5s", "scan-shard": "5s"},
    "distributed.admin.tick.interval": "500ms",  # at the default 20 ms, each tick takes the GIL from a shard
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
    """Both of Dask's figures respect a container's limits."""
    return int(min(cpu_count(), budget.workers_in(memory_limit())))


def started_early(run: RunOptions, tasks: int) -> AbstractContextManager[Client | None]:
    """A local cluster, if it is sure to be wanted. Its workers load while the caller goes on."""
    if run.scheduler or not tasks:
        return nullcontext()
    return start(run, Budget(parse_size(run.worker_memory)), tasks)


def wait_for_workers(client: Client) -> None:
    async def wait() -> None:
        cluster: Any = client.cluster
        await cluster
        for nanny in list(cluster.workers.values()):
            await nanny  # which raises if it couldn't start

    client.sync(wait)


def grow(client: Client, run: RunOptions, budget: Budget, tasks: int) -> None:
    """Our own cluster may have been started for a step with fewer tasks."""
    if client.cluster is not None and len(client.cluster.worker_spec) < (count := _worker_count(run, budget, tasks)):
        client.cluster.scale(count)


def _worker_count(run: RunOptions, budget: Budget, tasks: int) -> int:
    return min(run.workers or default_workers(budget), tasks)


@contextmanager
def start(run: RunOptions, budget: Budget, tasks: int) -> Iterator[Client]:
    settings = _LOCAL_SETTINGS | {"distributed.worker.profile.enabled": bool(run.report)}
    with dask.config.set(settings), _own_spawning(), _quiet(), tempfile.TemporaryDirectory() as scratch:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Port .* is already in use")  # Dask picks another, which we show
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
def _quiet() -> Iterator[None]:
    """Under Prefect's logging set-up, Dask would report each step of starting and stopping."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _own_spawning() -> Iterator[None]:
    """Keep the starting of workers from touching the program that called the flow.

    multiprocessing would run its main script again in each worker, unless that names another module.
    And Dask sets variables such as OMP_NUM_THREADS=1 in this process, for its children to inherit.
    """
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    before = {name: os.environ.get(name) for name in dask.config.get("distributed.nanny.pre-spawn-environ")}
    before.setdefault("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED"))
    main.__spec__ = ModuleSpec("shardmill.flows.spawned", None)
    try:
        yield
    finally:
        main.__spec__ = spec
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def replace_worker(client: Client, address: str) -> bool:
    """Kill one of our own workers, which its nanny then starts again. Those of other clusters are not ours to kill."""
    if client.cluster is None:
        return False
    for nanny in client.cluster.workers.values():
        if nanny.worker_address == address and nanny.pid:
            with suppress(ProcessLookupError):
                os.kill(nanny.pid, signal.SIGKILL)
    return True
