"""The flows as Prefect sees them: their names and parameters."""

import copy
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from shardmill.config import EncodeOptions, Job, ReadOptions, RunOptions, WriteOptions, make_job, refuse_secrets
from shardmill.errors import UsageError
from shardmill.flows.executor import MOST_IN_FLIGHT, DaskExecutor
from shardmill.flows.reporter import PrefectReporter
from shardmill.jobs import refuse_relative_paths
from shardmill.storage import Location
from shardmill.tasks.build import build
from shardmill.tasks.plan import Plan
from shardmill.tasks.reporter import Reporter
from shardmill.tasks.summary import BuildResult, Summary
from shardmill.tasks.verify import VerifyResult, verify

P = ParamSpec("P")
R = TypeVar("R")


class _DiscreetFlow(Flow[P, R]):
    """Prefect records the parameters before the flow can refuse a secret among them."""

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return super().serialize_parameters({name: _recordable(value) for name, value in parameters.items()})


def _recordable(value: Any) -> Any:
    try:
        return refuse_secrets(value)
    except UsageError:
        return "<refused: it holds a secret>"


def _flow(name: str, **descriptions: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    def run_name() -> str:
        output = str(_recordable(flow_run.parameters.get("output"))).rstrip("/")
        return output.rpartition("/")[2] or name

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        # Prefect's form takes each parameter's description from the docstring.
        described = {key: field.description for key, field in Job.model_fields.items()} | descriptions
        names = [key for key in function.__annotations__ if key != "return"]
        summary = function.__doc__
        function.__doc__ = f"{summary}\n\nArgs:\n" + "".join(f"    {key}: {described[key]}\n" for key in names)
        return _DiscreetFlow(
            function,
            name=name,
            description=summary,
            flow_run_name=run_name,
            task_runner=ThreadPoolTaskRunner(max_workers=MOST_IN_FLIGHT),
            validate_parameters=False,  # make_job does, with plainer messages
            persist_result=False,
        )

    return decorate


@_flow("build-dataset")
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
    job = make_job(locals())
    if _is_deployed():
        refuse_relative_paths(job.model_dump())
    return run_build(job).result


@_flow("verify-dataset", version="The version to check. The latest if unset.")
def verify_dataset(
    output: str,
    *,
    version: int | None = None,
    output_options: dict[str, Any] = {},  # noqa: B006
    run: RunOptions = RunOptions(),  # noqa: B008
) -> VerifyResult:
    """Check the size, checksum and counts of every file of a version. Fails if any is bad."""
    refuse_secrets([output, output_options])
    if _is_deployed():
        refuse_relative_paths({"output": output})
    return run_verify(Location(output, output_options), version, RunOptions.model_validate(run or {}))


def run_build(job: Job, terminal: Reporter | None = None, plan: Plan | None = None) -> Summary:
    reporter = PrefectReporter(terminal)
    summary = build(job, DaskExecutor(job.run, reporter), reporter, plan)
    reporter.announce(summary)
    return summary


def run_verify(root: Location, version: int | None, run: RunOptions, terminal: Reporter | None = None) -> VerifyResult:
    reporter = PrefectReporter(terminal)
    result = verify(root, version, DaskExecutor(run, reporter), reporter)
    reporter.logger.info(str(result))
    return result


def run_as(flow: Flow[..., Any], parameters: dict[str, Any], body: Callable[[], R]) -> R:
    """Run `body` as a run of the flow. That is how a command passes what is no parameter: its terminal and plan."""
    bound: Any = copy.copy(flow)
    bound.fn = wraps(flow.fn)(lambda *_, **__: body())
    try:
        result: R = bound(**parameters)
    except TerminationSignal:
        sys.exit(143)
    return result


def _is_deployed() -> bool:
    context = FlowRunContext.get()
    return bool(context and context.flow_run and context.flow_run.deployment_id)
