"""Run a flow from this terminal. Its server, its workers and this process start at once, as each takes seconds."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from shardmill.flows.server import ServerProcess
from shardmill.options import Job

if TYPE_CHECKING:
    from shardmill.cli.terminal import Terminal
    from shardmill.tasks.build.summary import Summary
    from shardmill.tasks.plan.planner import Plan


@contextmanager
def terminal_run(server: ServerProcess | None = None) -> Iterator["Terminal"]:
    """The terminal shows the flow's messages, in place of Prefect's log."""
    _silence_prefect()
    from shardmill.cli.terminal import Terminal
    from shardmill.flows.api import prefect_server

    with prefect_server(lambda: server or ServerProcess()), closing(Terminal()) as terminal:
        yield terminal


def launch_build(job: Job) -> "Summary":
    _silence_prefect()
    with ExitStack() as stack:

        def launch_server() -> ServerProcess | None:
            """Only Prefect knows of a server that a profile names. This one is then never let go on."""
            return None if os.environ.get("PREFECT_API_URL") else stack.enter_context(closing(ServerProcess()))

        is_first = "://" not in job.output and not os.path.exists(os.path.join(job.output, "manifests"))
        # Loading Prefect would create its folder, and a mistake should leave nothing behind.
        has_home = os.path.isdir(os.path.expanduser(os.environ.get("PREFECT_HOME", "~/.prefect")))
        server = launch_server() if is_first and has_home else None
        from shardmill.tasks.build.disk_space import check_writable
        from shardmill.tasks.plan.planner import make_plan
        from shardmill.tasks.run.executor import watch

        plan = watch("the plan step", lambda: make_plan(job), job.run.stall_timeout)
        watch("taking a lease", lambda: check_writable(plan), job.run.stall_timeout)
        if summary := _answer_at_once(plan):
            return summary
        server = server or launch_server()
        if server and _is_server_configured():
            server.close()
        elif server:
            server.go_on()  # now, so that it opens its database while the workers start
        from shardmill.flows.definitions import build_dataset, run_build
        from shardmill.flows.local_cluster import started_early
        from shardmill.flows.runs import run_as

        with started_early(job.run, plan.new_shards) as client, terminal_run(server) as terminal:
            return run_as(build_dataset, dict(job), terminal, lambda reporter: run_build(job, reporter, plan, client))


def _answer_at_once(plan: "Plan") -> "Summary | None":
    """If there is nothing to do, and no server that should be told so."""
    if plan.new_shards or plan.latest is None or plan.job.write.repair:
        return None
    from shardmill.cli.terminal import Terminal
    from shardmill.tasks.build.protocol import build_if_idle

    return None if _is_server_configured() else build_if_idle(plan, Terminal())


def _is_server_configured() -> bool:
    from shardmill.flows.api import configured_url

    return bool(configured_url())


def _silence_prefect() -> None:
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
    logging.raiseExceptions = False  # or each line that a lost server didn't take would be printed
