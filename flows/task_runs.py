"""Show work as task runs in Prefect's UI.

The work itself runs on Dask, or in the flow's process, and these only record its states. A task that Prefect runs needs
a thread of its own. prefect-dask's task runner also starts a Prefect server in every worker, and leaves a task Running
for ever when its worker dies.
"""

from functools import partial
from typing import Any
from uuid import uuid4

from prefect.client.schemas import StateType
from prefect.runtime import flow_run

from shardmill.common.text import inert, listed, plural
from shardmill.errors import BadFilesError, ShardmillError
from shardmill.flows.reporter import PrefectReporter
from shardmill.flows.sender import api_request
from shardmill.tasks.run.task import Task

MOST_SHOWN = 100
"""Each task run costs Prefect's server several times what a shard costs the flow. So a step shows only so many."""
_LONGEST_MESSAGE = 4000


class TaskRun:
    """One task run of the current flow run. Making it shows it as Running."""

    def __init__(self, reporter: PrefectReporter, task_name: str, name: str) -> None:
        self.id = str(uuid4())
        self._reporter = reporter
        fields = {
            "id": self.id,
            "name": name,
            "flow_run_id": flow_run.id,
            "task_key": task_name,
            "dynamic_key": self.id,
            "state": {"type": StateType.RUNNING},
        }
        self._request("POST", "/task_runs/", fields)

    def set_state(self, state_type: StateType, message: str | None = None, name: str | None = None) -> None:
        message = message and self._reporter.worded(message)[:_LONGEST_MESSAGE]
        state = {"type": state_type, "name": name, "message": message}
        self._request("POST", f"/task_runs/{self.id}/set_state", {"state": state, "force": True})

    def end(self, error: BaseException | None) -> None:
        if error is None:
            self.set_state(StateType.COMPLETED)
        elif isinstance(error, Exception):
            self.set_state(StateType.FAILED, str(error) or type(error).__name__)
        else:  # It is a signal.
            self.cancel()

    def cancel(self) -> None:
        self.set_state(StateType.CANCELLED, "The run was stopped.")

    def rename(self, name: str) -> None:
        self._request("PATCH", f"/task_runs/{self.id}", {"name": name})

    def _request(self, method: str, path: str, body: dict[str, Any]) -> None:
        self._reporter.sender.send("the tasks' states", partial(api_request, method, path, body))


class StepDisplay:
    """Shows the units of one step. Call `close` at its end.

    A small step has a task run for each unit. A large one has a single task run, and one more for each unit that fails.
    """

    def __init__(self, reporter: PrefectReporter, step_name: str, units: int) -> None:
        self.shows_each = units <= MOST_SHOWN
        self._reporter = reporter
        self._step_name = step_name
        self._whole = None if self.shows_each else TaskRun(reporter, step_name, f"{step_name}, {plural(units, 'task')}")
        self._unfinished: dict[Task, TaskRun] = {}
        self._awaiting_retry: set[Task] = set()
        self._failures = 0

    def begin_try(self, task: Task) -> None:
        """Show a task as Running, unless it is already."""
        if task not in self._unfinished:
            self._unfinished[task] = TaskRun(self._reporter, self._step_name, inert(task.unit.label))
        elif task in self._awaiting_retry:
            self._awaiting_retry.remove(task)
            self._unfinished[task].set_state(StateType.RUNNING, name="Retrying")

    def end_try(self, task: Task) -> None:
        has_failed = task.has_ended and task.outcome is None
        if has_failed:
            self._failures += 1
        if not (self.shows_each or (has_failed and self._failures <= MOST_SHOWN)):
            return
        self.begin_try(task)  # It may have ended before it was seen to run.
        if not task.has_ended:
            self._awaiting_retry.add(task)
            self._unfinished[task].set_state(StateType.SCHEDULED, str(task.error), name="AwaitingRetry")
        elif has_failed:
            self._show_failure(task, self._unfinished.pop(task))
        else:
            self._unfinished.pop(task).end(None)

    def close(self, error: BaseException | None) -> None:
        """End the task runs that are still shown as running. `error` is what cut the step short, if anything did."""
        for task_run in self._unfinished.values():
            task_run.cancel()
        if self._whole:
            failures = ShardmillError(f"{plural(self._failures, 'task')} failed.") if self._failures else None
            self._whole.end(error or failures)

    def _show_failure(self, task: Task, task_run: TaskRun) -> None:
        name = inert(task.unit.label)
        bad_files = task.error.files if isinstance(task.error, BadFilesError) else []
        if bad_files:  # A unit may have many files, of which the others are healthy.
            name = listed([url.rpartition("/")[2] for url in bad_files], most=1)
            task_run.rename(name)
        task_run.end(task.error)
        self._reporter.error(f"{name} failed: {task.error}", task_run_id=task_run.id)
