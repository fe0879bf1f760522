"""One rank's batches from a cursor on: the order, the feeds and the collator, put together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import repeat
from typing import Any

import numpy as np

from shardmill.common.text import MIB, format_size
from shardmill.errors import UsageError
from shardmill.format.arrays import Array
from shardmill.reader.batches import Collator
from shardmill.reader.catalog import Catalog
from shardmill.reader.continuing import stream_calendar
from shardmill.reader.cursor import Cursor
from shardmill.reader.feed import Feed, Holdings
from shardmill.reader.part import Part
from shardmill.reader.schedule import Blended, Schedule, Single
from shardmill.reader.slot_by_slot import SlotBySlot
from shardmill.reader.state import BLENDED_ORDER, Continuation, Settings, State
from shardmill.reader.window import Window


@dataclass(frozen=True)
class RankSettings:
    """The settings that the global batch doesn't depend on."""

    rank: int
    world_size: int
    batch_size: int
    columns: Sequence[str] | None
    memory_limit: int | None
    timeout: float


class Batcher:
    def __init__(
        self,
        catalogs: list[Catalog],
        weights: list[float],
        settings: Settings,
        since: Continuation,
        local: RankSettings,
        step: int = 0,
        saved: State | None = None,
    ) -> None:
        """The memory limit is checked for the epoch of `step`. The order is that of a `saved` state, or the newest."""
        global_batch = settings.global_batch_size
        if global_batch % (local.batch_size * local.world_size):
            raise UsageError(
                f"the global batch size, {global_batch}, is not a multiple of batch_size {local.batch_size} times "
                f"world_size {local.world_size}. Change batch_size, or call continue_from for another global batch."
            )
        self.catalogs, self.weights, self.settings, self.local = catalogs, weights, settings, local
        self.since, self.samples_per_step = since, global_batch // local.world_size
        self.slots = range(local.rank * self.samples_per_step, (local.rank + 1) * self.samples_per_step)
        self.collator = Collator(catalogs, local.columns, settings.seq_len, settings.drop_last)
        self.parts = list(map(Part, catalogs, weights, repeat(settings), since.places))
        common = self.parts, weights, settings, self.slots
        is_blended = len(catalogs) > 1 and (saved is None or saved.order_version == BLENDED_ORDER)
        for part in self.parts:
            _check_groups_fit(part.catalog, settings.shuffle_window)
            _check_enough_samples(part, can_fill=len(catalogs) == 1)
        self.calendar = stream_calendar(self.parts, since)
        self.schedule: Schedule
        if is_blended:
            self.schedule = Blended(*common, saved.period or None if saved else None)
        else:
            self.schedule = Single(*common) if len(catalogs) == 1 else SlotBySlot(*common)
        if (limit := local.memory_limit) is not None:
            need = self.schedule.most_bytes(step - since.step)
            if is_blended and need > limit:  # what was enough for the first order stays so, in shorter windows
                need = min(need, SlotBySlot(*common).most_bytes(0))
            _check_memory(limit, need, catalogs)

    def run(self, cursor: Cursor, loop: int, dtypes: Mapping[str, np.dtype[Any]]) -> Iterator[dict[str, Array]]:
        # glibc keeps twice the largest block that was ever freed. With less, each batch's pages are faulted in anew.
        np.empty(8 * MIB, np.uint8)
        while cursor.has_next(loop):
            yield from self._run_until_seek(cursor, loop, dtypes)

    def _run_until_seek(
        self, cursor: Cursor, loop: int, dtypes: Mapping[str, np.dtype[Any]]
    ) -> Iterator[dict[str, Array]]:
        size, seeks = self.local.batch_size, cursor.seeks
        at_once, most = 1, self.collator.batches_at_once(size)
        begin, stop = self.since.step, None if cursor.stop is None else cursor.stop - self.since.step
        with closing(self.schedule.open(self._open_feed, cursor.step - begin, stop)) as source:
            while cursor.has_next(loop):
                # Samples hold their row groups, so they must be gone before the next window is read.
                samples = source.draw(cursor.step - begin, cursor.samples_in_step, size, at_once)
                arrays = self.collator.collate(samples, dtypes)
                del samples
                for start in range(0, len(next(iter(arrays.values()))), size):
                    cursor.advance(loop, size, self.samples_per_step)
                    yield {name: values[start : start + size] for name, values in arrays.items()}
                    if cursor.seeks != seeks or cursor.step == cursor.stop:  # a Mix's epoch may end within a window
                        return
                at_once = min(2 * at_once, most)  # from one, so that the first batch waits for little data

    def _open_feed(
        self, holdings: Holdings, window: Callable[[int], Window], first: int, share: Fraction, stop: int | None
    ) -> Feed:
        limit = self.local.memory_limit
        settings: dict[str, Any] = {"memory": limit and int(limit * share), "timeout": self.local.timeout}
        return Feed(holdings, window, first, stop, collator=self.collator, slots=len(self.slots), **settings)


def _check_memory(limit: int, need: int, catalogs: list[Catalog]) -> None:
    if need <= limit:
        return
    least = sum(min(2 * int(catalog.sizes.max()), int(catalog.sizes.sum())) for catalog in catalogs)
    other = (
        ", or lower shuffle_window, which changes the order"
        if least <= limit
        else ". However small the window, it may hold two row groups of each dataset"
    )
    raise UsageError(
        f"memory_limit is {format_size(limit)}, too little for one shuffle window on this rank. "
        f"Raise memory_limit to {-(-need // MIB)}MiB{other}."
    )


def _check_enough_samples(part: Part, can_fill: bool) -> None:
    if part.calendar.steps == 0:
        raise UsageError(
            f"{part.catalog.name} has {part.samples:,} samples, too few for one global batch of "
            f"{part.settings.global_batch:,}. Lower batch_size or seq_len{', or pass drop_last=False' * can_fill}."
        )


def _check_groups_fit(catalog: Catalog, window: int) -> None:
    if not catalog.manifest and (size := int(catalog.sizes.max(initial=0))) > window:
        file = catalog.locate(int(catalog.sizes.argmax()))[0]
        raise UsageError(
            f"{file.location} has a row group of {format_size(size)}, more than the shuffle_window of "
            f"{format_size(window)}. Rebuild it with shardmill build --no-tokenize, or raise shuffle_window."
        )
