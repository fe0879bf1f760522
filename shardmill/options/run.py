"""The options that say where the work runs."""

from typing import Any, Self

from pydantic import field_validator, model_validator

from shardmill.errors import UsageError
from shardmill.options.declare import Options, Path, Size, StoreOptions, option


class RunOptions(Options):
    """Where the work runs. None of this changes the rows."""

    workers: int | None = option(
        None, "The worker processes to start. If unset, as many of this machine's cores as fit in memory.", "N", ge=1
    )
    worker_memory: Size = option("1GiB", "The memory for each worker.", "SIZE")
    retries: int = option(3, "Further tries for a shard after a transient fault.", "N", ge=0)
    stall_timeout: float = option(
        600.0, "The seconds without progress after which work is stopped and tried again.", "SECONDS", gt=0
    )
    scheduler: str | None = option(None, "An existing Dask scheduler to use instead of local workers.", "ADDRESS")
    scheduler_file: Path | None = option(None, "The file in which such a scheduler has written its address.", "FILE")
    cluster: StoreOptions = option(
        {},
        "A Dask cluster to start and stop: its class, such as dask_jobqueue.SLURMCluster, and that class's settings.",
        "KEY=VALUE",
    )
    dashboard_address: str = option(
        "127.0.0.1:8787", "Where the dashboard of the run's own scheduler listens.", "HOST:PORT"
    )
    report: Path | None = option(None, "Save Dask's performance report here.", "FILE.html")

    @field_validator("cluster")
    @classmethod
    def _check_cluster(cls, cluster: dict[str, Any]) -> dict[str, Any]:
        name = cluster.get("class")
        if cluster and not (isinstance(name, str) and "." in name):
            raise UsageError("it needs a class with its module, as in class: dask_jobqueue.SLURMCluster.")
        if not isinstance(cluster.get("adapt", {}), dict):
            raise UsageError("its adapt must map names to values, as in adapt: {maximum: 100}.")
        return cluster

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.scheduler, self.scheduler_file, self.cluster))) > 1:
            raise UsageError("--scheduler, --scheduler-file and --cluster each say where the work runs. Give one.")
        if self.workers and "adapt" in self.cluster:
            raise UsageError("--workers and the cluster's adapt each say how many workers to have. Give one.")
        return self


def has_local_workers(run: RunOptions) -> bool:
    """Return whether the run starts its workers on its own machine."""
    return not (run.scheduler or run.scheduler_file or run.cluster)
