"""Start and stop the cluster that `run.cluster` describes, such as one on Slurm or Kubernetes.

That option has the cluster's `class`, and may have `adapt`, with the arguments of that method. All its other keys
are the class's own arguments.
"""

import inspect
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distributed import Client

from shardmill.errors import ShardmillError, UsageError, missing_extra
from shardmill.flows.clusters import batch_jobs, settings
from shardmill.flows.clusters.base import Cluster, OwnCluster
from shardmill.flows.clusters.job_guard import JobGuard
from shardmill.options import RunOptions

_OUR_KEYS = ("class", "adapt")


def check_cluster(run: RunOptions) -> None:
    """Raise if `run.cluster` has a mistake that shows without starting it."""
    if run.cluster:
        _find_class(run)


def _find_class(run: RunOptions) -> Any:
    name = run.cluster["class"]
    try:
        cluster_class = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        if isinstance(error, ImportError) and name.startswith("dask_jobqueue."):
            raise missing_extra("jobqueue", f"--cluster names {name}") from None
        raise UsageError(
            f"--cluster names {name}, which can't be imported: {error}. Check it, or install it."
        ) from None
    if not (inspect.isclass(cluster_class) and hasattr(cluster_class, "scale")):
        raise UsageError(f"--cluster names {name}, which is no class of Dask clusters. Check it.")
    is_sized = run.workers or "adapt" in run.cluster or run.cluster.get("n_workers")
    if batch_jobs.submits_jobs(cluster_class) and not is_sized:
        raise UsageError(f"{name} starts no worker unless it is told to. Set --workers to the number to ask for.")
    return cluster_class


@contextmanager
def start(run: RunOptions) -> Iterator[Cluster]:
    """Yield the cluster without waiting for its workers. The block's end stops them."""
    cluster_class = _find_class(run)
    arguments = {name: value for name, value in run.cluster.items() if name not in _OUR_KEYS}
    guard = None
    with ExitStack() as stack:
        stack.enter_context(settings.applied(settings.of_cluster(run)))
        try:
            if batch_jobs.submits_jobs(cluster_class):
                guard = stack.enter_context(JobGuard(cluster_class.job_cls.cancel_command or "kill"))
                arguments = batch_jobs.with_defaults(cluster_class, arguments, run, guard)
            elif "env" in inspect.signature(cluster_class).parameters:  # as dask-kubernetes' class has
                arguments["env"] = _with_our_variables(arguments.get("env") or {}, run)
            dask_cluster = stack.enter_context(cluster_class(**arguments))
            client = stack.enter_context(Client(dask_cluster, set_as_default=False))
            if "adapt" in run.cluster:
                dask_cluster.adapt(**run.cluster["adapt"])
        except Exception as error:
            raise ShardmillError(f"{run.cluster['class']} didn't start: {error}. Check --cluster.") from None
        if guard:
            yield stack.enter_context(batch_jobs.BatchCluster(client, run, guard))
        else:
            yield OwnCluster(client, most_workers=run.workers or 0)


def _with_our_variables(given: Any, run: RunOptions) -> Any:
    """Return an `env` argument with our settings in it. Kubernetes also takes a list of names and values."""
    ours = settings.as_variables(settings.of_cluster(run))
    if isinstance(given, dict):
        return ours | given
    return [*({"name": name, "value": value} for name, value in ours.items()), *given]
