"""Leases keep garbage collection and builds apart: each writes its own, then looks for the other's."""

import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import msgspec
import psutil

from shardmill.errors import MissingError, StorageError
from shardmill.format.paths import is_ours
from shardmill.storage import Location

Kind = Literal["build", "gc"]

LIFETIME = 120.0  # Seconds that a lease counts after its last renewal. Clocks must agree to within half of this.


class Holder(msgspec.Struct):
    host: str
    pid: int
    process_space: str | None
    expires: float

    def is_alive(self) -> bool:
        here = self.process_space is not None and self.process_space == _process_space()
        return self.expires > time.time() and (not here or psutil.pid_exists(self.pid))


class Lease:
    """Held, and renewed on a thread, for the length of a `with` block."""

    def __init__(self, root: Location, kind: Kind) -> None:
        self.path = f"leases/{kind}-{secrets.token_hex(6)}.json"
        self._root = root
        self._renewed = time.time()
        self._lapsed = False
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="shardmill-lease", daemon=True)

    def __enter__(self) -> Self:
        self._renew()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._thread.join()
        with suppress(StorageError):  # it expires by itself
            (self._root / self.path).delete()

    @property
    def unbroken(self) -> bool:
        """Whether others have had to respect this lease ever since it was taken."""
        return not self._lapsed and time.time() - self._renewed < LIFETIME / 2

    def _renew(self) -> None:
        now = time.time()
        holder = Holder(socket.gethostname(), os.getpid(), _process_space(), now + LIFETIME)
        (self._root / self.path).write(msgspec.json.encode(holder))
        self._lapsed, self._renewed = not self.unbroken, now

    def _keep(self) -> None:
        while not self._released.wait(LIFETIME / 8):
            with suppress(StorageError):
                self._renew()


def live_leases(root: Location, kind: Kind) -> dict[str, Holder]:
    """The leases of one kind that still count, by path."""
    found = {}
    for name in (root / "leases").walk(kind):
        if is_ours(path := f"leases/{name}"):
            with suppress(MissingError, msgspec.DecodeError):
                holder = msgspec.json.decode((root / path).read(), type=Holder)
                if holder.is_alive():
                    found[path] = holder
    return found


def _process_space() -> str | None:
    """Equal for two processes only if they can see each other's ids. Known on Linux."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return None
