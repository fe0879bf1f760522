"""A unit of work, what a worker gives back for it, and the rules for trying it again."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from shardmill.common.text import inert
from shardmill.errors import Stalled, TransientError, WorkerDied
from shardmill.options.budget import Budget
from shardmill.tasks.run.reporter import Reporter

R = TypeVar("R")

FIRST_DELAY = 1.0
_LONGEST_DELAY = 60.0


class Unit(Protocol):
    """One keyed piece of a step's work, such as a shard."""

    @property
    def key(self) -> str: ...

    @property
    def label(self) -> str:
        """Its name in messages, and in Prefect's UI."""

    @property
    def size(self) -> int:
        """Its bytes, by which progress is measured."""


@dataclass
class Outcome(Generic[R]):
    """What a worker sends back for a unit that it has finished."""

    receipt: R
    tokens: int = 0
    reused: bool = False  # whether the worker found that the stored result still holds
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    warnings: list[str] = field(default_factory=list)
    peak_memory: int = 0


OnProgress = Callable[[int, int], None]
"""This takes the bytes and the tokens that are done so far. It may raise, to stop the unit."""
Work = Callable[[Budget, OnProgress], Outcome[Any]]
"""What a worker is sent for one unit."""


class Task:
    """One unit on its way through its tries. It ends with an `outcome`, or else with the `error` of its last try."""

    def __init__(self, unit: Unit, work: Work, *, retries: int, most_deaths: float, reporter: Reporter) -> None:
        self.unit = unit
        self.work = work
        self._retries = retries
        self._most_deaths = most_deaths
        self._reporter = reporter
        self.tries = 0
        self.deaths = 0
        self.bytes_done = 0
        self.tokens_done = 0
        self.outcome: Outcome[Any] | None = None
        self.error: Exception | None = None

    @property
    def has_ended(self) -> bool:
        """Whether it has succeeded, or has failed and may not be tried again."""
        if self.outcome is not None:
            return True
        has_tries_left = self.tries <= self._retries and self.deaths < self._most_deaths
        return self.tries > 0 and not (isinstance(self.error, TransientError) and has_tries_left)

    def end_try(self, result: Outcome[Any] | Exception) -> None:
        """Take in what came of one try."""
        self.tries += 1
        if isinstance(result, Outcome):
            self.outcome = result
            return
        self.error = result
        self.report(size=0, tokens=0)
        if isinstance(result, WorkerDied):
            self.deaths += 1
        if not self.has_ended:
            self._warn_of_retry(result)

    def retry_delay(self) -> float:
        """Return the seconds to wait before the next try."""
        delay: float = min(FIRST_DELAY * 2 ** (self.tries - 1), _LONGEST_DELAY)
        return delay * random.uniform(0.5, 1.5)

    def report(self, size: int, tokens: int) -> None:
        self.bytes_done = size
        self.tokens_done = tokens

    def _warn_of_retry(self, error: Exception) -> None:
        cause = Stalled("it", error.seconds) if isinstance(error, Stalled) else error
        tries = f"try {self.tries} of {self._retries + 1}"
        self._reporter.warn(f"{inert(self.unit.label)} will be tried again, after {tries}: {cause}")
