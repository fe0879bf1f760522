"""What surrounds any run of a flow: its name, its recorded parameters and the state that it ends in."""

import copy
import logging
import re
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache, wraps
from importlib import resources
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import httpx
from fastapi.encoders import jsonable_encoder
from prefect import Flow
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Failed
from prefect.task_runners import ThreadPoolTaskRunner

from shardmill.errors import ShardmillError, UsageError
from shardmill.flows.executor import MOST_IN_FLIGHT
from shardmill.flows.orphans import label_this_process
from shardmill.flows.reporter import PrefectReporter, abandon_queued, without_patience
from shardmill.options import Job, with_field_names
from shardmill.options.secrets import refuse_secrets
from shardmill.tasks.run.reporter import Reporter

P = ParamSpec("P")
R = TypeVar("R")


class _Call(NamedTuple):
    """What a flow's body leaves for its caller, across Prefect's engine."""

    outcome: Future[Any]
    stack: ExitStack  # it lasts until the engine is done


_call: ContextVar[_Call] = ContextVar("call")


class _Flow(Flow[P, R]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The caller gets what the work came to, even if the server was lost before it could be told."""
        call = _Call(Future(), ExitStack())
        token = _call.set(call)
        try:
            with call.stack:
                return super().__call__(*args, **kwargs)
        except httpx.HTTPError as error:
            if not call.outcome.done():
                raise
            print(f"warning: Prefect's server wasn't told that the run has ended: {error}", file=sys.stderr)
            return call.outcome.result()
        finally:
            _call.reset(token)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Prefect records the parameters before the flow can refuse a secret among them."""
        return super().serialize_parameters({name: _recordable(value) for name, value in parameters.items()})


def _is_news(record: logging.LogRecord) -> bool:
    """The state that a run or task ends in is logged, and has our message. Prefect would repeat it with a traceback."""
    is_ours = record.exc_info and isinstance(record.exc_info[1], ShardmillError)
    return not is_ours and not str(record.msg).startswith("Task run failed with state")


def _recordable(value: Any) -> Any:
    try:
        return refuse_secrets(value)
    except UsageError:
        return "<refused: it holds a secret>"


def shardmill_flow(name: str, **descriptions: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    def run_name() -> str:
        if is_deployed() and not _is_generated(flow_run.name or ""):
            return str(flow_run.name)
        output = str(_recordable(flow_run.parameters.get("output"))).strip().rstrip("/")
        return output.rpartition("/")[2] or name

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        # Prefect's form takes each parameter's description from the docstring.
        described = {key: field.description for key, field in Job.model_fields.items()} | descriptions
        names = [key for key in function.__annotations__ if key != "return"]
        summary = function.__doc__
        function.__doc__ = f"{summary}\n\nArgs:\n" + "".join(f"    {key}: {described[key]}\n" for key in names)
        return _Flow(
            function,
            name=name,
            description=summary,
            flow_run_name=run_name,
            task_runner=ThreadPoolTaskRunner(max_workers=MOST_IN_FLIGHT),
            validate_parameters=False,  # make_job does, with plainer messages
            persist_result=False,
        )

    return decorate


def run_as(
    flow: Flow[..., Any], parameters: dict[str, Any], terminal: Reporter, body: Callable[[PrefectReporter], R]
) -> R:
    """Run `body` as a run of the flow. That is how a command passes what is no parameter: its terminal and plan."""
    bound: Any = copy.copy(flow)
    bound.fn = wraps(flow.fn)(lambda *_, **__: reported(body, terminal))
    try:
        return cast(R, bound(**parameters))
    except TerminationSignal:
        sys.exit(143)


def reported(body: Callable[[PrefectReporter], R], terminal: Reporter | None = None) -> R:
    """The body of any flow."""
    outcome, stack = _call.get(_Call(Future(), ExitStack()))  # a deployment's run has no caller
    reporter = PrefectReporter(terminal)
    for name in ("prefect.engine", "prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_is_news)

    def close() -> None:
        reporter.close()
        if reporter.is_server_lost:
            abandon_queued()
            stack.callback(abandon_queued)
            stack.enter_context(without_patience())

    with ExitStack() as closing:
        closing.callback(close)
        if is_deployed():
            reporter.send("the run's process", label_this_process)
            # The server stored them before this process had a say.
            recorded = flow_run.parameters
            if (scrubbed := {name: _recordable(value) for name, value in recorded.items()}) != recorded:
                reporter.update_run(
                    "the removal of a secret from the parameters", parameters=jsonable_encoder(scrubbed)
                )
        try:
            outcome.set_result(body(reporter))
        except BaseException as error:
            outcome.set_exception(error)
            if not isinstance(error, ShardmillError):
                raise
            # Raised, it would be logged several times over, with tracebacks. A caller still gets it as an exception.
            return cast(R, Failed(message=_for_a_form(error) if is_deployed() else str(error), data=error))
    return cast(R, outcome.result())


def _for_a_form(error: ShardmillError) -> str:
    context: Any = FlowRunContext.get()
    return with_field_names(str(error), context.flow.parameters.properties)


def _is_generated(name: str) -> bool:
    """Whether Prefect made up a run's name, which it does from an adjective and an animal."""
    return bool(re.fullmatch(r"[a-z]+-[a-z]+", name)) and name.partition("-")[2] in _animals()


@cache
def _animals() -> set[str]:
    lists = [file for file in resources.files("coolname.data").iterdir() if file.name.startswith("animal")]
    return {word for file in lists for word in file.read_text().split()}


def is_deployed() -> bool:
    context = FlowRunContext.get()
    return bool(context and context.flow_run and context.flow_run.deployment_id)
