"""Leases keep garbage collection and builds apart: each writes its own lease, and then looks for the other's."""

import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from contextvars import Context
from pathlib import Path
from typing import Literal, Self

import msgspec
import psutil

from shardmill.errors import MissingError, StorageError
from shardmill.format.paths import is_ours
from shardmill.storage import Location

Kind = Literal["build", "gc"]

LIFETIME = 120.0
"""The seconds that a lease counts for after its last renewal. Clocks must agree to within half of this."""
_RENEWALS_IN_A_LIFETIME = 8


class Holder(msgspec.Struct):
    """The content of a lease's file."""

    host: str
    pid: int
    process_space: str | None
    expires: float

    def is_alive(self) -> bool:
        if self.expires <= time.time():
            return False
        # A process that was killed on this machine need not be waited for.
        is_on_this_machine = self.process_space is not None and self.process_space == _process_space()
        return psutil.pid_exists(self.pid) if is_on_this_machine else True


class Lease:
    """A file that says that this process is at work on a dataset. A thread renews it from `take` until `release`."""

    def __init__(self, root: Location, kind: Kind) -> None:
        self.path = f"leases/{kind}-{secrets.token_hex(6)}.json"
        self._location = root / self.path
        self._renewed = time.time()
        self._has_lapsed = False
        self._released = threading.Event()
        self._renewing = threading.Lock()

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def take(self) -> None:
        self._renew()
        # In an empty context, the renewals don't count as progress of the work that took the lease.
        threading.Thread(target=Context().run, args=(self._keep,), name="shardmill-lease", daemon=True).start()

    def release(self) -> None:
        self._released.set()
        with self._renewing, suppress(StorageError):  # A file that can't be deleted expires by itself.
            self._location.delete()

    @property
    def unbroken(self) -> bool:
        """Whether others have had to respect this lease ever since it was taken."""
        return not self._has_lapsed and time.time() - self._renewed < LIFETIME / 2

    def _renew(self) -> None:
        now = time.time()
        holder = Holder(socket.gethostname(), os.getpid(), _process_space(), expires=now + LIFETIME)
        self._location.write(msgspec.json.encode(holder))
        self._has_lapsed = not self.unbroken
        self._renewed = now

    def _keep(self) -> None:
        while not self._released.wait(LIFETIME / _RENEWALS_IN_A_LIFETIME):
            with self._renewing, suppress(StorageError):
                if not self._released.is_set():
                    self._renew()


def live_leases(root: Location, kind: Kind) -> dict[str, Holder]:
    """Return the leases of one kind that still count, by path."""
    found = {}
    for name in (root / "leases").walk(kind):
        path = f"leases/{name}"
        if not is_ours(path):
            continue
        with suppress(MissingError, msgspec.DecodeError):
            holder = msgspec.json.decode((root / path).read(), type=Holder)
            if holder.is_alive():
                found[path] = holder
    return found


def _process_space() -> str | None:
    """Return a text that two processes share only if they can see each other's ids. It is known on Linux alone."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return None
