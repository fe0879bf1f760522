"""The code that runs inside Dask's workers: `check` before a run, and `run` for each try of a unit.

It must not import Prefect.
"""

import copy
import hashlib
import os
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

from distributed import Status, Worker, get_worker
from distributed.metrics import context_meter

import shardmill
import shardmill.tasks.build.shard  # It is loaded with the first check of a worker, and not in its first shard's time.
from shardmill.common.memory import peak_memory
from shardmill.common.packages import installed_version
from shardmill.common.text import format_size, quoted
from shardmill.common.watchdog import around_write, on_beat
from shardmill.errors import Abandoned, ShardmillError, WorkerDied
from shardmill.options.budget import Budget
from shardmill.tasks.run.executor import Requirements
from shardmill.tasks.run.task import Outcome, Work
from shardmill.tokenizer.reference import use_one_thread

T = TypeVar("T")

_POLL_SECONDS = 0.5
_MAX_WARNINGS = 10
_MAX_WARNING_LENGTH = 500
_CLOSING = (Status.closing, Status.closing_gracefully, Status.closed)


class Stopped(Exception):
    """Ends a try that is no longer wanted."""


@cache
def code_version() -> str:
    """Return the version number with a hash of the source.

    Two installs of one version number may differ, and would write different shards under one key.
    """
    digests = []
    # In a checkout, the folders flows and tasks are links.
    for folder, _, names in os.walk(Path(shardmill.__file__).parent, followlinks=True):
        for name in names:
            if name.endswith(".py"):
                digests.append(hashlib.sha256(Path(folder, name).read_bytes()).digest())
    source_hash = hashlib.sha256(b"".join(sorted(digests))).hexdigest()
    return f"{shardmill.__version__}+{source_hash[:8]}"


@dataclass(frozen=True)
class Assignment:
    """What the flow sends a worker for one try of a unit."""

    work: Work
    budget: Budget
    topic: str  # The topic of Dask events on which the flow listens for reports.
    try_id: str
    stall_timeout: float
    report_seconds: float  # The least time between two reports of progress.
    # A worker may have joined since the check of the step's requirements.
    packages: Mapping[str, str]
    needed_memory: int


class Report(NamedTuple):
    """What a worker sends the flow, to show that a try is alive and how far it has come.

    A try's last report has its outcome. As the result of its Dask task, that would take two further requests to fetch,
    and a worker that is cut off just then would hold up the results of others.
    """

    try_id: str
    worker_address: str
    size: int
    tokens: int
    is_last: bool = False
    outcome: bytes | None = None  # It is pickled. A try that fails has none, and raises its error through Dask.


def check(requirements: Requirements, code: str, dask_worker: Worker) -> None:
    """Raise unless this worker has the same code as the flow, and can reach the places that a step needs."""

    def reach() -> None:
        _check_code(code)
        _check_packages(requirements.packages)
        _check_memory(dask_worker, requirements.memory)
        for location in requirements.reads:
            if location.stat() is None:
                raise ShardmillError(f"it can't see {location}. Use a store or a mount that all workers share.")
        if requirements.writes:
            requirements.writes.write(b"{}")
            requirements.writes.delete()

    _with_picklable_errors(reach)


def run(pickled_assignment: bytes, code: str) -> None:
    """Run one try of a unit. This is the function of its Dask task.

    The assignment comes pickled, so that the scheduler only has to pass bytes on.
    """
    _check_code(code)
    assignment: Assignment = pickle.loads(pickled_assignment)
    _check_packages(assignment.packages)
    _check_memory(get_worker(), assignment.needed_memory)
    current = _RunningTry(assignment)
    outcome = None
    try:
        outcome = _run_in_budget(current, assignment.budget)
    finally:
        current.report_end(outcome)


def _run_in_budget(current: "_RunningTry", budget: Budget) -> Outcome[Any]:
    use_one_thread()
    memory_limit = get_worker().memory_manager.memory_limit
    if memory_limit:
        budget = replace(budget, total=min(budget.total, memory_limit))
    with _shared_memory.reserved(budget.total, memory_limit, current.check_wanted), _collected_warnings() as collected:
        # In a copy of the context, the try's hooks can't reach the next task on this thread.
        outcome = _with_picklable_errors(lambda: copy_context().run(current.work, budget))
    for stage, seconds in outcome.seconds.items():
        context_meter.digest_metric(stage, seconds, "seconds")  # Dask's dashboard shows these.
    outcome.warnings += collected
    outcome.peak_memory = peak_memory()
    return outcome


