"""What every run of our flows has in common: its name, its recorded parameters, and the state that it ends in.

`shardmill_flow` makes a flow of a function, and that function does its work within `reported`.
"""

import atexit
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

from shardmill.errors import ShardmillError
from shardmill.flows.form import describe_parameters
from shardmill.flows.leftovers import clear_after_crash
from shardmill.flows.reporter import PrefectReporter
from shardmill.flows.run_locks import Attempt, RunLock
from shardmill.flows.sender import abandon_logs_and_events, without_retries
from shardmill.options import with_field_names
from shardmill.options.declare import Options
from shardmill.options.secrets import without_secrets
from shardmill.tasks.run.reporter import Reporter

P = ParamSpec("P")
R = TypeVar("R")

_TERMINATED_STATUS = 128 + signal.SIGTERM
_PREFECT_LOGGERS = ("prefect.engine", "prefect.flow_runs")
_FAILED_LINE = "Finished in state Failed"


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
        return super().serialize_parameters(without_secrets(parameters))


def shardmill_flow(name: str, model: type[Options]) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Return a decorator that makes a function the flow of this name. Its parameters are the fields of `model`."""

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        summary = function.__doc__
        describe_parameters(function, model)
        return _Flow(
            function,
            name=name,
            description=summary,
            flow_run_name=partial(_run_name, flow_name=name),
            validate_parameters=False,  # The flows check their own, with plainer messages.
            persist_result=False,
            on_crashed=[clear_after_crash],
        )

    return decorate


def _run_name(flow_name: str) -> str:
    """Return the name for the current run: the last segment of its output, unless it is a deployment's run.

    Anyone may have named or renamed that, and Prefect doesn't record whether it made a name up.
    """
    if is_deployed():
        return current_run().name
    output = str(without_secrets(flow_run.parameters).get("output", "")).strip().rstrip("/")
    return output.rpartition("/")[2] or flow_name


def with_body(flow: Flow[..., Any], body: Callable[[], R], run_name: str | None = None) -> Callable[..., R]:
    """Return the flow with `body` in place of its function.

    That is how a command or a workflow passes on what can't be a parameter, such as a terminal, a plan or a cluster.
    """

    @wraps(flow.fn)
    def run_body(*_: Any, **__: Any) -> R:
        return body()

    changed: Any = copy.copy(flow)
    changed.fn = run_body
    if run_name:
        changed.flow_run_name = lambda: run_name  # As text, it would be taken for a template.
    return cast(Callable[..., R], changed)


def run_as(
    flow: Flow[..., Any],
    parameters: dict[str, Any],
    terminal: Reporter,
    body: Callable[[PrefectReporter], R],
    run_name: str | None = None,
) -> R:
    """Run a command's `body` as a run of the flow with these parameters."""
    try:
        return with_body(flow, partial(reported, body, terminal, names_flags=True), run_name)(**parameters)
    except TerminationSignal:
        sys.exit(_TERMINATED_STATUS)


def reported(body: Callable[[PrefectReporter], R], terminal: Reporter | None = None, *, names_flags: bool = False) -> R:
    """Run the body of a flow with a reporter, and return its result. One of our errors becomes a Failed state.

    Unless `names_flags` is set, its messages name the fields of the form or the job file.
    """
    call = _current_call.get(None) or _call_of_deployment()
    context: Any = FlowRunContext.get()
    worded = str if names_flags else partial(with_field_names, own=context.flow.parameters.properties)
    reporter = PrefectReporter(terminal, worded)
    run = current_run()
    lock = RunLock(Attempt(run.id, run.run_count))
    call.until_engine_ends.callback(lambda: lock.release(is_end_recorded=not reporter.sender.is_server_lost))
    for name in _PREFECT_LOGGERS:
        logging.getLogger(name).addFilter(_without_repeats)
    try:
        if run.run_count > 1:
            reporter.remove_earlier_tag()
        if is_deployed():
            _remove_recorded_secrets(reporter)
        result = body(reporter)
    except ShardmillError as error:
        call.outcome.set_exception(error)
        reporter.error(str(error))
        # If it were raised, it would be logged several times over, with tracebacks. A caller still gets the exception.
        return cast(R, Failed(message=reporter.worded(str(error)), data=error))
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


def _call_of_deployment() -> _Call:
    """A deployment's run has no caller. Its process ends when the engine does."""
    call = _Call()
    atexit.register(call.until_engine_ends.close)
    return call


def is_deployed() -> bool:
    """Return whether the current run was started through a deployment, and not by a command or a call."""
    return current_run().deployment_id is not None


def current_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    return context.flow_run


def _stop_waiting_for_server(call: _Call) -> None:
    """Let the run end quickly although its server is lost.

    The engine has yet to report the end, which queues more logs and events. So those are abandoned again after it.
    """
    abandon_logs_and_events()
    call.until_engine_ends.callback(abandon_logs_and_events)
    call.until_engine_ends.enter_context(without_retries())


def _without_repeats(record: logging.LogRecord) -> bool:
    """Filter Prefect's log. We have logged a failure's cause, which it would repeat as a repr or a traceback."""
    if str(record.msg).startswith(_FAILED_LINE):
        record.msg = f"{_FAILED_LINE}."
    return not (record.exc_info and isinstance(record.exc_info[1], ShardmillError))


def _remove_recorded_secrets(reporter: PrefectReporter) -> None:
    """Remove any secret from the parameters of a deployment's run, which the server stored before the run began."""
    recorded = flow_run.parameters
    cleaned = without_secrets(recorded)
    if cleaned != recorded:
        reporter.update_run("the removal of a secret from the parameters", parameters=jsonable_encoder(cleaned))
