"""Whoever follows a run: Prefect's log and artifacts always, and a terminal if the CLI started it."""

import threading
import time
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol
from uuid import UUID

from prefect import artifacts, get_run_logger

from shardmill.tasks.plan import Plan
from shardmill.text import format_size

_ARTIFACT_EVERY = 5.0
_LOG_EVERY = 30.0


class Display(Protocol):
    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def progress(self, done: int, total: int, tokens: int) -> None: ...


@dataclass
class Attendance:
    """What the CLI hands to the flow, beside its parameters."""

    display: Display
    plan: Plan | None = None
    """Made before Prefect started, so that a mistake shows at once."""
    summary: str = ""


attendance: ContextVar[Attendance | None] = ContextVar("attendance", default=None)


class Watcher:
    def __init__(self) -> None:
        self._logger = get_run_logger()
        self.attended = attendance.get()

    def note(self, text: str) -> None:
        self._logger.info(text)
        if self.attended:
            self.attended.display.note(text)

    def warn(self, text: str) -> None:
        self._logger.warning(text)
        if self.attended:
            self.attended.display.warn(text)

    def log(self, text: str) -> None:
        self._logger.info(text)

    def link(self, url: str, text: str) -> None:
        self.note(f"{text}: {url}")
        artifacts.create_link_artifact(url, text, description=text)


class Progress:
    """Source bytes and tokens done, from the workers' reports. Any thread may report."""

    def __init__(self, watcher: Watcher, total: int) -> None:
        self._watcher, self._total = watcher, max(total, 1)
        self._lock = threading.Lock()
        self._running: dict[str, tuple[int, int]] = {}
        self._finished: set[str] = set()
        self._bytes = self._tokens = 0
        self._artifact: Any = artifacts.create_progress_artifact(0, description="Source bytes read")
        self._artifact_at = self._logged_at = time.monotonic()

    def report(self, key: str, size: int, tokens: int, *, finished: bool = False) -> None:
        with self._lock:
            if finished:
                self._running.pop(key, None)
                self._finished.add(key)
                self._bytes, self._tokens = self._bytes + size, self._tokens + tokens
            elif key not in self._finished:  # a report may arrive after the result
                self._running[key] = (size, tokens)

    def show(self, *, final: bool = False) -> None:
        with self._lock:
            done = self._bytes + sum(size for size, _ in self._running.values())
            tokens = self._tokens + sum(count for _, count in self._running.values())
        if self._watcher.attended:
            self._watcher.attended.display.progress(done, self._total, tokens)
        now, text = (time.monotonic(), f"{format_size(done)} of {format_size(self._total)} read, {tokens:,} tokens")
        if final or now - self._artifact_at > _ARTIFACT_EVERY:
            self._artifact_at = now
            with suppress(Exception):  # a build doesn't fail for want of a progress bar
                artifacts.update_progress_artifact(UUID(str(self._artifact)), 100 * done / self._total, text)
        if now - self._logged_at > _LOG_EVERY:
            self._logged_at = now
            self._watcher.log(text)
