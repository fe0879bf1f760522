"""The options that say where the work runs."""

from shardmill.options.declare import Options, Path, Size, option


class RunOptions(Options):
    """Where the work runs. None of this changes the rows."""

    workers: int | None = option(None, "Local worker processes. If unset, as many cores as fit in memory.", "N", ge=1)
    worker_memory: Size = option("1GiB", "The memory for each worker.", "SIZE")
    retries: int = option(3, "Further tries for a shard after a transient fault.", "N", ge=0)
    stall_timeout: float = option(
        600.0, "The seconds without progress after which work is stopped and tried again.", "SECONDS", gt=0
    )
    scheduler: str | None = option(None, "An existing Dask scheduler to use instead of local workers.", "ADDRESS")
    dashboard_address: str = option("127.0.0.1:8787", "Where the local Dask dashboard listens.", "HOST:PORT")
    report: Path | None = option(None, "Save Dask's performance report here.", "FILE.html")
