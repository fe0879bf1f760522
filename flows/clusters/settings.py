"""The settings of Dask, and of its workers' processes, that suit shardmill. Any cluster that a run starts gets them."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

import dask
import distributed  # noqa: F401 (Importing it gives Dask's settings their defaults.)

from shardmill.common.text import MIB
from shardmill.options import RunOptions
from shardmill.options.run import has_local_workers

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
_OF_WORKERS_PROCESSES = "distributed.nanny.pre-spawn-environ"
_DASK_SETTINGS = {
    # Workers hold no results to spill, and one that is paused for memory never wakes. The nanny still
    # kills one that outgrows its budget.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.terminate": 0.98,
    # At 0, shards that were only queued on a dying worker take the blame.
    "distributed.scheduler.allowed-failures": 1,
    # This long after a worker dies, Dask looks again. If the replacement happens to be down too, it ends their nanny
    # for good. So that look is put off beyond any run.
    "distributed.deploy.lost-worker-timeout": "10000h",
    "distributed.scheduler.default-task-durations": {"build-shard": "5s", "scan-shard": "5s"},
    # Our messages are small. Dask would weigh each, to see whether to serialize it on another thread.
    "distributed.comm.offload": False,
    # Dask's own monitoring runs less often and keeps less. At the default 20 ms, each tick takes the GIL from a shard.
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "1s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.worker.memory.monitor-interval": "200ms",
    "distributed.admin.low-level-log-length": 100,
    "distributed.diagnostics.computations.max-history": 1,
    "distributed.diagnostics.computations.nframes": 0,
}


def of_cluster(run: RunOptions) -> dict[str, Any]:
    """Return Dask's settings for a cluster that this run starts."""
    chosen = _DASK_SETTINGS | {
        _OF_WORKERS_PROCESSES: dask.config.get(_OF_WORKERS_PROCESSES) | WORKER_ENVIRONMENT,
        "distributed.worker.profile.enabled": bool(run.report),
    }
    if has_local_workers(run):  # None is dropped for missing its heartbeats. Stuck work is left to --stall-timeout.
        chosen["distributed.scheduler.worker-ttl"] = None
    return chosen


def as_variables(dask_settings: dict[str, Any]) -> dict[str, str]:
    """Return the environment variables that give these settings to Dask in a process on another host."""
    return {
        "DASK_" + name.upper().replace(".", "__").replace("-", "_"): value if isinstance(value, str) else repr(value)
        for name, value in dask_settings.items()
    }


@contextmanager
def applied(dask_settings: dict[str, Any]) -> Iterator[None]:
    """Have these settings in this process, for a scheduler that runs in it and for any workers that it starts."""
    with dask.config.set(dask_settings), _main_script_hidden(), _environment_restored(), _dask_log_quieted():
        warnings.filterwarnings("ignore", "Port .* is already in use")  # Dask picks another, and we show it.
        yield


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
    """Have each worker run `spawned.py`. multiprocessing would run the caller's main script again in each."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("shardmill.flows.clusters.spawned", None)
    try:
        yield
    finally:
        main.__spec__ = spec


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Undo the variables, such as OMP_NUM_THREADS=1, that Dask sets in this process for its workers to inherit."""
    names = [*dask.config.get(_OF_WORKERS_PROCESSES), "PYTHONHASHSEED"]
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
