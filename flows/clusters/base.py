"""What the flow may ask of any kind of cluster."""

from collections.abc import Collection
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from distributed import Client, Scheduler

from shardmill.errors import ShardmillError

SCHEDULER_LOST = "the Dask scheduler was lost. Run the same command again: finished shards are kept."


class WorkerInfo(NamedTuple):
    name: str
    threads: int
    memory_limit: int | None


class Census(NamedTuple):
    """What the scheduler knows at one moment."""

    workers: dict[str, WorkerInfo]  # by address
    holders: dict[Any, str]  # the address of the worker that has each of the tasks that were asked about, by key


class Cluster:
    """A connected cluster. This base class is one that we don't own, and so can't grow or repair."""

    def __init__(self, client: Client) -> None:
        self.client = client

    @property
    def is_connected(self) -> bool:
        return bool(self.client.status == "running")

    @property
    def dashboard_link(self) -> str:
        """The URL of Dask's dashboard. Asking for it raises KeyError if the scheduler has none."""
        return str(self.client.dashboard_link)

    def grow(self, tasks: int) -> None:
        """Ask for the workers that a step with so many tasks can use."""

    def replace_worker(self, address: str) -> bool:
        """Have a stuck worker replaced. Return whether it is sure to take no further task."""
        return False

    def expects_workers(self) -> bool:
        """Return whether workers are known to be on their way. Raise if it is known that none will come."""
        return False

    def census(self, timeout: float, keys: Collection[Any] = (), spent_topic: str = "") -> Census:
        """Ask the scheduler for its workers, and for those that hold these tasks.

        It also forgets the events of `spent_topic`, of which it would otherwise keep the last thousand for good.
        """
        try:
            workers, holders = self.client.run_on_scheduler(_census, list(keys), spent_topic, callback_timeout=timeout)
        except (OSError, CancelledError, RuntimeError, AttributeError):
            raise ShardmillError(SCHEDULER_LOST) from None
        return Census(
            workers={address: WorkerInfo(*fields) for address, fields in workers.items()},
            holders={key: address for key, address in zip(keys, holders, strict=True) if address},
        )


class OwnCluster(Cluster):
    """A cluster that the run has started. It grows to `most_workers`, as far as there are tasks for them."""

    def __init__(self, client: Client, most_workers: int) -> None:
        super().__init__(client)
        self.dask_cluster: Any = client.cluster
        self._most_workers = most_workers
        self._asked_for = 0

    def grow(self, tasks: int) -> None:
        wanted = min(self._most_workers, tasks)
        if wanted > self._asked_for:
            self._asked_for = wanted
            self.dask_cluster.scale(wanted)


def _census(keys: list[Any], spent_topic: str, dask_scheduler: Scheduler) -> tuple[dict[str, Any], list[str | None]]:
    """Return the fields of a `Census`. This runs on the scheduler.

    `Client.scheduler_info` would send kilobytes of metrics for each worker.
    """
    dask_scheduler._broker.truncate(spent_topic)  # noqa: SLF001 (Dask has no public way to forget events.)
    workers = {
        address: (str(worker.name), worker.nthreads, worker.memory_limit)
        for address, worker in dask_scheduler.workers.items()
    }
    tasks = [dask_scheduler.tasks.get(key) for key in keys]
    return workers, [task.processing_on.address if task and task.processing_on else None for task in tasks]
