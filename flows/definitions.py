"""The flows as Prefect sees them, with their names and parameters.

Each flow checks its parameters and then calls a function of `bodies.py`, which hands an executor and a reporter to the
plain function in `tasks/` that does the work. A command has checked and planned already, so it calls that function
itself, through `runs.run_as`.

The defaults of the parameters are shown in Prefect's form, and nothing changes them. That is why they can be mutable.
"""

from functools import partial
from typing import Any, Literal, TypeVar

from shardmill.flows.bodies import run_build, run_export, run_verify
from shardmill.flows.clusters.named import check_cluster
from shardmill.flows.executor import DaskExecutor
from shardmill.flows.reporter import PrefectReporter
from shardmill.flows.runs import is_deployed, reported, shardmill_flow
from shardmill.flows.subflows import run_subflows
from shardmill.options import (
    CurateOptions,
    EncodeOptions,
    ExportJob,
    Job,
    ReadOptions,
    RunOptions,
    VerifyJob,
    WriteOptions,
    make_options,
)
from shardmill.options.job_file import refuse_relative_paths
from shardmill.options.workflow import WorkflowOptions, make_workflow
from shardmill.report.summary import BuildResult
from shardmill.tasks.export.plan import plan_export
from shardmill.tasks.export.protocol import ExportResult
from shardmill.tasks.verify import VerifyResult
from shardmill.tasks.workflow.rehearsal import check_workflow

J = TypeVar("J", Job, VerifyJob, ExportJob)


@shardmill_flow("build-dataset", Job)
def build_dataset(
    sources: list[str],
    output: str,
    tokenizer: str | None = "",  # With None as its default, the form would hide the field behind a switch.
    *,
    splits: dict[str, list[str]] = {},  # noqa: B006
    source_options: dict[str, Any] = {},  # noqa: B006
    output_options: dict[str, Any] = {},  # noqa: B006
    read: ReadOptions = ReadOptions(),  # noqa: B008
    curate: CurateOptions = CurateOptions(),  # noqa: B008
    encode: EncodeOptions = EncodeOptions(),  # noqa: B008
    write: WriteOptions = WriteOptions(),  # noqa: B008
    run: RunOptions = RunOptions(),  # noqa: B008
) -> BuildResult:
    """Tokenize the sources into Parquet shards, building only what is missing, and publish a version."""
    parameters = dict(locals())  # Nothing but the parameters is defined yet.

    return reported(lambda reporter: run_build(_checked(Job, parameters), reporter).result)


@shardmill_flow("verify-dataset", VerifyJob)
def verify_dataset(
    output: str,
    *,
    version: int | None = None,
    output_options: dict[str, Any] = {},  # noqa: B006
    run: RunOptions = RunOptions(),  # noqa: B008
) -> VerifyResult:
    """Check the size, checksum and counts of every file of a version. Fails if any is bad."""
    parameters = dict(locals())
    return reported(lambda reporter: run_verify(_checked(VerifyJob, parameters), reporter))


@shardmill_flow("export-dataset", ExportJob)
def export_dataset(
    dataset: str,
    output: str,
    to: Literal["megatron", "nanotron", "bin", "parquet"],
    *,
    version: int | None = None,
    tokens_only: bool = False,
    shuffle: bool | None = None,
    seed: int | None = None,
    replace: bool = False,
    source_options: dict[str, Any] = {},  # noqa: B006
    output_options: dict[str, Any] = {},  # noqa: B006
    run: RunOptions = RunOptions(),  # noqa: B008
) -> ExportResult:
    """Write a version as another trainer's files or as plain Parquet, going on from any that are already there."""
    parameters = dict(locals())

    def body(reporter: PrefectReporter) -> ExportResult:
        job = _checked(ExportJob, parameters)
        plan = DaskExecutor(job.run, reporter).call("plan", partial(plan_export, job))
        return run_export(plan, job.run, reporter)

    return reported(body)


@shardmill_flow("run-workflow", WorkflowOptions)
def run_workflow(
    *,
    builds: dict[str, Any] = {},  # noqa: B006
    exports: dict[str, Any] = {},  # noqa: B006
    run: RunOptions = RunOptions(),  # noqa: B008
) -> dict[str, BuildResult | ExportResult]:
    """Run several builds and exports on one cluster, each after those whose outputs it reads."""
    parameters = dict(locals())

    def body(reporter: PrefectReporter) -> dict[str, BuildResult | ExportResult]:
        workflow = make_workflow(parameters)
        if is_deployed():
            for node in workflow.nodes:
                refuse_relative_paths(node.job.model_dump())
        check_cluster(workflow.run)
        DaskExecutor(workflow.run, reporter).call("check", partial(check_workflow, workflow))
        finished = run_subflows(workflow, reporter, build_flow=build_dataset, export_flow=export_dataset)
        return finished.plain_results()

    return reported(body)


def _checked(model: type[J], parameters: dict[str, Any]) -> J:
    """Return the job that a flow's parameters describe, or raise."""
    job = make_options(model, parameters)
    if is_deployed():
        refuse_relative_paths(job.model_dump())
    check_cluster(job.run)
    return job
