"""What each flow does once its job is checked: call the plain function in `tasks/`, and report its result.

A `cluster` is one that a command or a workflow keeps open. Without one, the run starts or joins its own.
"""

from shardmill.flows.clusters.lazy import LazyCluster
from shardmill.flows.executor import DaskExecutor
from shardmill.flows.reporter import PrefectReporter
from shardmill.options import Job, RunOptions, VerifyJob
from shardmill.report.summary import Summary
from shardmill.storage import Location
from shardmill.tasks.build.protocol import build
from shardmill.tasks.export.plan import ExportPlan
from shardmill.tasks.export.protocol import ExportResult, export
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.verify import VerifyResult, verify


def run_build(
    job: Job, reporter: PrefectReporter, plan: Plan | None = None, cluster: LazyCluster | None = None
) -> Summary:
    summary = build(job, DaskExecutor(job.run, reporter, cluster), reporter, plan)
    reporter.announce(summary)
    return summary


def run_verify(job: VerifyJob, reporter: PrefectReporter) -> VerifyResult:
    result = verify(Location(job.output, job.output_options), job.version, DaskExecutor(job.run, reporter), reporter)
    reporter.logger.info(str(result))
    return result


def run_export(
    plan: ExportPlan, run: RunOptions, reporter: PrefectReporter, cluster: LazyCluster | None = None
) -> ExportResult:
    result = export(plan, DaskExecutor(run, reporter, cluster), reporter)
    reporter.logger.info(f"{result} To read it:\n{result.settings}")
    return result
