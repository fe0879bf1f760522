"""Run a flow from this terminal.

Prefect's server, Dask's workers and this process's own imports each take seconds to start. So they are started side by
side, and each import waits until the function that needs it.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from shardmill.flows.server import ServerProcess
from shardmill.options import Job, RunOptions
from shardmill.options.run import has_local_workers

if TYPE_CHECKING:
    from shardmill.cli.terminal import Terminal
    from shardmill.report.summary import Summary
    from shardmill.tasks.plan.planner import Plan


@contextmanager
def terminal_run(server: ServerProcess | None = None) -> Iterator["Terminal"]:
    """Provide a Prefect server for the block. The terminal that it yields replaces Prefect's console log."""
    _silence_prefect()
    from shardmill.cli.terminal import Terminal
    from shardmill.flows.api import prefect_server

    with prefect_server(lambda: server or ServerProcess()), closing(Terminal()) as terminal:
        yield terminal


def launch_build(job: Job) -> "Summary":
    """Plan a job, and run it as a flow unless its dataset is up to date."""
    _silence_prefect()
    check_cluster(job.run)
    with ExitStack() as stack:
        server = _start_server_process(stack) if _is_sure_to_need_server(job) else None
        plan = _make_plan(job)
        if summary := _summary_without_flow(plan):
            return summary

        server = server or _start_server_process(stack)
        if server and _is_server_configured():  # A Prefect profile names one, which wasn't known before.
            server.close()
        elif server:
            server.go_on()  # It then opens its database while the workers start.
        from shardmill.flows.bodies import run_build
        from shardmill.flows.clusters.lazy import LazyCluster
        from shardmill.flows.definitions import build_dataset
        from shardmill.flows.runs import run_as

        cluster = stack.enter_context(closing(LazyCluster(job.run)))
        if has_local_workers(job.run) and plan.new_shards:
            cluster.start_early(plan.new_shards)
        terminal = stack.enter_context(terminal_run(server))
        body = partial(run_build, job, plan=plan, cluster=cluster if has_local_workers(job.run) else None)
        return run_as(build_dataset, dict(job), terminal, body)


def check_cluster(run: RunOptions) -> None:
    """Raise for a mistake in --cluster. Without that option, Dask isn't loaded for this."""
    if run.cluster:
        from shardmill.flows.clusters import named

        named.check_cluster(run)


def _is_sure_to_need_server(job: Job) -> bool:
    """Return whether to start the server before planning: for a first build, if that leaves no trace of a mistake."""
    is_first_build = "://" not in job.output and not os.path.exists(os.path.join(job.output, "manifests"))
    # Loading Prefect would create its folder.
    has_prefect_home = os.path.isdir(os.path.expanduser(os.environ.get("PREFECT_HOME", "~/.prefect")))
    return is_first_build and has_prefect_home


def _start_server_process(stack: ExitStack) -> ServerProcess | None:
    """Start an embedded server's process, which loads Prefect and then waits to be told to go on."""
    if os.environ.get("PREFECT_API_URL"):
        return None
    return stack.enter_context(closing(ServerProcess()))


def _make_plan(job: Job) -> "Plan":
    from shardmill.tasks.build.disk_space import check_writable
    from shardmill.tasks.plan.planner import make_plan
    from shardmill.tasks.run.executor import Executor

    executor = Executor(job.run)
    plan = executor.call("plan", lambda: make_plan(job))
    executor.watch("taking a lease", lambda: check_writable(plan))
    return plan


def _summary_without_flow(plan: "Plan") -> "Summary | None":
    """Return the build's summary if it has nothing to do, and there is no server that should be told so."""
    if plan.new_shards or plan.latest is None or _is_server_configured():
        return None
    from shardmill.cli.terminal import Terminal
    from shardmill.tasks.build.up_to_date import summary_if_up_to_date
    from shardmill.tasks.run.executor import Executor

    return Executor(plan.job.run).watch("looking for receipts", lambda: summary_if_up_to_date(plan, Terminal()))


def _is_server_configured() -> bool:
    from shardmill.flows.api import configured_url

    return bool(configured_url())


def _silence_prefect() -> None:
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
    logging.raiseExceptions = False  # Otherwise each line that a lost server didn't take would be printed.
