"""Prove that a run's process is gone.

For as long as it lives, each attempt at a run holds a lock on a file in Prefect's home. The system frees the lock when
the process dies, however it dies. So a file whose lock is free is proof, and a run that has no file is left alone.
"""

import fcntl
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple
from uuid import UUID

from prefect.settings import get_current_settings


class Attempt(NamedTuple):
    """One attempt at a flow run. Pressing Retry makes another."""

    run_id: UUID
    run_count: int

    @property
    def path(self) -> Path:
        return _folder() / f"{self.run_id}.{self.run_count}.lock"


class RunLock:
    """The lock that shows an attempt to be alive, from its making until `release`.

    If Prefect's home can't be written, no lock is taken, and the run is never taken for dead.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._path = attempt.path
        self._file: IO[str] | None = None
        unlocked = self._path.with_suffix(".new")  # Under its real name, the file must never be seen unlocked.
        with suppress(OSError):
            unlocked.parent.mkdir(parents=True, exist_ok=True)
            self._file = open(unlocked, "w")  # noqa: SIM115 (`release` closes it.)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            unlocked.rename(self._path)

    def release(self, *, is_end_recorded: bool) -> None:
        """Free the lock. The file stays if the server may still take the run for Running."""
        if is_end_recorded:
            with suppress(OSError):
                self._path.unlink()
        if self._file:
            self._file.close()


def dead_attempts() -> Iterator[Attempt]:
    """Yield each attempt whose process has ended without removing its file."""
    for path in _folder().glob("*.lock"):
        try:
            run_id, run_count = path.stem.split(".")
            attempt = Attempt(UUID(run_id), int(run_count))
            with open(path) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (OSError, ValueError):
            continue
        yield attempt


def _folder() -> Path:
    return get_current_settings().home / "shardmill-runs"
