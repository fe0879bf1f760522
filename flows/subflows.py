"""Run the nodes of a workflow as subflows on one cluster. Prefect's UI shows them as a graph."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any
from uuid import UUID

import httpx
from prefect import Flow
from prefect.client.schemas.objects import StateDetails
from prefect.exceptions import CancelledRun
from prefect.states import Cancelled, Completed

from shardmill.common.markdown import code_block
from shardmill.errors import ShardmillError
from shardmill.flows.bodies import run_build, run_export
from shardmill.flows.clusters.lazy import LazyCluster
from shardmill.flows.executor import DaskExecutor
from shardmill.flows.reporter import PrefectReporter
from shardmill.flows.runs import current_run, reported, with_body
from shardmill.options import ExportJob, Job
from shardmill.options.workflow import Node, Workflow
from shardmill.report.summary import Summary
from shardmill.tasks.export.plan import plan_export
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.workflow.protocol import NodeResult, NodeRunner, WorkflowRun, run_nodes


def run_subflows(
    workflow: Workflow,
    reporter: PrefectReporter,
    *,
    build_flow: Flow[..., Any],
    export_flow: Flow[..., Any],
    terminal: Reporter | None = None,
) -> WorkflowRun:
    """Run a workflow within a flow run. If any node fails, this raises once the others have run."""
    with closing(LazyCluster(workflow.run)) as cluster:
        runner = _SubflowRunner({Job: build_flow, ExportJob: export_flow}, cluster, terminal)
        finished = run_nodes(workflow, runner)
    reporter.add_report(code_block(finished.describe()), "Workflow report")
    finished.raise_if_failed()
    reporter.logger.info(finished.describe())
    reporter.tag(has_published=finished.has_written)
    return finished


class _SubflowRunner(NodeRunner):
    def __init__(self, flows: dict[type, Flow[..., Any]], cluster: LazyCluster, terminal: Reporter | None) -> None:
        self._flows = flows
        self._cluster = cluster
        self._terminal = terminal or Reporter()
        self._run_ids: dict[str, UUID] = {}  # of each subflow, by its node's name

    def run(self, node: Node, job: Job | ExportJob) -> NodeResult:
        self._terminal.note(f"== {node.name}")
        try:
            result = self._as_subflow(node, job, partial(reported, partial(self._work, job), self._terminal))
        except ShardmillError as error:
            first_line = node.worded(str(error)).partition("\n")[0]
            self._terminal.note(f"Failed: {first_line}")
            raise
        for line in (result.facts if isinstance(result, Summary) else str(result)).split("\n"):
            self._terminal.note(line)
        return result

    def skip(self, node: Node, reason: str) -> None:
        with suppress(CancelledRun, ShardmillError):
            self._as_subflow(node, node.job, lambda: Cancelled(name="Skipped", message=f"It was {reason}."))

    def _work(self, job: Job | ExportJob, reporter: PrefectReporter) -> NodeResult:
        if isinstance(job, Job):
            return run_build(job, reporter, cluster=self._cluster)
        plan = DaskExecutor(job.run, reporter).call("plan", partial(plan_export, job, follows_dataset=True))
        return run_export(plan, job.run, reporter, self._cluster)

    def _as_subflow(self, node: Node, job: Job | ExportJob, body: Callable[[], Any]) -> NodeResult:
        def noted_body() -> Any:
            self._run_ids[node.name] = current_run().id
            return body()

        # These states only draw the arrows. With a failed one, Prefect would leave the subflow Pending for good.
        # The field is for a task run's id, but the graph knows a subflow by its flow run's.
        upstream: list[Any] = [
            Completed(data=name, state_details=StateDetails(task_run_id=self._run_ids.get(name)))
            for name in node.upstream
        ]
        subflow = with_body(self._flows[type(job)], noted_body, run_name=node.name)
        try:
            result: NodeResult = subflow(**dict(job), wait_for=upstream)
        except httpx.HTTPError as error:
            raise ShardmillError(f"it can't start without Prefect's server: {error}. Run it again.") from None
        return result
