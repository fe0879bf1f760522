"""The flows as Prefect sees them: their names and parameters."""

from typing import Any

from shardmill.config import EncodeOptions, Job, ReadOptions, RunOptions, WriteOptions, make_job, refuse_secrets
from shardmill.flows.executor import DaskExecutor
from shardmill.flows.reporter import PrefectReporter
from shardmill.flows.runs import is_deployed, reported, shardmill_flow
from shardmill.jobs import refuse_relative_paths
from shardmill.storage import Location
from shardmill.tasks.build import build
from shardmill.tasks.plan import Plan
from shardmill.tasks.summary import BuildResult, Summary
from shardmill.tasks.verify import VerifyResult, verify


@shardmill_flow("build-dataset")
def build_dataset(
    sources: list[str],
    output: str,
    tokenizer: str | None = "",  # with None, the form would hide the field behind a switch
    *,
    splits: dict[str, list[str]] = {},  # noqa: B006 (the form shows the default; nothing changes it)
    source_options: dict[str, Any] = {},  # noqa: B006
    output_options: dict[str, Any] = {},  # noqa: B006
    read: ReadOptions = ReadOptions(),  # noqa: B008
    encode: EncodeOptions = EncodeOptions(),  # noqa: B008
    write: WriteOptions = WriteOptions(),  # noqa: B008
    run: RunOptions = RunOptions(),  # noqa: B008
) -> BuildResult:
    """Tokenize the sources into Parquet shards, building only what is missing, and publish a version."""
    parameters = dict(locals())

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
        if is_deployed():
            refuse_relative_paths({"output": str(output).strip()})
        return run_verify(
            Location(str(output).strip(), output_options), version, RunOptions.model_validate(run or {}), reporter
        )

    return reported(body)


def run_build(job: Job, reporter: PrefectReporter, plan: Plan | None = None) -> Summary:
    summary = build(job, DaskExecutor(job.run, reporter), reporter, plan)
    reporter.announce(summary)
    return summary


def run_verify(root: Location, version: int | None, run: RunOptions, reporter: PrefectReporter) -> VerifyResult:
    result = verify(root, version, DaskExecutor(run, reporter), reporter)
    reporter.logger.info(str(result))
    return result
