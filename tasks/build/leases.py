"""Hold a build's lease, which keeps gc from deleting the files that the build is about to publish."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from shardmill.errors import Stalled
from shardmill.format.lease import Lease, live_leases
from shardmill.storage import Location
from shardmill.tasks.run.executor import Executor
from shardmill.tasks.run.reporter import Reporter

_POLL_SECONDS = 1


@contextmanager
def build_lease(root: Location, executor: Executor, reporter: Reporter) -> Iterator[Lease]:
    """Take a lease, and wait for any gc that began before it. No gc can then run until the block ends."""
    lease = Lease(root, "build")
    try:
        executor.watch("taking a lease", lease.take)
        _wait_for_gc(root, executor, reporter)
        yield lease
    finally:
        _release(lease, executor)


def _wait_for_gc(root: Location, executor: Executor, reporter: Reporter) -> None:
    def is_gc_running() -> bool:
        return bool(executor.watch("looking for leases", partial(live_leases, root, "gc")))

    if is_gc_running():
        reporter.note(f"Waiting for the garbage collection of {root} to end.")
        while is_gc_running():
            time.sleep(_POLL_SECONDS)


def _release(lease: Lease, executor: Executor) -> None:
    if not executor.has_abandoned_writes:
        with suppress(Stalled):  # The lease then expires by itself.
            executor.watch("giving up a lease", lease.release)
        return

    # A request that is already on its way can't be called back, and it may be the one that creates a manifest. So the
    # lease outlives the build, until that request is answered.
    def release_when_answered() -> None:
        executor.wait_for_abandoned_writes()
        lease.release()

    threading.Thread(target=release_when_answered, name="shardmill-release", daemon=True).start()
