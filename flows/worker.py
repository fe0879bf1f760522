"""What runs inside Dask's workers. It must not import Prefect."""

import copy
import hashlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from distributed import get_worker
from distributed.metrics import context_meter

import shardmill
from shardmill.encode.engines import use_one_thread
from shardmill.errors import PassingError, ShardmillError
from shardmill.format.receipt import StoredFile
from shardmill.memory import peak_memory
from shardmill.storage import Location
from shardmill.tasks import verify
from shardmill.tasks.build_shard import Assignment, Outcome, build_shard
from shardmill.text import inert

T = TypeVar("T")

_REPORT_EVERY = 0.5
_memory_in_use = 0
_memory_freed = threading.Condition()
_warnings: dict[int, list[str]] = {}


class Stopped(Exception):
    """The flow no longer wants this task."""


@dataclass(frozen=True)
class Reach:
    """What a worker must be able to do, before it is given work."""

    code: str
    reads: list[Location]
    writes: Location | None = None


@cache
def code_version() -> str:
    """Two installs of one version number may differ, and would write different shards under one key."""
    folders = [Path(shardmill.__file__).parent, Path(verify.__file__).parent, Path(__file__).parent]
    files = {path for folder in folders for path in folder.rglob("*.py")}
    sums = sorted(hashlib.sha256(path.read_bytes()).digest() for path in files)
    return f"{shardmill.__version__}+{hashlib.sha256(b''.join(sums)).hexdigest()[:8]}"


def check_reach(reach: Reach) -> None:
    def check() -> None:
        _check_code(reach.code)
        for location in reach.reads:
            if location.stat() is None:
                raise ShardmillError(f"it can't see {location}. Use a store or a mount that all workers share.")
        if reach.writes:
            reach.writes.write(b"{}")
            reach.writes.delete()

    _plainly(check)


def run_shard(assignment: Assignment, code: str, topic: str) -> Outcome:
    worker = get_worker()
    key, reported = worker.get_current_task(), 0.0
    limit = worker.memory_manager.memory_limit
    assignment = replace(assignment, memory=min(assignment.memory, limit or assignment.memory))

    def check_wanted() -> None:
        task = worker.state.tasks.get(key)
        if task is None or task.state == "cancelled" or worker.status.name.startswith("clos"):
            raise Stopped

    def progress(size: int, tokens: int) -> None:
        nonlocal reported
        check_wanted()
        if time.monotonic() - reported > _REPORT_EVERY:
            reported = time.monotonic()
            worker.log_event(topic, [assignment.shard.key, size, tokens])

    _check_code(code)
    use_one_thread()
    with _reserved(assignment.memory, limit, check_wanted), _collected_warnings() as collected:
        outcome = _plainly(lambda: build_shard(assignment, progress))
    for stage, seconds in outcome.seconds.items():
        context_meter.digest_metric(stage, seconds, "seconds")
    outcome.warnings += collected
    outcome.peak_memory = peak_memory()
    return outcome


def check_files(root: Location, files: list[StoredFile]) -> list[str | None]:
    return _plainly(lambda: [verify.check_file(root, file) for file in files])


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
        plain = OutOfMemory("it ran out of memory")
    raise plain


class OutOfMemory(PassingError):
    pass


@contextmanager
def _reserved(memory: int, limit: int | None, check_wanted: Callable[[], None]) -> Iterator[None]:
    """A worker with several threads runs only as many shards at once as fit in its memory."""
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
