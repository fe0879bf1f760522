"""Start or join a run's cluster only once there is work for it."""

import os
from contextlib import AbstractContextManager, ExitStack

from distributed import performance_report

from shardmill.errors import ShardmillError
from shardmill.flows.clusters import joined, local, named
from shardmill.flows.clusters.base import Cluster
from shardmill.options import RunOptions
from shardmill.options.run import has_local_workers


class LazyCluster:
    """The cluster that `run` describes. `get` connects to it, and `close` stops it if it is the run's own."""

    def __init__(self, run: RunOptions) -> None:
        self._run = run
        self._cluster: Cluster | None = None
        self._is_ready = False
        self._failure: ShardmillError | None = None
        self._until_closed = ExitStack()

    def start_early(self, tasks: int) -> Cluster:
        """Ask for the workers that so many tasks can use. They load while the caller goes on."""
        if self._cluster is None:
            self._cluster = self._open_once()
        self._cluster.grow(tasks)
        return self._cluster

    def get(self, tasks: int) -> Cluster:
        """Return the cluster, for a step with so many tasks. Only local workers are waited for, and only the first."""
        cluster = self.start_early(tasks)
        if self._is_ready:
            return cluster
        self._is_ready = True
        if isinstance(cluster, local.LocalWorkers):
            cluster.wait_for_workers()
        if report := self._run.report:
            os.makedirs(os.path.dirname(os.path.abspath(report)), exist_ok=True)
            self._until_closed.enter_context(cluster.client.as_current())
            self._until_closed.enter_context(performance_report(report))
        return cluster

    def close(self) -> None:
        self._cluster = None
        self._is_ready = False
        self._until_closed.close()

    def _open_once(self) -> Cluster:
        """Open the cluster. A failure is remembered, so that a workflow's later nodes don't each wait for it again."""
        if self._failure:
            raise self._failure
        try:
            return self._until_closed.enter_context(self._open())
        except ShardmillError as error:
            self._failure = error
            raise

    def _open(self) -> AbstractContextManager[Cluster]:
        if has_local_workers(self._run):
            return local.start(self._run)
        return named.start(self._run) if self._run.cluster else joined.join(self._run)
