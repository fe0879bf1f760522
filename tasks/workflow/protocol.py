"""Run a workflow's nodes one after another, each on the very versions that those before it have published.

A node that fails stops those that depend on it. The others still run.
"""

from dataclasses import dataclass, field

from shardmill.common.text import plural
from shardmill.errors import ShardmillError
from shardmill.format.versions import with_version
from shardmill.options import ExportJob, Job
from shardmill.options.workflow import Node, Workflow
from shardmill.report.summary import BuildResult, Summary
from shardmill.storage import Location
from shardmill.tasks.build.protocol import build
from shardmill.tasks.export.plan import plan_export
from shardmill.tasks.export.protocol import ExportResult, export
from shardmill.tasks.run.executor import Executor
from shardmill.tasks.run.reporter import Reporter

NodeResult = Summary | ExportResult


class NodeRunner:
    """Runs each node in this process. flows/ has the subclass that makes each a subflow."""

    def run(self, node: Node, job: Job | ExportJob) -> NodeResult:
        """Run a node. `job` is its own, but with the versions to read."""
        if isinstance(job, Job):
            return build(job, Executor(job.run), Reporter())
        return export(plan_export(job, follows_dataset=True), Executor(job.run), Reporter())

    def skip(self, node: Node, reason: str) -> None:
        pass


@dataclass
class WorkflowRun:
    """What has become of a workflow's nodes, by their names."""

    workflow: Workflow
    results: dict[str, NodeResult] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why each wasn't run

    @property
    def has_written(self) -> bool:
        """Whether any node has published a version, or exported one."""
        results = self.plain_results().values()
        return any(result.published if isinstance(result, BuildResult) else result.parts_written for result in results)

    def plain_results(self) -> dict[str, BuildResult | ExportResult]:
        return {name: result.result if isinstance(result, Summary) else result for name, result in self.results.items()}

    def describe(self) -> str:
        """Return a line for each node."""
        width = max(len(node.name) for node in self.workflow.nodes)
        return "\n".join(f"{node.name:<{width}}  {self._status_of(node.name)}" for node in self.workflow.nodes)

    def raise_if_failed(self) -> None:
        causes = []
        for node in self.workflow.nodes:
            error = self.errors.get(node.name)
            if isinstance(error, ShardmillError):
                causes.append(f"{node.title} failed: {node.worded(str(error))}")
            elif error is not None:  # A bug needs its traceback.
                raise error
        if causes:
            raise ShardmillError("\n".join([*causes, "", self.describe()]))

    def _status_of(self, name: str) -> str:
        if name in self.errors:
            return "failed"
        if name in self.skipped:
            return self.skipped[name]
        result = self.results[name]
        if isinstance(result, ExportResult):
            verb = "exported" if result.parts_written else "up to date with"
            return f"{verb} version {result.version}: {result.output}"
        built = result.result
        verb = "published" if built.published else "up to date at"
        return f"{verb} version {built.version}, {plural(built.rows, 'row')}: {built.output}"


def run_nodes(workflow: Workflow, runner: NodeRunner) -> WorkflowRun:
    """Run every node that can be run. This doesn't raise for one that fails: call `raise_if_failed` for that."""
    run = WorkflowRun(workflow)
    versions: dict[str, str] = {}  # URL@VERSION, by the output of each build that has ended well
    for node in workflow.nodes:
        unfinished = [other for other in workflow.upstream_of(node) if other.name not in run.results]
        if unfinished:
            run.skipped[node.name] = f"not run, since it needs {unfinished[0].title}"
            runner.skip(node, run.skipped[node.name])
            continue
        try:
            result = runner.run(node, node.reading(versions))
        except Exception as error:
            run.errors[node.name] = error
            continue
        run.results[node.name] = result
        if isinstance(result, Summary):
            versions[node.output] = with_version(Location(node.job.output), result.result.version)
    return run
