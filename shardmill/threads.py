"""Overlap slow calls while holding only a few of their results, and tell work that moves from work that is stuck."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from typing import TypeVar

from shardmill.errors import Stalled

T = TypeVar("T")
R = TypeVar("R")

on_beat: ContextVar[Callable[[], None]] = ContextVar("on_beat", default=lambda: None)


def beat() -> None:
    """Say that the work in hand has moved: a request was answered, or a batch was done."""
    on_beat.get()()


def unless_stalled(function: Callable[[], R], seconds: float) -> R:
    """Run it on a thread, and raise Stalled if it doesn't beat for so long. The thread is then left behind."""
    result: Future[R] = Future()
    moved = time.monotonic()

    def note_beat() -> None:
        nonlocal moved
        moved = time.monotonic()

    def run() -> None:
        on_beat.set(note_beat)
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), name="shardmill-watched", daemon=True).start()
    while not wait([result], min(seconds, 1)).done:
        if time.monotonic() - moved > seconds:
            raise Stalled
    return result.result()


def map_ahead(function: Callable[[T], R], items: Iterable[T], ahead: int = 16) -> Generator[R, None, None]:
    """`map`, in order, with up to `ahead` calls running or waiting to be taken."""
    pool = ThreadPoolExecutor(ahead, thread_name_prefix="shardmill-ahead")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
