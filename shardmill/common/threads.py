"""Overlap slow calls while holding only a few of their results."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(function: Callable[[T], R], items: Iterable[T], ahead: int = 16) -> Generator[R, None, None]:
    """Yield what `map` would, in order, while up to `ahead` later calls run on threads or wait to be taken."""
    pool = ThreadPoolExecutor(ahead, thread_name_prefix="shardmill-ahead")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            # With a copy of the context, the call belongs to the same watchdog as its caller.
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
