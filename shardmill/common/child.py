"""Call a function in a child process, which can be stopped and whose memory is watched.

This is for code that we can't trust to end or to stay small: a user's transform during planning, and a library that
parses a whole file. A thread wouldn't do, since Python can't stop one, and one that holds the GIL stops all others.

A child is kept for a few seconds after a call, so that a series of calls starts only one.
"""

import atexit
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import psutil

from shardmill.common.watchdog import beat
from shardmill.errors import Stalled

T = TypeVar("T")

_POLL_SECONDS = 0.01
_IDLE_SECONDS = 3


class ChildTooLarge(Exception):
    """The child outgrew its memory, and was killed."""


class ChildDied(Exception):
    """The child ended without an answer, as in a crash. Its argument is the exit status."""


class _Surroundings(NamedTuple):
    """What a child inherits. It serves a further call only if none of this has changed."""

    parent: int
    folder: str
    environment: dict[str, str]

    @classmethod
    def now(cls) -> "_Surroundings":
        return cls(os.getpid(), os.getcwd(), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})


class _Child:
    """A process that runs `child_main.py`."""

    def __init__(self, surroundings: _Surroundings) -> None:
        self.surroundings = surroundings
        self.calls = 0
        self._pipe, other_end = Pipe()
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shardmill.common.child_main", str(other_end.fileno())],
                pass_fds=[other_end.fileno()],
                env=surroundings.environment,
                stdout=sys.__stderr__,  # Our own stdout may be JSON.
            )
        self._usage = psutil.Process(self._process.pid)
        atexit.register(self.kill)

    def call(self, function: Callable[[], Any], what: str, *, memory: int, timeout: float) -> tuple[bool, Any]:
        """Return whether the function succeeded, and its result or its error."""
        self.calls += 1
        try:
            self._pipe.send_bytes(cloudpickle.dumps((function, timeout)))
            while not self._pipe.poll(_POLL_SECONDS):  # Starting and importing shardmill is not the function's time.
                beat()
            self._pipe.recv_bytes()
            deadline = time.monotonic() + timeout
            while not self._pipe.poll(_POLL_SECONDS):
                if self._usage.memory_info().rss > memory:
                    raise ChildTooLarge
                if time.monotonic() > deadline:
                    raise Stalled(what, timeout)
            answer: tuple[bool, Any] = self._pipe.recv()
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            raise ChildDied(self._process.wait()) from None
        return answer

    def kill(self) -> None:
        atexit.unregister(self.kill)
        if self.surroundings.parent == os.getpid():
            self._process.kill()
            self._process.wait()


_idle: dict[str, _Child] = {}  # by what it runs
_idle_lock = threading.Lock()


def call_in_child(function: Callable[[], T], what: str, *, memory: int, timeout: float = math.inf) -> T:
    """Return the function's result or raise its error, or else raise `ChildTooLarge`, `ChildDied` or `Stalled`.

    The function, its result and its errors are pickled. `what` names the work, such as "the transform".
    """
    child = _take_child(what)
    try:
        has_succeeded, result = child.call(function, what, memory=memory, timeout=timeout)
    except BaseException:
        child.kill()
        raise
    _keep_for_a_while(child, what)
    if has_succeeded:
        value: T = result
        return value
    if isinstance(result, MemoryError):
        raise ChildTooLarge
    raise result


def _take_child(what: str) -> _Child:
    surroundings = _Surroundings.now()
    with _idle_lock:
        child = _idle.pop(what, None)
    if child and child.surroundings == surroundings:
        return child
    if child:
        child.kill()
    return _Child(surroundings)


def _keep_for_a_while(child: _Child, what: str) -> None:
    calls_so_far = child.calls

    def kill_if_unused() -> None:
        with _idle_lock:
            if _idle.get(what) is child and child.calls == calls_so_far:
                _idle.pop(what).kill()

    with _idle_lock:
        with suppress(KeyError):  # Another thread may have left one meanwhile.
            _idle.pop(what).kill()
        _idle[what] = child
    timer = threading.Timer(_IDLE_SECONDS, kill_if_unused)
    timer.daemon = True
    timer.start()
