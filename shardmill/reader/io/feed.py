"""Fetch and decode the row groups of one rank's samples in threads, a window ahead of the loop that uses them.

A *step* is one global batch, and a *slot* is one sample's place in it. A *window* is a run of steps whose row groups
are held and shuffled together. A *part* is one of the datasets that the stream reads.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from shardmill.common.text import MIB
from shardmill.errors import TransientError
from shardmill.reader.batch.plan import BatchPlan
from shardmill.reader.batch.samples import Samples
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.io.decoding import DecodedGroup, columns_to_read, decode_group
from shardmill.reader.io.groups import GroupReader
from shardmill.reader.order.numbered_groups import NumberedGroups
from shardmill.reader.order.window import Window

# Threads mostly wait on a remote store. For a local one, more than two only fight for the GIL.
_LOCAL_THREADS = 2
_REMOTE_THREADS = 16
_MOST_BYTES_IN_THREADS = 64 * MIB
# A wait is looked at this often within its timeout, and logged at least every so many seconds.
_CHECKS_IN_A_TIMEOUT = 4
_MOST_SECONDS_BETWEEN_CHECKS = 30.0

_log = logging.getLogger("shardmill")


@dataclass(frozen=True)
class FeedSettings:
    """What a `Feed` needs to know of its stream, apart from the order of the samples."""

    plan: BatchPlan  # It says which columns to read, and how to hold them.
    slots: int  # The samples that this rank gets at each step.
    memory_limit: int | None
    timeout: float  # The seconds to wait while no data comes.


class _Spent(NamedTuple):
    """A row group that is no longer wanted, and whose memory has not been freed yet."""

    size: int
    future: Future[DecodedGroup]


class Feed:
    """The samples of one loop over a stream, from step `first` up to `stop`.

    It holds the row groups of the current window, and as many of the next one's as the memory limit allows. Call `draw`
    with steps that never go back, and then `close`.

    Args:
        groups: The row groups that the windows name by number.
        make_window: A function that returns the window from a given step on.
    """

    def __init__(
        self,
        groups: NumberedGroups,
        make_window: Callable[[int], Window],
        settings: FeedSettings,
        *,
        first: int,
        stop: int | None,
    ) -> None:
        self._groups = groups
        self._make_window = make_window
        self._settings = settings
        self._stop = stop
        self._has_timed_out = False
        # The readers try again for ever. It is `_wait_for` that gives up.
        self._readers = {part: GroupReader(part.catalog, part.stats, timeout=math.inf) for part in groups.parts}
        self._columns = {part: columns_to_read(settings.plan, part.catalog) for part in groups.parts}
        threads = _count_threads([part.catalog for part in groups.parts])
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="shardmill-reader")
        self._futures: dict[int, Future[DecodedGroup]] = {}  # Every row group that is held or on its way.
        self._ready: dict[int, DecodedGroup] = {}  # Those that have been used, to spare asking a future again.
        self._spent: deque[_Spent] = deque()
        self._windows = [self._window_from(first)]  # The current window, and then any later ones.
        self._request_groups()

    def close(self) -> None:
        for reader in self._readers.values():
            reader.abandon()
        # After a timeout, a thread may be stuck on a store that is silent.
        self._pool.shutdown(wait=not self._has_timed_out, cancel_futures=True)
        self._futures.clear()
        self._ready.clear()
        self._spent.clear()

    def draw(self, step: int, first_slot: int, batch_size: int, most_batches: int) -> Samples:
        """Move on to a step, and return up to `most_batches` batches of samples from one of its slots on."""
        self.advance(step)
        return self.samples(step, first_slot, most_batches * batch_size)

    def advance(self, step: int) -> None:
        """Let go of the windows before this step. No earlier step may be asked for again."""
        while step >= self._windows[0].stop:
            self._add_windows_up_to(step)
            del self._windows[0]
            self._request_groups()

    def samples(self, step: int, slot: int, most: int) -> Samples:
        """Return up to `most` samples from a slot of a step on, as far as its window goes.

        `slot` counts from this rank's first.
        """
        window = self._window_at(step)
        spans = window.spans((step - window.first) * self._settings.slots + slot, most)
        ready = self._ready
        decoded = [ready.get(number) or self._wait_for(number) for number in spans.groups]
        return Samples(list(zip(decoded, spans.starts, spans.stops, strict=True)), spans.counts)

    def _window_at(self, step: int) -> Window:
        if step < self._windows[0].stop:
            return self._windows[0]
        self._add_windows_up_to(step)
        return next(window for window in self._windows if step < window.stop)

    def _add_windows_up_to(self, step: int) -> None:
        while step >= self._windows[-1].stop:
            self._windows.append(self._window_from(self._windows[-1].stop))

    def _window_from(self, step: int) -> Window:
        window = self._make_window(step)
        if self._settings.memory_limit is not None:
            # A window that doesn't fit in memory is read as several, which may fetch a row group more than once.
            window.shorten(self._groups.least_memory, self._settings.memory_limit)
        return window

    def _request_groups(self) -> None:
        wanted = self._wanted_groups()
        self._retire_groups(keep=wanted)
        for number in wanted:
            self._submit(number)

    def _wanted_groups(self) -> Collection[int]:
        """Return the current window's row groups, and then as many for later windows as the memory limit allows."""
        current = self._windows[0]
        for_later = [number for number in self._futures if number in current.worth_keeping]
        if self._stop is None or current.stop < self._stop:
            for_later.extend(self._window_at(current.stop).needed)

        wanted = dict.fromkeys(current.needed)  # This is a set that keeps its order.
        limit = self._settings.memory_limit
        spare = math.inf if limit is None else limit - sum(map(self._groups.full_memory, wanted))
        for number in for_later:
            if number in wanted:
                continue
            spare -= self._groups.full_memory(number)
            if spare < 0:
                break
            wanted[number] = None
        return wanted

    def _retire_groups(self, keep: Collection[int]) -> None:
        """Cancel the other row groups, or leave them to `_free_spent_groups` if they have been read already."""
        self._spent.clear()
        unwanted = [number for number in self._futures if number not in keep]
        for number in unwanted:
            self._ready.pop(number, None)
            future = self._futures.pop(number)
            if not future.cancel():
                self._spent.append(_Spent(self._groups.decoded_bytes(number), future))

    def _submit(self, number: int) -> Future[DecodedGroup]:
        if number not in self._futures:
            self._futures[number] = self._pool.submit(self._load, number)
        return self._futures[number]

    def _load(self, number: int) -> DecodedGroup:
        """Fetch and decode one row group. This runs in a thread of the pool."""
        self._free_spent_groups(self._groups.decoded_bytes(number))
        part, group = self._groups.locate(number)
        arrays = self._readers[part].read_for_stream(group, self._columns[part])
        return decode_group(self._settings.plan, part.catalog, group, arrays)

    def _free_spent_groups(self, size: int) -> None:
        """Free about this many bytes, just as a new row group needs them.

        A whole window freed at once would go back to the kernel, and faulting it in again costs a third as much as
        decoding does.
        """
        still_needed = size
        with suppress(IndexError):  # None may be left, and other threads take them too.
            while still_needed > size // 2:  # Past half way, one more group of like size would be further off.
                still_needed -= self._spent.popleft().size

    def _wait_for(self, number: int) -> DecodedGroup:
        started = time.perf_counter()
        future = self._submit(number)
        try:
            if not future.done():
                self._wait_while_data_comes(number, future)
            self._ready[number] = future.result()
        finally:
            part, _ = self._groups.locate(number)
            part.stats.wait_seconds += time.perf_counter() - started
        return self._ready[number]

    def _wait_while_data_comes(self, number: int, future: Future[DecodedGroup]) -> None:
        """Wait until a row group is done. Any data counts as progress, since it may be queued behind other groups."""
        interval = min(self._settings.timeout / _CHECKS_IN_A_TIMEOUT, _MOST_SECONDS_BETWEEN_CHECKS)
        last_progress = time.perf_counter()
        bytes_read = self._bytes_read()
        while not wait([future], interval).done:
            if self._bytes_read() > bytes_read:
                last_progress = time.perf_counter()
                bytes_read = self._bytes_read()
            else:
                self._warn_or_give_up(number, seconds=time.perf_counter() - last_progress)

    def _bytes_read(self) -> int:
        return sum(part.stats.bytes_read for part in self._groups.parts)

    def _warn_or_give_up(self, number: int, seconds: float) -> None:
        part, group = self._groups.locate(number)
        file = part.catalog.location_of(group)
        cause = part.stats.last_fault or "The store doesn't answer."
        timeout = self._settings.timeout
        if seconds < timeout:
            _log.warning("Waited %.0f s for %s, of at most %.0f. %s", seconds, file, timeout, cause)
            return
        self._has_timed_out = True
        raise TransientError(
            f"no data came for {seconds:.0f} s, waiting for {file}. {cause} To wait longer, raise timeout."
        )


def _count_threads(catalogs: list[Catalog]) -> int:
    is_local = all(catalog.root.is_local for catalog in catalogs)
    useful = _LOCAL_THREADS if is_local else _REMOTE_THREADS
    largest_group = max(int(catalog.sizes.max()) for catalog in catalogs)
    affordable = _MOST_BYTES_IN_THREADS // max(largest_group, 1)
    return max(min(useful, affordable), 1)
