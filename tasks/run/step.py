"""Run a *step*: a set of *units* of work that can go side by side, such as all the shards to build.

A unit that is done leaves a *receipt* under its key, so that a later run can pass over it. Every kind of step gets its
resuming and its progress from here.
"""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from shardmill.errors import SourceError, WorkerDied
from shardmill.tasks.run.executor import Executor, Pool, Requirements
from shardmill.tasks.run.reporter import Progress, Reporter
from shardmill.tasks.run.task import Outcome, Task, Unit, Work

U = TypeVar("U", bound=Unit)
R = TypeVar("R")

_PROGRESS_SECONDS = 0.2


@dataclass
class Stats:
    """The work that a run did itself. Units that it found already done don't count."""

    keys: set[str] = field(default_factory=set)  # of the units that it ran
    scanned: set[str] = field(default_factory=set)  # the keys of the shards that it scanned for duplicates
    size: int = 0  # the bytes of the units that it ran
    tokens: int = 0
    seconds: float = 0.0
    peak_memory: int = 0

    def add(self, unit: Unit, outcome: Outcome[Any]) -> None:
        self.peak_memory = max(self.peak_memory, outcome.peak_memory)
        if not outcome.reused:
            self.keys.add(unit.key)
            self.size += unit.size
            self.tokens += outcome.tokens


class Step(ABC, Generic[U, R]):
    """Units of type U, whose receipts are of type R. A subclass says what a worker does, and `run_step` runs it."""

    name: str
    """The name of its tasks in Prefect and Dask."""
    progress_name: str
    """What the bytes of its progress are, such as "Source bytes read"."""
    is_main_step = False
    """Whether it is the step that builds the shards, whose progress needs no label."""
    own_faults: tuple[type[Exception], ...] = (SourceError, WorkerDied)
    """The errors that say nothing of the other units. After any other error, no further unit is started."""
    most_deaths = math.inf
    """How many tries of a unit may end in its worker's death, whatever --retries allows."""
    is_revised = False
    """Whether the units that end decide which others are needed. If so, `revise` is called."""

    def __init__(self, units: Sequence[U], requirements: Requirements, reporter: Reporter) -> None:
        self.units = units
        self.requirements = requirements
        self.reporter = reporter
        self.receipts: MutableMapping[str, R] = {}
        self.failures: dict[str, BaseException] = {}

    @property
    def missing(self) -> list[U]:
        return [unit for unit in self.units if unit.key not in self.receipts]

    def find_receipts(self) -> MutableMapping[str, R]:
        """Return the receipts that earlier runs have left, by key."""
        return {}

    def prepare(self) -> list[U]:
        """Return the missing units, in the order to start them."""
        return self.missing

    def make_ready(self, units: list[U], executor: Executor) -> list[U]:
        """Return the units with whatever they need that takes workers to find out."""
        return units

    def check(self, receipt: R) -> None:
        """Raise if a new receipt shows that going on is of no use."""
        return

    def revise(self, running: set[str], just_ended: int) -> list[U] | None:
        """Return the units to start next, or None if those that have just ended change nothing.

        `running` holds the keys of the units that haven't ended yet.
        """
        return None

    @abstractmethod
    def work(self, unit: U) -> Work:
        """Return what a worker is sent for a unit. It must be safe to run twice, even at once."""

    def explain(self, failures: list[tuple[U, BaseException]]) -> BaseException:
        """Return the one error to raise for the units that failed."""
        _, first_error = failures[0]
        return first_error


def run_step(step: Step[U, R], executor: Executor, stats: Stats) -> None:
    """Run the units that have no receipt. Afterwards the step has a receipt for each, or else this raises."""
    step.receipts = executor.watch("looking for receipts", step.find_receipts)
    waiting = executor.watch("preparing the work", step.prepare)
    if waiting:
        waiting = step.make_ready(waiting, executor)
        with executor.start(step.name, len(waiting), step.requirements) as pool:
            started = time.monotonic()
            _StepRun(step, waiting, pool, executor, stats).run()
            stats.seconds += time.monotonic() - started
    if missing := step.missing:
        raise step.explain([(unit, step.failures[unit.key]) for unit in missing if unit.key in step.failures])


class _StepRun(Generic[U, R]):
    """Keeps a pool supplied with a step's units, and takes in their outcomes."""

    def __init__(self, step: Step[U, R], waiting: list[U], pool: Pool, executor: Executor, stats: Stats) -> None:
        self._step = step
        self._pool = pool
        self._executor = executor
        self._stats = stats
        self._waiting = deque(waiting)
        self._running: set[Task] = set()
        self._bytes_done = 0  # These two count the units that have succeeded.
        self._tokens_done = 0
        self._total_bytes = self._expected_bytes()

    def run(self) -> None:
        reported_at = -math.inf
        while self._waiting or self._running:
            self._fill_pool()
            if time.monotonic() - reported_at > _PROGRESS_SECONDS:
                reported_at = time.monotonic()
                self._report(final=False)
            ended = self._pool.collect()
            for task in ended:
                self._running.remove(task)
                if task.outcome:
                    self._take_outcome(task.unit, task.outcome)
                else:
                    self._take_failure(task)
            if ended and self._step.is_revised:
                self._revise(just_ended=len(ended))
        self._report(final=True)

    def _fill_pool(self) -> None:
        capacity = self._pool.capacity()
        while self._waiting and len(self._running) < capacity:
            unit = self._waiting.popleft()
            task = Task(
                unit,
                self._step.work(unit),
                retries=self._executor.options.retries,
                most_deaths=self._step.most_deaths,
                reporter=self._step.reporter,
            )
            self._running.add(task)
            self._pool.submit(task)

    def _take_outcome(self, unit: Unit, outcome: Outcome[R]) -> None:
        self._bytes_done += unit.size
        self._tokens_done += outcome.tokens
        self._step.receipts[unit.key] = outcome.receipt
        self._step.check(outcome.receipt)
        self._stats.add(unit, outcome)
        for warning in outcome.warnings:
            self._step.reporter.warn(warning)

    def _take_failure(self, task: Task) -> None:
        assert task.error is not None
        self._step.failures[task.unit.key] = task.error
        if not isinstance(task.error, self._step.own_faults):
            self._waiting.clear()  # They would fail the same way. Those that are running finish, and are kept.

    def _revise(self, just_ended: int) -> None:
        running = {task.unit.key for task in self._running}
        revised = self._executor.watch("choosing the next work", partial(self._step.revise, running, just_ended))
        if revised is not None:
            self._waiting = deque(revised)
            self._total_bytes = self._expected_bytes()

    def _expected_bytes(self) -> int:
        to_come = sum(unit.size for unit in self._waiting) + sum(task.unit.size for task in self._running)
        return max(self._bytes_done + to_come, 1)

    def _report(self, *, final: bool) -> None:
        progress = Progress(
            what=self._step.progress_name,
            done=self._bytes_done + sum(task.bytes_done for task in self._running),
            total=self._total_bytes,
            tokens=self._tokens_done + sum(task.tokens_done for task in self._running),
            final=final,
            is_main_step=self._step.is_main_step,
        )
        self._step.reporter.progress(progress)
