"""What every run of our flows has in common: its name, its recorded parameters, and the state that it ends in.

`shardmill_flow` makes a flow of a function, and that function does its work within `reported`.
"""

import copy
import logging
import signal
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, cast

import httpx
from fastapi.encoders import jsonable_encoder
from prefect import Flow
from prefect.client.schemas import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Failed

from shardmill.errors import ShardmillError, UsageError
from shardmill.flows.orphans import label_this_process
from shardmill.flows.reporter import PrefectReporter
from shardmill.flows.sender import abandon_logs_and_events, without_retries
from shardmill.options import Job, with_field_names
from shardmill.options.secrets import refuse_secrets
from shardmill.tasks.run.reporter import Reporter

P = ParamSpec("P")
R = TypeVar("R")

_TERMINATED_STATUS = 128 + signal.SIGTERM
_PREFECT_LOGGERS = ("prefect.engine", "prefect.flow_runs", "prefect.task_runs")


@dataclass
class _Call:
    """What a flow's body leaves for whoever called the flow. Prefect's engine runs between the two."""

    outcome: Future[Any] = field(default_factory=Future)
    until_engine_ends: ExitStack = field(default_factory=ExitStack)  # It is closed once Prefect's engine returns.


_current_call: ContextVar[_Call] = ContextVar("current_call")


class _Flow(Flow[P, R]):
    """A flow that never records a secret, and whose result doesn't depend on Prefect's server."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the flow. The caller gets the outcome of the work, even if the server was lost before it was told."""
        call = _Call()
        reset_token = _current_call.set(call)
        try:
            with call.until_engine_ends:
                return super().__call__(*args, **kwargs)
        except httpx.HTTPError as error:
            if not call.outcome.done():
                raise
            print(f"warning: Prefect's server wasn't told that the run has ended: {error}", file=sys.stderr)
            return call.outcome.result()
        finally:
            _current_call.reset(reset_token)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        # Prefect records the parameters before the flow can refuse a secret among them.
        return super().serialize_parameters(_without_secrets(parameters))


def shardmill_flow(name: str, **descriptions: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Return a decorator that makes a function the flow of this name.

    Prefect's form describes each parameter as `descriptions` does, or else as the field of `Job` with its name does.
    """

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        summary = function.__doc__
        function.__doc__ = f"{summary}\n\n{_describe_parameters(function, descriptions)}"
        return _Flow(
            function,
            name=name,
            description=summary,
            flow_run_name=partial(_run_name, flow_name=name),
            validate_parameters=False,  # The flows check their own, with plainer messages.
            persist_result=False,
        )

    return decorate


def _describe_parameters(function: Callable[..., Any], descriptions: dict[str, str]) -> str:
    """Return the Args section of a docstring, which is where Prefect's form finds the description of a parameter."""
    job_descriptions = {name: job_field.description for name, job_field in Job.model_fields.items()}
    known = job_descriptions | descriptions
    lines = [f"    {name}: {known[name]}\n" for name in function.__annotations__ if name != "return"]
    return "Args:\n" + "".join(lines)


def _run_name(flow_name: str) -> str:
    """Return the name for the current run: the last segment of its output, unless a user may have named it."""
    run = _current_run()
    if run is not None and _may_have_users_name(run):
        return run.name
    output = str(_unless_secret(flow_run.parameters.get("output"))).strip().rstrip("/")
    return output.rpartition("/")[2] or flow_name


def _may_have_users_name(run: FlowRun) -> bool:
    """Return whether a user may have named this run. Prefect doesn't record whether it made a name up.

    Nobody can name a run that a call or a schedule creates, but anyone can who starts a deployment's run. A run that is
    being retried has had a name for some time, which may have been changed.
    """
    if run.deployment_id is None:
        return False
    is_retry = run.run_count > 1  # The try that is about to begin has been counted.
    return is_retry or not run.auto_scheduled


def run_as(
    flow: Flow[..., Any], parameters: dict[str, Any], terminal: Reporter, body: Callable[[PrefectReporter], R]
) -> R:
    """Run `body` in place of the flow's function, as a run of the flow with these parameters.

    That is how a command passes on what can't be a parameter, such as its terminal and its plan.
    """

    @wraps(flow.fn)
    def run_body(*_: Any, **__: Any) -> R:
        return reported(body, terminal)

    stand_in: Any = copy.copy(flow)
    stand_in.fn = run_body
    try:
        return cast(R, stand_in(**parameters))
    except TerminationSignal:
        sys.exit(_TERMINATED_STATUS)


def reported(body: Callable[[PrefectReporter], R], terminal: Reporter | None = None) -> R:
    """Run the body of a flow with a reporter, and return its result. One of our errors becomes a Failed state."""
    call = _current_call.get(_Call())  # A deployment's run has no caller.
    reporter = PrefectReporter(terminal)
    for name in _PREFECT_LOGGERS:
        logging.getLogger(name).addFilter(_is_worth_logging)
    try:
        if is_deployed():
            reporter.sender.send("the run's process", label_this_process)
            _remove_recorded_secrets(reporter)
        result = body(reporter)
    except ShardmillError as error:
        call.outcome.set_exception(error)
        # If it were raised, it would be logged several times over, with tracebacks. A caller still gets the exception.
        return cast(R, Failed(message=_failure_message(error), data=error))
    except BaseException as error:
        call.outcome.set_exception(error)
        raise
    else:
        call.outcome.set_result(result)
        return result
    finally:
        reporter.close()
        if reporter.sender.is_server_lost:
            _stop_waiting_for_server(call)


def is_deployed() -> bool:
    """Return whether the current run was started through a deployment, and not by a command or a call."""
    run = _current_run()
    return run is not None and run.deployment_id is not None


def _current_run() -> FlowRun | None:
    context = FlowRunContext.get()
    return context.flow_run if context else None


def _stop_waiting_for_server(call: _Call) -> None:
    """Let the run end quickly although its server is lost.

    The engine has yet to report the end, which queues more logs and events. So those are abandoned again after it.
    """
    abandon_logs_and_events()
    call.until_engine_ends.callback(abandon_logs_and_events)
    call.until_engine_ends.enter_context(without_retries())


def _failure_message(error: ShardmillError) -> str:
    """Return the error's message. For a deployment's run it names the fields of the form, in place of flags."""
    if not is_deployed():
        return str(error)
    context: Any = FlowRunContext.get()
    return with_field_names(str(error), context.flow.parameters.properties)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Return False for a record in which Prefect repeats one of our errors. The final state has logged it already."""
    if record.exc_info and isinstance(record.exc_info[1], ShardmillError):
        return False
    return not str(record.msg).startswith("Task run failed with state")


def _remove_recorded_secrets(reporter: PrefectReporter) -> None:
    """Remove any secret from the parameters of a deployment's run, which the server stored before the run began."""
    recorded = flow_run.parameters
    cleaned = _without_secrets(recorded)
    if cleaned != recorded:
        reporter.update_run("the removal of a secret from the parameters", parameters=jsonable_encoder(cleaned))


def _without_secrets(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: _unless_secret(value) for name, value in parameters.items()}


def _unless_secret(value: Any) -> Any:
    try:
        return refuse_secrets(value)
    except UsageError:
        return "<refused: it holds a secret>"
