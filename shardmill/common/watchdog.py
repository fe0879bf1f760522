"""Tell work that moves from work that is stuck, and keep work that was given up from writing.

Work shows that it is alive by calling `beat()`, as each storage request and each batch does. Python can't kill a
thread, so stuck work is only abandoned, and may wake up later. By then its lease may be gone. Every request that
changes a store is therefore made within `writing()`, which refuses abandoned work.

The hooks are context variables. A thread that does part of the work must be given a copy of its starter's context.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import TypeVar

from shardmill.common.text import inert
from shardmill.errors import Abandoned, Stalled

R = TypeVar("R")

on_beat: ContextVar[Callable[[], None]] = ContextVar("on_beat", default=lambda: None)
"""Whoever watches the work sets this, to hear of each beat."""

around_write: ContextVar[Callable[[], AbstractContextManager[object]]] = ContextVar("around_write", default=nullcontext)
"""Whoever watches the work sets this to a context manager that raises `Abandoned` once the work is given up."""


def beat() -> None:
    """Say that the work in hand has moved: a request was answered, or a batch was done."""
    on_beat.get()()


def writing() -> AbstractContextManager[object]:
    """Wrap one try of a request that creates, replaces or deletes a file. It raises if the work was given up."""
    return around_write.get()()


class Watchdog:
    """Runs one function on a thread, and gives it up if it goes too long without a beat."""

    def __init__(self, stall_timeout: float, what: str = "the work") -> None:
        self._what = what
        self._stall_timeout = stall_timeout
        self._last_beat = time.monotonic()
        self._changed = threading.Condition()
        self._is_abandoned = False
        self._writes_in_flight = 0

    def run(self, function: Callable[[], R]) -> R:
        """Return the function's result, or raise `Stalled`. After that, or after Ctrl-C, it can begin no write."""
        result: Future[R] = Future()

        def work() -> None:
            on_beat.set(self._note_beat)
            around_write.set(self._write)
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        thread = threading.Thread(target=copy_context().run, args=(work,), name="shardmill-watched", daemon=True)
        try:
            thread.start()
            while not wait([result], timeout=min(self._stall_timeout, 1)).done:
                if time.monotonic() - self._last_beat > self._stall_timeout:
                    raise Stalled(inert(self._what), self._stall_timeout)
        except BaseException:
            with self._changed:
                self._is_abandoned = True
            raise
        return result.result()

    @property
    def is_writing(self) -> bool:
        """Whether the function has sent a write that is not answered yet, and so may still take effect."""
        return self._writes_in_flight > 0

    def wait_for_writes(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.is_writing)

    def _note_beat(self) -> None:
        self._last_beat = time.monotonic()

    @contextmanager
    def _write(self) -> Iterator[None]:
        with self._changed:
            if self._is_abandoned:
                raise Abandoned
            self._writes_in_flight += 1
        try:
            yield
        finally:
            with self._changed:
                self._writes_in_flight -= 1
                self._changed.notify_all()
