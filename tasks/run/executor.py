"""Where a step's units run, and when one is tried again. flows/ has the executor for Prefect and Dask."""

import random
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from shardmill.common.text import inert, parse_size
from shardmill.common.watchdog import Watchdog
from shardmill.errors import ShardmillError, Stalled, TransientError, WorkerDied
from shardmill.options import RunOptions
from shardmill.options.budget import Budget
from shardmill.storage import Location
from shardmill.tasks.run.reporter import Reporter

T = TypeVar("T")
FIRST_DELAY, _LONGEST_DELAY = 1.0, 60.0


class Unit(Protocol):
    @property
    def key(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def size(self) -> int: ...


@dataclass
class Outcome(Generic[T]):
    receipt: T
    tokens: int = 0
    reused: bool = False
    seconds: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    peak_memory: int = 0


OnProgress = Callable[[int, int], None]  # Takes the bytes and tokens done so far. It may raise, to stop the unit.
Work = Callable[[Budget, OnProgress], Outcome[Any]]


@dataclass(frozen=True)
class Requirements:
    """What a worker must be able to do, before it is given work."""

    reads: list[Location]
    writes: Location | None = None
    memory: int = 0


class Task:
    """One unit on its way through its tries."""

    def __init__(self, unit: Unit, work: Work, retries: int, most_deaths: float, reporter: Reporter) -> None:
        self.unit, self.work, self._retries, self._reporter = unit, work, retries, reporter
        self._most_deaths = most_deaths
        self.tries = self.deaths = 0
        self.progress = (0, 0)
        self.outcome: Outcome[Any] | None = None
        self.error: BaseException = ShardmillError(f"the task for {unit.label} was never run. See Prefect's log.")
        self.cancelled = threading.Event()

    @property
    def may_retry(self) -> bool:
        has_tries = self.tries <= self._retries and self.deaths < self._most_deaths
        return isinstance(self.error, TransientError) and has_tries and not self.cancelled.is_set()

    def try_once(self, call: Callable[["Task"], Outcome[Any]]) -> None:
        if self.tries:  # Prefect's own delay couldn't be cut short by Ctrl-C
            self.cancelled.wait(min(FIRST_DELAY * 2 ** (self.tries - 1), _LONGEST_DELAY) * random.uniform(0.5, 1.5))
        self.tries += 1
        try:
            self.check_wanted()
            self.outcome = call(self)
        except Exception as error:
            self.error = error
            self.deaths += isinstance(error, WorkerDied)
            if self.may_retry:
                label, tries = inert(self.unit.label), f"try {self.tries} of {self._retries + 1}"
                cause = f"it{str(error).removeprefix(label)}" if str(error).startswith(f"{label} made") else error
                self._reporter.warn(f"{label} will be tried again, after {tries}: {cause}")
            raise

    def report(self, size: int, tokens: int) -> None:
        self.progress = (size, tokens)

    def check_wanted(self) -> None:
        if self.cancelled.is_set():
            raise ShardmillError("the run was stopped.")


def watch(what: str, function: Callable[[], T], seconds: float) -> T:
    """Run it in this process, for as long as it makes progress."""
    try:
        return Watchdog(seconds).run(function)
    except Stalled:
        raise stalled(what, seconds) from None


def stalled(what: str, seconds: float) -> Stalled:
    return Stalled(
        f"{inert(what)} made no progress for {seconds:g} s. A store, a worker, or any transform or chat "
        "template may be stuck. If it is only slow, raise --stall-timeout."
    )


class Pool:
    """This one runs each task as it is submitted."""

    def __init__(self, budget: Budget, options: RunOptions) -> None:
        self.budget, self.options = budget, options

    def capacity(self) -> int:
        """How many tasks to have in flight."""
        return 1

    def submit(self, task: Task, on_end: Callable[[Task], None]) -> None:
        work = partial(task.work, self.budget, task.report)
        while task.outcome is None and (task.tries == 0 or task.may_retry):
            with suppress(Exception):  # the task keeps it
                task.try_once(lambda _: watch(task.unit.label, work, self.options.stall_timeout))
        on_end(task)


class Executor:
    """This one works in its own process, which serves `shardmill verify`, and the tests."""

    def __init__(self, options: RunOptions) -> None:
        self.options, self.budget = options, Budget(parse_size(options.worker_memory))

    def call(self, name: str, function: Callable[[], T]) -> T:
        """Run a main part of the protocol that isn't spread over workers."""
        return self.watch(f"the {name} step", function)

    def watch(self, what: str, function: Callable[[], T]) -> T:
        return watch(what, function, self.options.stall_timeout)

    def before_publishing(self) -> None:
        """A new version is about to be made."""

    def same_workers(self) -> AbstractContextManager[object]:
        """Steps within the block share their workers, which are started when the first has work."""
        return nullcontext()

    def start(self, name: str, tasks: int, requirements: Requirements) -> AbstractContextManager[Pool]:
        """Workers for one step. Leaving the block cancels what is still running."""
        return nullcontext(Pool(self.budget, self.options))
