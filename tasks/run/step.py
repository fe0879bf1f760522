"""A step is a set of keyed units, each of which leaves a receipt. Resuming and progress are here, once for all."""

import math
import queue
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from shardmill.errors import SourceError, WorkerDied
from shardmill.tasks.run.executor import Executor, Outcome, Pool, Requirements, Task, Unit, Work
from shardmill.tasks.run.reporter import Progress, Reporter

U = TypeVar("U", bound=Unit)
R = TypeVar("R")


@dataclass
class Stats:
    """What a run did itself, and didn't find done."""

    keys: set[str] = field(default_factory=set)
    scanned: set[str] = field(default_factory=set)  # for duplicates
    size: int = 0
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
    name: str
    progress_name: str
    own_faults: tuple[type[Exception], ...] = (SourceError, WorkerDied)  # errors that say nothing of the other units
    most_deaths = math.inf  # the tries of a unit that may end in its worker's death, whatever --retries allows

    def __init__(self, units: Sequence[U], requirements: Requirements, reporter: Reporter) -> None:
        self.units, self.requirements, self.reporter = units, requirements, reporter
        self.receipts: MutableMapping[str, R] = {}
        self.failures: dict[str, BaseException] = {}

    @property
    def missing(self) -> list[U]:
        return [unit for unit in self.units if unit.key not in self.receipts]

    def find_receipts(self) -> MutableMapping[str, R]:
        """Those that earlier runs left, by key."""
        return {}

    def prepare(self) -> list[U]:
        """The missing units, ready to run, in the order to start them."""
        return self.missing

    def check(self, receipt: R) -> None:
        """Raise if a new receipt shows that going on is of no use."""
        return

    def revise(self, running: set[str]) -> list[U] | None:
        """After a unit has ended: those to start next, if its receipt changes that."""
        return None

    @abstractmethod
    def work(self, unit: U) -> Work:
        """What a worker is sent. It must be safe to run twice, even at once."""

    def explain(self, failures: list[tuple[U, BaseException]]) -> BaseException:
        return failures[0][1]


def run_step(step: Step[U, R], executor: Executor, stats: Stats) -> None:
    """Run the units that have no receipt. Afterwards the step has one for each."""
    step.receipts = executor.watch("looking for receipts", step.find_receipts)
    if waiting := deque(executor.watch("preparing the work", step.prepare)):
        with executor.start(step.name, len(waiting), step.requirements) as pool:
            started = time.monotonic()
            for task in _as_they_end(step, waiting, pool, executor):
                if task.outcome:
                    step.receipts[task.unit.key] = task.outcome.receipt
                    step.check(task.outcome.receipt)
                    stats.add(task.unit, task.outcome)
                    for warning in task.outcome.warnings:
                        step.reporter.warn(warning)
                    continue
                step.failures[task.unit.key] = task.error
                if not isinstance(task.error, step.own_faults):
                    waiting.clear()  # they would fail the same way. Those that are running finish, and are kept.
            stats.seconds += time.monotonic() - started
    if missing := step.missing:
        raise step.explain([(unit, step.failures[unit.key]) for unit in missing if unit.key in step.failures])


def _as_they_end(step: Step[U, R], waiting: deque[U], pool: Pool, executor: Executor) -> Iterator[Task]:
    running: set[Task] = set()
    ended: queue.SimpleQueue[Task] = queue.SimpleQueue()
    total, done, tokens = max(sum(unit.size for unit in waiting), 1), 0, 0
    shown = 0.0
    while waiting or running:
        while waiting and len(running) < pool.capacity():
            unit = waiting.popleft()
            running.add(task := Task(unit, step.work(unit), executor.options.retries, step.most_deaths, step.reporter))
            pool.submit(task, ended.put)
        if time.monotonic() - shown > 0.2:
            shown = time.monotonic()
            size, count = (sum(task.progress[n] for task in running) for n in (0, 1))
            step.reporter.progress(Progress(step.progress_name, done + size, total, tokens + count, final=False))
        try:
            task = ended.get(timeout=0.2)
        except queue.Empty:
            continue
        running.remove(task)
        if task.outcome:
            done, tokens = done + task.unit.size, tokens + task.outcome.tokens
        yield task
        if (
            revised := executor.watch(
                "choosing the next work", partial(step.revise, {task.unit.key for task in running})
            )
        ) is not None:
            waiting = deque(revised)
            total = max(done + sum(unit.size for unit in waiting) + sum(task.unit.size for task in running), 1)
    step.reporter.progress(Progress(step.progress_name, done, total, tokens, final=True))
