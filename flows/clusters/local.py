"""Start, grow and repair the Dask cluster that a run has on its own machine when no scheduler is named.

A *nanny* is what Dask has beside each worker process, to start it and to start another if it dies.
"""

import logging
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dask.system import cpu_count
from distributed import Client, LocalCluster
from distributed.system import memory_limit

from shardmill.common.text import parse_size
from shardmill.flows.clusters import dashboard, settings
from shardmill.flows.clusters.base import Cluster, OwnCluster
from shardmill.options import RunOptions
from shardmill.options.budget import Budget


def default_workers(budget: Budget) -> int:
    """Return how many workers this machine has the cores and the memory for, within any container's limits."""
    return int(min(cpu_count(), budget.workers_in(memory_limit())))


@contextmanager
def start(run: RunOptions) -> Iterator[Cluster]:
    """Yield a new local cluster, which has no workers until it grows. The block's end stops them."""
    budget = Budget(parse_size(run.worker_memory))
    with (
        settings.applied(settings.of_cluster(run)),
        tempfile.TemporaryDirectory() as scratch,
        LocalCluster(
            n_workers=0,
            threads_per_worker=1,
            memory_limit=budget.total,
            host="127.0.0.1",
            dashboard_address=run.dashboard_address,
            scheduler_kwargs={"dashboard": False},
            worker_dashboard_address=None,
            local_directory=scratch,
            silence_logs=logging.CRITICAL,
        ) as dask_cluster,
        Client(dask_cluster, set_as_default=False) as client,
    ):
        dashboard.load_on_first_visit(dask_cluster.scheduler)
        yield LocalWorkers(client, most_workers=run.workers or default_workers(budget))


class LocalWorkers(OwnCluster):
    def wait_for_workers(self) -> None:
        """Wait until every worker has started. `Client.wait_for_workers` would wait for ever for one that can't."""

        async def wait() -> None:
            await self.dask_cluster
            for nanny in list(self.dask_cluster.workers.values()):
                await nanny  # This raises if its worker couldn't start.

        self.client.sync(wait)

    def replace_worker(self, address: str) -> bool:
        """Kill the worker, so that its nanny starts another."""
        for nanny in self.dask_cluster.workers.values():
            if nanny.worker_address == address and nanny.pid:
                with suppress(ProcessLookupError):
                    os.kill(nanny.pid, signal.SIGKILL)
        return True
