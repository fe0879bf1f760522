"""Run many Dask workers in one process, for the simulation of a large cluster: ADDRESS WORKERS THREADS."""

import asyncio
import gc
import sys

import dask
from distributed import Worker

from shardmill.flows.clusters import settings
from shardmill.options import RunOptions

# On a real cluster each worker watches itself, on a core of its own.
WITHOUT_MONITORING = {
    "distributed.admin.tick.interval": "60s",
    "distributed.admin.system-monitor.interval": "60s",
    "distributed.worker.memory.monitor-interval": "60s",
}


async def main(address, workers, threads):
    options = {"nthreads": threads, "memory_limit": None, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    started = [await Worker(address, dashboard=False, **options) for _ in range(workers)]
    for worker in started:
        for chore in ("find-missing", "ticks", "shift_counters"):  # None of these sends a message.
            worker.periodic_callbacks[chore].stop()
    gc.disable()  # Each search for cycles would go through all of these workers, and hold them all up.
    print("ready", flush=True)
    await started[0].finished()


with dask.config.set(settings.of_cluster(RunOptions()) | WITHOUT_MONITORING):
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
