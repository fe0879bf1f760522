"""The three flows as Prefect sees them, with their names and parameters.

Each flow checks its parameters and then calls a `run_` function, which hands an executor and a reporter to the plain
function in `tasks/` that does the work. A command has checked and planned already, so it calls the `run_` function
itself, through `runs.run_as`.

The defaults of the parameters are shown in Prefect's form, and nothing changes them. That is why they can be mutable.
"""

from functools import partial
from typing import Any, Literal

from distributed import Client

from shardmill.flows.executor import DaskExecutor
from shardmill.flows.reporter import PrefectReporter
from shardmill.flows.runs import is_deployed, reported, shardmill_flow
from shardmill.options import CurateOptions, EncodeOptions, Job, ReadOptions, RunOptions, WriteOptions, make_job
from shardmill.options.job_file import refuse_relative_paths
from shardmill.options.secrets import refuse_secrets
from shardmill.report.summary import BuildResult, Summary
from shardmill.storage import Location
from shardmill.tasks.build.protocol import build
from shardmill.tasks.export.plan import ExportPlan, plan_export
from shardmill.tasks.export.protocol import ExportResult, export
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.verify import VerifyResult, verify


@shardmill_flow("build-dataset")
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

    def body(reporter: PrefectReporter) -> BuildResult:
        job = make_job(parameters)
        if is_deployed():
            refuse_relative_paths(job.model_dump())
        return run_build(job, reporter).result

    return reported(body)


@shardmill_flow("verify-dataset", version="The version to check. The latest if unset.")
def verify_dataset(
    output: str,
    *,
    version: int | None = None,
    output_options: dict[str, Any] = {},  # noqa: B006
    run: RunOptions = RunOptions(),  # noqa: B008
) -> VerifyResult:
    """Check the size, checksum and counts of every file of a version. Fails if any is bad."""

    def body(reporter: PrefectReporter) -> VerifyResult:
        refuse_secrets([output, output_options])
        root = _location(output, output_options)
        return run_verify(root, version, _run_options(run), reporter)

    return reported(body)


@shardmill_flow(
    "export-dataset",
    dataset="The dataset's folder or URL. In a deployment, a path is absolute.",
    output="The folder or URL for the exported files. In a deployment, a path is absolute.",
    to="The trainer's format, or plain Parquet. bin is nanoGPT's.",
    version="The version to export. The latest if unset.",
    tokens_only="Leave out kept columns, and any loss mask.",
    shuffle="Shuffle the rows of the training splits. If unset, that is done for nanotron, or if there is a seed.",
    seed="Decides the shuffled order. 0 if unset.",
    replace="Remove an export of other data from the output first.",
    source_options="Non-secret fsspec settings for the dataset.",
)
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

    def body(reporter: PrefectReporter) -> ExportResult:
        refuse_secrets([str(dataset).strip(), str(output).strip(), source_options, output_options])
        make_plan = partial(
            plan_export,
            root=_location(dataset, source_options),
            output=_location(output, output_options),
            to=to,
            version=version,
            tokens_only=tokens_only,
            shuffle=shuffle,
            seed=seed,
            replace=replace,
        )
        run_options = _run_options(run)
        plan = DaskExecutor(run_options, reporter).call("plan", make_plan)
        return run_export(plan, run_options, reporter)

    return reported(body)


def run_build(job: Job, reporter: PrefectReporter, plan: Plan | None = None, client: Client | None = None) -> Summary:
    """Build within a flow run. A command passes the plan that it has made, and a local cluster that it has started."""
    summary = build(job, DaskExecutor(job.run, reporter, client), reporter, plan)
    reporter.announce(summary)
    return summary


def run_verify(root: Location, version: int | None, run: RunOptions, reporter: PrefectReporter) -> VerifyResult:
    result = verify(root, version, DaskExecutor(run, reporter), reporter)
    reporter.logger.info(str(result))
    return result


def run_export(plan: ExportPlan, run: RunOptions, reporter: PrefectReporter) -> ExportResult:
    result = export(plan, DaskExecutor(run, reporter), reporter)
    reporter.logger.info(f"{result} To read it:\n{result.settings}")
    return result


def _location(url: str, options: dict[str, Any]) -> Location:
    """Return the place that a parameter names. Python may pass a Path, and a form may add white space."""
    url = str(url).strip()
    if is_deployed():
        refuse_relative_paths({"output": url})
    return Location(url, options)


def _run_options(run: RunOptions | dict[str, Any] | None) -> RunOptions:
    """Return the parameter `run` as its model. Prefect passes on whatever the caller or the form gave."""
    return RunOptions.model_validate(run or {})
