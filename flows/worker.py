"""What runs inside Dask's workers. It must not import Prefect."""

import copy
import hashlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from distributed import get_worker
from distributed.metrics import context_meter

import shardmill
import shardmill.tasks.build.shard  # loaded with the first check of a worker, and not in its first shard's time
from shardmill.common.memory import peak_memory
from shardmill.common.text import inert
from shardmill.common.watchdog import on_beat
from shardmill.errors import ShardmillError, WorkerDied
from shardmill.options.budget import Budget
from shardmill.tasks.run.executor import Outcome, Requirements, Work
from shardmill.tokenizer.reference import use_one_thread

T = TypeVar("T")

_REPORT_EVERY = 0.5
_memory_in_use = 0
_memory_freed = threading.Condition()
_warnings: dict[int, list[str]] = {}


class Stopped(Exception):
    """The flow no longer wants this task."""


@cache
def code_version() -> str:
    """Two installs of one version number may differ, and would write different shards under one key."""
    walk = os.walk(Path(shardmill.__file__).parent, followlinks=True)  # in a checkout, flows and tasks are links
    files = [Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".py")]
    sums = sorted(hashlib.sha256(path.read_bytes()).digest() for path in files)
    return f"{shardmill.__version__}+{hashlib.sha256(b''.join(sums)).hexdigest()[:8]}"


@dataclass(frozen=True)
class Assignment:
    work: Work
    budget: Budget
    topic: str
    token: str  # of this try
    code: str = field(default_factory=code_version)


def check(requirements: Requirements, code: str) -> None:
    def reach() -> None:
        _check_code(code)
        for location in requirements.reads:
            if location.stat() is None:
                raise ShardmillError(f"it can't see {location}. Use a store or a mount that all workers share.")
        if requirements.writes:
            requirements.writes.write(b"{}")
            requirements.writes.delete()

    _plainly(reach)


def run(assignment: Assignment) -> Outcome[Any]:
    worker = get_worker()
    key, reported, done = worker.get_current_task(), 0.0, (0, 0)
    limit = worker.memory_manager.memory_limit
    budget = replace(assignment.budget, total=min(assignment.budget.total, limit or assignment.budget.total))

    def check_wanted() -> None:
        task = worker.state.tasks.get(key)
        if task is None or task.state == "cancelled" or worker.status.name.startswith("clos"):
            raise Stopped

    def report() -> None:
        nonlocal reported
        if time.monotonic() - reported > _REPORT_EVERY:
            reported = time.monotonic()
            worker.log_event(assignment.topic, [assignment.token, worker.address, *done])

    def progress(size: int, tokens: int) -> None:
        nonlocal done
        check_wanted()
        done = (size, tokens)
        report()

    _check_code(assignment.code)
    use_one_thread()
    with _reserved(budget.total, limit, check_wanted), _collected_warnings() as collected:
        on_beat.set(report)
        report()
        outcome = _plainly(lambda: assignment.work(budget, progress))
    for stage, seconds in outcome.seconds.items():
        context_meter.digest_metric(stage, seconds, "seconds")
    outcome.warnings += collected
    outcome.peak_memory = peak_memory()
    return outcome


def _check_code(expected: str) -> None:
    if code_version() != expected:
        raise ShardmillError(
            f"a worker has shardmill {code_version()}, and the flow has {expected}. Install the same on both."
        )


def _plainly(call: Callable[[], T]) -> T:
    """Our errors travel without their causes, which may hold things that can't be pickled."""
    try:
        return call()
    except ShardmillError as error:
        plain = copy.copy(error)
    except MemoryError:
        plain = WorkerDied("it ran out of memory")
    raise plain


@contextmanager
def _reserved(memory: int, limit: int | None, check_wanted: Callable[[], None]) -> Iterator[None]:
    """A worker with several threads runs only as many units at once as fit in its memory."""
    global _memory_in_use
    with _memory_freed:
        while limit and _memory_in_use and _memory_in_use + memory > limit:
            _memory_freed.wait(0.5)
            check_wanted()
        _memory_in_use += memory
    try:
        yield
    finally:
        with _memory_freed:
            _memory_in_use -= memory
            _memory_freed.notify_all()


@cache
def _route_warnings() -> None:
    show = warnings.showwarning

    def route(message, category, filename, lineno, file=None, line=None):  # type: ignore[no-untyped-def]
        if (collected := _warnings.get(threading.get_ident())) is None:
            show(message, category, filename, lineno, file, line)
        elif len(collected) < 10:
            collected.append(f"{filename}:{lineno}: {inert(str(message), 500)}")

    warnings.showwarning = route


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """The Python warnings of this thread, such as a transform's. `catch_warnings` isn't thread-safe."""
    _route_warnings()
    collected = _warnings[threading.get_ident()] = []
    try:
        yield collected
    finally:
        del _warnings[threading.get_ident()]
