"""Where work runs. The classes here run it in this process, and flows/ has their subclasses for Prefect and Dask.

A *step* is a set of tasks that run side by side, such as all the shards to build.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from shardmill.common.text import parse_size
from shardmill.common.watchdog import Watchdog
from shardmill.options import RunOptions
from shardmill.options.budget import Budget
from shardmill.storage import Location
from shardmill.tasks.run.task import Outcome, Task

T = TypeVar("T")


@dataclass(frozen=True)
class Requirements:
    """What a worker must be able to do, before it is given work."""

    reads: list[Location]
    writes: Location | None = None
    memory: int = 0  # bytes
    packages: Mapping[str, str] = field(default_factory=dict)  # the version that it must have of each


class Pool:
    """The workers of one step. This base class has none, and runs each task as it is submitted."""

    def __init__(self, budget: Budget, options: RunOptions) -> None:
        self.budget = budget
        self.options = options
        self._ended: list[Task] = []

    def capacity(self) -> int:
        """Return how many tasks to have in flight."""
        return 1

    def submit(self, task: Task) -> None:
        """Begin to take a task through its tries."""
        while not task.has_ended:
            if task.tries:
                time.sleep(task.retry_delay())
            task.end_try(self._try_here(task))
        self._ended.append(task)

    def collect(self) -> list[Task]:
        """Return the tasks that have ended since the last call, well or not. This may wait a moment for some."""
        ended, self._ended = self._ended, []
        return ended

    def _try_here(self, task: Task) -> Outcome[Any] | Exception:
        watchdog = Watchdog(self.options.stall_timeout, what=task.unit.label)
        try:
            return watchdog.run(partial(task.work, self.budget, task.report))
        except Exception as error:
            return error


class Executor:
    """Runs the parts of a build, a verification or an export. This base class serves `verify` and the tests."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.budget = Budget(parse_size(options.worker_memory))
        self._still_writing: list[Watchdog] = []

    def call(self, name: str, function: Callable[[], T]) -> T:
        """Run work that isn't spread over workers, such as planning. A flow shows it as a Prefect task."""
        return self.watch(f"the {name} step", function)

    def watch(self, what: str, function: Callable[[], T]) -> T:
        """Run a function in this process, and give it up after --stall-timeout without progress."""
        watchdog = Watchdog(self.options.stall_timeout, what)
        try:
            return watchdog.run(function)
        except BaseException:
            if watchdog.is_writing:
                self._still_writing.append(watchdog)
            raise

    @property
    def has_abandoned_writes(self) -> bool:
        """Whether a function that was given up had sent a write, which is still unanswered and so may take effect."""
        return any(watchdog.is_writing for watchdog in self._still_writing)

    def wait_for_abandoned_writes(self) -> None:
        for watchdog in self._still_writing:
            watchdog.wait_for_writes()

    def same_workers(self) -> AbstractContextManager[object]:
        """Return a block whose steps share their workers. They are started when the first step has work."""
        return nullcontext()

    def start(self, name: str, tasks: int, requirements: Requirements) -> AbstractContextManager[Pool]:
        """Return a block with the workers for one step. Leaving it cancels what is still running."""
        return nullcontext(Pool(self.budget, self.options))