class _RunningTry:
    """One try on this worker. It reports to the flow, and may write only for as long as the flow wants it.

    Make it on the thread of its Dask task. Its hooks may be called from any thread that does some of the work.
    """

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._worker = get_worker()
        self._dask_key = self._worker.get_current_task()
        self._reported_at: float | None = None  # It is None until the work has begun.
        self._has_ended = False
        self._size = 0
        self._tokens = 0

    def work(self, budget: Budget) -> Outcome[Any]:
        """Do the work, with the watchdog's hooks set in the current context."""
        on_beat.set(self._report)
        around_write.set(self._writing)
        self._report()
        try:
            return self._assignment.work(budget, self._on_progress)
        finally:
            self._has_ended = True  # Threads that the work has left behind may not write either.

    def report_end(self, outcome: Outcome[Any] | None) -> None:
        self._send(is_last=True, outcome=pickle.dumps(outcome) if outcome else None)

    def check_wanted(self) -> None:
        if not self._is_wanted():
            raise Stopped

    def _is_wanted(self) -> bool:
        if self._has_ended or self._has_stalled() or self._worker.status in _CLOSING:
            return False
        dask_task = self._worker.state.tasks.get(self._dask_key)
        return dask_task is not None and dask_task.state != "cancelled"

    def _has_stalled(self) -> bool:
        """Return whether the try has been silent for so long that the flow gives it up.

        The worker judges that for itself, because a process that was frozen may wake and write before it hears of the
        cancellation.
        """
        if self._reported_at is None:
            return False
        return time.monotonic() - self._reported_at >= self._assignment.stall_timeout

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if not self._is_wanted():
            raise Abandoned
        yield

    def _on_progress(self, size: int, tokens: int) -> None:
        self.check_wanted()
        self._size = size
        self._tokens = tokens
        self._report()

    def _report(self) -> None:
        now = time.monotonic()
        is_due = self._reported_at is None or now - self._reported_at > self._assignment.report_seconds
        if is_due and not self._has_stalled():  # A try that has stalled stays silent, and so stays stalled.
            self._reported_at = now
            self._send()

    def _send(self, *, is_last: bool = False, outcome: bytes | None = None) -> None:
        report = Report(self._assignment.try_id, self._worker.address, self._size, self._tokens, is_last, outcome)
        self._worker.log_event(self._assignment.topic, list(report))


def _check_code(expected: str) -> None:
    if code_version() != expected:
        raise ShardmillError(
            f"a worker has shardmill {code_version()}, and the flow has {expected}. Install the same on both."
        )


def _check_packages(versions: Mapping[str, str]) -> None:
    for name, expected in versions.items():
        installed = installed_version(name)
        if installed != expected:
            raise ShardmillError(
                f"a worker has {name} {installed}, and the flow has {expected}, which may give other rows. "
                "Install the same on both."
            )


def _check_memory(worker: Worker, needed: int) -> None:
    limit = worker.memory_manager.memory_limit
    if limit and limit < needed:
        raise ShardmillError(
            f"a worker has {format_size(limit)} of memory, and needs {format_size(needed)}. Raise its limit."
        )


def _with_picklable_errors(call: Callable[[], T]) -> T:
    """Call the function, and raise its errors without their causes, which may hold things that can't be pickled."""
    try:
        return call()
    except ShardmillError as error:
        bare_error = copy.copy(error)
    except MemoryError:
        bare_error = WorkerDied("it ran out of memory")
    raise bare_error  # Within an `except` block, it would have the original as its context.


class _SharedMemory:
    """Lets a worker with several threads run only as many units at once as fit in its memory."""

    def __init__(self) -> None:
        self._in_use = 0
        self._freed = threading.Condition()

    @contextmanager
    def reserved(self, size: int, limit: int | None, check_wanted: Callable[[], None]) -> Iterator[None]:
        """Wait until `size` more bytes fit within `limit`, or nothing else runs, and hold them for the block."""
        with self._freed:
            while limit and self._in_use and self._in_use + size > limit:
                self._freed.wait(_POLL_SECONDS)
                check_wanted()
            self._in_use += size
        try:
            yield
        finally:
            with self._freed:
                self._in_use -= size
                self._freed.notify_all()


_shared_memory = _SharedMemory()
_warnings_by_thread: dict[int, list[str]] = {}


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Collect the Python warnings of this thread, such as a transform's. `catch_warnings` isn't thread-safe."""
    _route_warnings()
    collected: list[str] = []
    _warnings_by_thread[threading.get_ident()] = collected
    try:
        yield collected
    finally:
        del _warnings_by_thread[threading.get_ident()]


@cache
def _route_warnings() -> None:
    """Send each warning to its thread's list, if it has one. The cache makes this happen once for the process."""
    show = warnings.showwarning

    def route(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        collected = _warnings_by_thread.get(threading.get_ident())
        if collected is None:
            show(message, category, filename, lineno, file, line)
        elif len(collected) < _MAX_WARNINGS:
            collected.append(f"{filename}:{lineno}: {quoted(str(message), _MAX_WARNING_LENGTH)}")

    warnings.showwarning = route
