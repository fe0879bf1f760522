"""The flows as Prefect sees them: their names and parameters."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from shardmill.config import EncodeOptions, Job, ReadOptions, RunOptions, WriteOptions, make_job, refuse_secrets
from shardmill.errors import UsageError
from shardmill.flows.build import run_build
from shardmill.flows.fan_out import MOST_IN_FLIGHT
from shardmill.flows.report import BuildResult
from shardmill.flows.verify import run_verify
from shardmill.jobs import refuse_relative_paths
from shardmill.storage import Location
from shardmill.tasks.verify import VerifyResult

P = ParamSpec("P")
R = TypeVar("R")


class _DiscreetFlow(Flow[P, R]):
    """Prefect records the parameters before the flow can refuse a secret among them."""

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return super().serialize_parameters({name: _recordable(value) for name, value in parameters.items()})


def _recordable(value: Any) -> Any:
    try:
        refuse_secrets(value)
    except UsageError:
        return "<refused: it holds a secret>"
    return value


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
    return run_build(job)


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


def _is_deployed() -> bool:
    context = FlowRunContext.get()
    return bool(context and context.flow_run and context.flow_run.deployment_id)
