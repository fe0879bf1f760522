"""One rank's samples with row groups fetched and decoded a window ahead."""

import logging
import math
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import accumulate

from shardmill.common.text import MIB
from shardmill.errors import TransientError
from shardmill.reader.batches import Collator
from shardmill.reader.groups import GroupReader
from shardmill.reader.part import Part
from shardmill.reader.samples import Group, Samples
from shardmill.reader.window import Window

_LOG_EVERY = 30.0
_log = logging.getLogger("shardmill")


class Holdings:
    """The row groups of some parts, numbered as one series."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts, self.firsts = parts, list(accumulate((len(part.sizes) for part in parts), initial=0))

    def locate(self, group: int) -> tuple[Part, int]:
        number = bisect_right(self.firsts, group) - 1
        return self.parts[number], group - self.firsts[number]

    def size(self, group: int) -> int:
        part, own = self.locate(group)
        return int(part.catalog.sizes[own])

    def least(self, group: int) -> int:
        """That it takes of the memory limit."""
        part, own = self.locate(group)
        return int(part.sizes[own])

    def cost(self, group: int) -> int:
        part, own = self.locate(group)
        return int(part.catalog.sizes[own] + part.catalog.rows[own] * part.row_bytes)


class Feed:
    """Lives for one loop over a stream, from step `first` up to `stop`."""

    def __init__(
        self,
        holdings: Holdings,
        window: Callable[[int], Window],
        first: int,
        stop: int | None,
        *,
        collator: Collator,
        slots: int,
        memory: int | None,
        timeout: float,
    ) -> None:
        self._holdings, self._window, self._collator, self._slots = holdings, window, collator, slots
        self._stop, self._memory, self._timeout, self._is_stuck = stop, memory, timeout, False
        catalogs = [part.catalog for part in holdings.parts]
        # It is `_wait` that gives up.
        self._readers = {part: GroupReader(part.catalog, part.stats, math.inf) for part in holdings.parts}
        self._columns = {part: collator.columns_to_read(part.catalog) for part in holdings.parts}
        # Threads mostly wait on a remote store. For a local one, more than two only fight for the GIL.
        threads = 2 if all(catalog.root.is_local for catalog in catalogs) else 16
        threads = max(min(threads, 64 * MIB // max(1, *(int(catalog.sizes.max()) for catalog in catalogs))), 1)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="shardmill-reader")
        self._futures: dict[int, Future[Group]] = {}
        self._ready: dict[int, Group] = {}
        self._spent: deque[tuple[int, Future[Group]]] = deque()
        self._windows = [self._window_from(first)]
        self._request()

    def close(self) -> None:
        for reader in self._readers.values():
            reader.abandon()
        self._pool.shutdown(wait=not self._is_stuck, cancel_futures=True)
        self._futures.clear()
        self._ready.clear()
        self._spent.clear()

    def draw(self, step: int, first: int, size: int, batches: int) -> Samples:
        self.advance(step)
        return self.samples(step, first, batches * size)

    def advance(self, step: int) -> None:
        """No step before this one will be asked for again."""
        while step >= self._windows[0].stop:
            self._window_at(step)
            del self._windows[0]
            self._request()

    def samples(self, step: int, slot: int, most: int) -> Samples:
        """From a slot of a step on, as far as its window goes. `slot` counts from this rank's first."""
        window = self._window_at(step)
        first = (step - window.first) * self._slots + slot
        (numbers, starts, stops), counts = window.spans(first, most)
        ready = self._ready
        groups = [ready.get(number) or self._wait(number) for number in numbers]
        return Samples(list(zip(groups, starts, stops, strict=True)), counts)

    def _window_at(self, step: int) -> Window:
        while step >= self._windows[-1].stop:
            self._windows.append(self._window_from(self._windows[-1].stop))
        return self._windows[0] if step < self._windows[0].stop else next(w for w in self._windows if step < w.stop)

    def _window_from(self, step: int) -> Window:
        """One that doesn't fit in memory is read as several, which may fetch a group more than once."""
        window = self._window(step)
        if self._memory is not None:
            window.shorten(self._holdings.least, self._memory)
        return window

    def _request(self) -> None:
        """Hold the current window's groups, and as many of the next one's as the memory allows."""
        current = self._windows[0]
        wanted, cost = dict.fromkeys(current.needed), self._holdings.cost
        spare = math.inf if self._memory is None else self._memory - sum(map(cost, wanted))
        later = [group for group in self._futures if group in current.kept]
        if self._stop is None or current.stop < self._stop:
            later += self._window_at(current.stop).needed
        for group in later:
            if group not in wanted and (spare := spare - cost(group)) >= 0:
                wanted[group] = None
        self._spent.clear()
        for group in [group for group in self._futures if group not in wanted]:
            self._ready.pop(group, None)
            if not (future := self._futures.pop(group)).cancel():
                self._spent.append((self._holdings.size(group), future))
        for group in wanted:
            self._submit(group)

    def _submit(self, group: int) -> Future[Group]:
        if group not in self._futures:
            self._futures[group] = self._pool.submit(self._load, group)
        return self._futures[group]

    def _load(self, group: int) -> Group:
        # Old groups are let go just as new ones need their memory. A whole window freed at once would go
        # back to the kernel, and faulting it in again costs a third as much as decoding.
        with suppress(IndexError):
            needed = size = self._holdings.size(group)
            while needed > size // 2:
                needed -= self._spent.popleft()[0]
        part, own = self._holdings.locate(group)
        return self._collator.decode(part.catalog, own, self._readers[part].read_for_stream(own, self._columns[part]))

    def _bytes_read(self) -> int:
        return sum(part.stats.bytes_read for part in self._holdings.parts)

    def _wait(self, group: int) -> Group:
        start, future, read = time.perf_counter(), self._submit(group), self._bytes_read()
        moved = start
        try:
            while not (future.done() or wait([future], min(self._timeout / 4, _LOG_EVERY)).done):
                if self._bytes_read() > read:  # it is behind other groups, and they are coming
                    moved, read = time.perf_counter(), self._bytes_read()
                else:
                    self._keep_waiting(group, time.perf_counter() - moved)
            self._ready[group] = future.result()
        finally:
            self._holdings.locate(group)[0].stats.wait_seconds += time.perf_counter() - start
        return self._ready[group]

    def _keep_waiting(self, group: int, seconds: float) -> None:
        part, own = self._holdings.locate(group)
        file, cause = part.catalog.locate(own)[0].location, part.stats.last_fault or "The store doesn't answer."
        if seconds < self._timeout:
            _log.warning("Waited %.0f s for %s, of at most %.0f. %s", seconds, file, self._timeout, cause)
            return
        self._is_stuck = True
        raise TransientError(
            f"no data came for {seconds:.0f} s, waiting for {file}. {cause} To wait longer, raise timeout."
        )
