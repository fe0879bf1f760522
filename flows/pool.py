"""Take the tasks of one step through their tries on Dask.

A *step* is a set of *units* of work that run side by side, such as the shards of a build. A `Task` takes one unit
through its *tries*, and each try is one Dask task.
"""

import time
from collections import deque

from shardmill.flows.task_runs import StepDisplay
from shardmill.flows.tries import DaskTries
from shardmill.options import RunOptions
from shardmill.options.budget import Budget
from shardmill.tasks.run.executor import Pool
from shardmill.tasks.run.task import Task

_TASKS_PER_SLOT = 2  # With two, a worker has its next task at hand when it finishes one.
_TURN_SECONDS = 0.1  # Tries are sent and collected once in this time, since a batch costs little more than one try.
_TURNS_AHEAD = 4


class DaskPool(Pool):
    def __init__(self, tries: DaskTries, display: StepDisplay, budget: Budget, options: RunOptions) -> None:
        super().__init__(budget, options)
        self._tries = tries
        self._display = display
        self._due_at: dict[Task, float] = {}  # when to send each task that isn't in flight
        self._ended_lately: deque[int] = deque(maxlen=_TURNS_AHEAD)  # how many tasks ended in each of the last turns

    def capacity(self) -> int:
        """Return how many tasks to have in flight.

        Very short units would leave the workers idle between two turns, so a few turns' worth are sent on top.
        """
        return _TASKS_PER_SLOT * max(self._tries.slots, 1) + sum(self._ended_lately)

    def submit(self, task: Task) -> None:
        self._due_at[task] = time.monotonic()

    def collect(self) -> list[Task]:
        now = time.monotonic()
        if due := [task for task, due_at in self._due_at.items() if due_at <= now]:
            self._tries.send(due)
            for task in due:
                del self._due_at[task]
        results = self._tries.poll(_TURN_SECONDS)
        if self._display.shows_each:
            for task in self._tries.begun():
                self._display.begin_try(task)

        ended = []
        for task, result in results:
            task.end_try(result)
            self._display.end_try(task)
            if task.has_ended:
                ended.append(task)
            else:
                self._due_at[task] = time.monotonic() + task.retry_delay()
        self._ended_lately.append(sum(task.outcome is not None for task in ended))
        return ended
