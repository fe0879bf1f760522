"""Start and stop the cluster that `run.cluster` describes, such as one on Slurm or Kubernetes.

That option has the cluster's `class`, and may have `adapt`, with the arguments of that method. All its other keys
are the class's own arguments.
"""

import difflib
import inspect
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distributed import Client

from shardmill.common.text import quoted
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
    if batch_jobs.submits_jobs(cluster_class):
        if not (run.workers or "adapt" in run.cluster or run.cluster.get("n_workers")):
            raise UsageError(f"{name} starts no worker unless it is told to. Set --workers to the number to ask for.")
        _check_names(cluster_class, run.cluster)
    return cluster_class


def _argument_names(any_class: type) -> set[str]:
    """Return the names that a class or any of its bases takes, since each passes on those that it doesn't know."""
    constructors = [vars(base)["__init__"] for base in any_class.__mro__ if "__init__" in vars(base)]
    return {name for constructor in constructors for name in inspect.signature(constructor).parameters}


def _check_names(cluster_class: Any, given: dict[str, Any]) -> None:
    """Raise for a key that neither a cluster of batch jobs nor its jobs take."""
    known = _argument_names(cluster_class) | _argument_names(cluster_class.job_cls)
    for name in given.keys() - known - set(_OUR_KEYS):
        close = difflib.get_close_matches(name, known, 1)
        remedy = f"Use {close[0]}." if close else "See its manual."
        raise UsageError(f"--cluster has {quoted(name)}, which {given['class']} doesn't take. {remedy}")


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
            else:
                arguments = _with_defaults(cluster_class, arguments, run)
            dask_cluster = stack.enter_context(cluster_class(**arguments))
            client = stack.enter_context(Client(dask_cluster, set_as_default=False))
            if "adapt" in run.cluster:
                dask_cluster.adapt(**run.cluster["adapt"])
        except Exception as error:
            raise ShardmillError(f"{run.cluster['class']} didn't start: {_causes(error)}. Check --cluster.") from None
        if guard:
            yield stack.enter_context(batch_jobs.BatchCluster(client, run, guard))
        else:
            yield OwnCluster(client, most_workers=run.workers or 0)


def _with_defaults(cluster_class: Any, given: dict[str, Any], run: RunOptions) -> dict[str, Any]:
    taken = inspect.signature(cluster_class).parameters
    arguments = dict(given)
    if "dashboard_address" in taken:
        arguments.setdefault("dashboard_address", run.dashboard_address)
    if "env" in taken:  # as dask-kubernetes' class does
        arguments["env"] = _with_our_variables(given.get("env") or {}, run)
    return arguments


def _with_our_variables(given: Any, run: RunOptions) -> Any:
    """Return an `env` argument with our settings in it. Kubernetes also takes a list of names and values."""
    ours = settings.as_variables(settings.of_cluster(run))
    if isinstance(given, dict):
        return ours | given
    return [*({"name": name, "value": value} for name, value in ours.items()), *given]


def _causes(error: BaseException) -> str:
    """Return an error with what caused it. Dask's own may say no more than that a worker failed to start."""
    text = str(error).rstrip(".")
    return f"{text}: {_causes(error.__cause__)}" if error.__cause__ else text
