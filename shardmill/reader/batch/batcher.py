"""One rank's batches, from a stream's position on.

This puts the reader together. A *schedule* says which samples the rank gets at each step, its *feed* fetches and
decodes their row groups, and a *collator* copies the samples into the arrays of a batch.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.common.text import MIB, format_size
from shardmill.errors import UsageError
from shardmill.format.arrays import Array
from shardmill.reader.batch.collator import Collator
from shardmill.reader.batch.plan import plan_batches
from shardmill.reader.cursor import Cursor
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.io.feed import FeedSettings
from shardmill.reader.order.continuing import stream_calendar
from shardmill.reader.order.first_mix_order import FirstMixSchedule
from shardmill.reader.order.mix_schedule import MixSchedule
from shardmill.reader.order.part import Part
from shardmill.reader.order.schedule import SampleSource, Schedule, SingleSchedule
from shardmill.reader.state import BLENDED_ORDER, Continuation, Settings, State

_ALLOCATOR_PRIMING_BYTES = 8 * MIB


@dataclass(frozen=True)
class RankSettings:
    """The settings of a stream that its global batches don't depend on. They may change when it resumes."""

    rank: int
    world_size: int
    batch_size: int
    columns: Sequence[str] | None
    memory_limit: int | None
    timeout: float


class Batcher:
    """One rank's view of a stream with fixed data and settings. Making one checks that those can work together.

    It holds no position of its own: `run` yields batches from wherever a `Cursor` stands, and moves that cursor.

    Args:
        catalogs: The datasets to draw from.
        weights: The share of each. They add up to 1.
        settings: What the order depends on.
        since: The step at which these settings began to hold, and where each dataset was then.
        local: This rank's own settings.
        step: The step that the stream will start at. The memory limit is checked for its epoch.
        saved: A state whose order must be kept. Without one, a Mix gets the newest order.
    """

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
        _check_batch_sizes(settings.global_batch_size, local)
        self.catalogs = catalogs
        self.weights = weights
        self.settings = settings
        self.since = since
        self.local = local
        self.samples_per_step = settings.global_batch_size // local.world_size

        self._plan = plan_batches(catalogs, local.columns, seq_len=settings.seq_len, drop_last=settings.drop_last)
        self.collator = Collator(self._plan)

        self.parts = [
            Part(catalog, weight, settings, place)
            for catalog, weight, place in zip(catalogs, weights, since.places, strict=False)
        ]
        for part in self.parts:
            _check_groups_fit(part.catalog, settings.shuffle_window)
            _check_enough_samples(part, is_mixed=len(catalogs) > 1)
        self.calendar = stream_calendar(self.parts, since)
        self.schedule = self._choose_schedule(saved)
        if local.memory_limit is not None:
            _check_memory(local.memory_limit, self.schedule.memory_needed(step - since.step), catalogs)

    def _choose_schedule(self, saved: State | None) -> Schedule:
        """Return the schedule of this rank's *slots*, which are its places in each global batch."""
        first_slot = self.local.rank * self.samples_per_step
        slots = range(first_slot, first_slot + self.samples_per_step)
        if len(self.parts) == 1:
            return SingleSchedule(self.parts[0], slots)
        if saved is None:
            return MixSchedule(self.parts, self.settings, slots, period=None)
        if saved.order_version == BLENDED_ORDER:
            return MixSchedule(self.parts, self.settings, slots, period=saved.period or None)
        # The state was saved with the older of a Mix's two orders.
        return FirstMixSchedule(self.parts, self.settings, slots)

    def run(self, cursor: Cursor, loop: int, dtypes: Mapping[str, np.dtype[Any]]) -> Iterator[dict[str, Array]]:
        """Yield the batches of one `for batch in stream`. `loop` is the number that `cursor.begin_loop` gave it.

        `dtypes` overrides the usual types of the arrays that it names.
        """
        # This block is made only to be freed. glibc holds on to free memory up to twice the largest block that was ever
        # freed. If it held less, each batch's pages would be faulted in anew.
        np.empty(_ALLOCATOR_PRIMING_BYTES, np.uint8)
        while cursor.has_next(loop):
            yield from self._run_until_seek(cursor, loop, dtypes)

    def _run_until_seek(
        self, cursor: Cursor, loop: int, dtypes: Mapping[str, np.dtype[Any]]
    ) -> Iterator[dict[str, Array]]:
        """Yield batches from one open source, until the loop ends or a seek moves the cursor."""
        batch_size = self.local.batch_size
        seeks_at_start = cursor.seeks
        most_at_once = self.collator.batches_at_once(batch_size)
        # The number of batches to collate at once doubles from one, so that the first batch waits for little data.
        at_once = 1
        with closing(self._open_source(cursor)) as source:
            while cursor.has_next(loop):
                samples = source.draw(cursor.step - self.since.step, cursor.samples_in_step, batch_size, at_once)
                count = len(samples)
                arrays = self.collator.collate(samples, dtypes)
                # Samples hold their row groups, so they must be gone before the next window is read.
                del samples
                for start in range(0, count, batch_size):
                    cursor.advance(loop, batch_size, self.samples_per_step)
                    yield {name: values[start : start + batch_size] for name, values in arrays.items()}
                    # The loop's end is checked too, since a Mix's epoch may end within a window.
                    if cursor.seeks != seeks_at_start or cursor.step == cursor.stop:
                        return
                at_once = min(2 * at_once, most_at_once)

    def _open_source(self, cursor: Cursor) -> SampleSource:
        feed_settings = FeedSettings(
            plan=self._plan,
            slots=self.samples_per_step,
            memory_limit=self.local.memory_limit,
            timeout=self.local.timeout,
        )
        stop = None if cursor.stop is None else cursor.stop - self.since.step
        return self.schedule.open(feed_settings, step=cursor.step - self.since.step, stop=stop)


def _check_batch_sizes(global_batch: int, local: RankSettings) -> None:
    if global_batch % (local.batch_size * local.world_size):
        raise UsageError(
            f"the global batch size, {global_batch}, is not a multiple of batch_size {local.batch_size} times "
            f"world_size {local.world_size}. Change batch_size, or call continue_from for another global batch."
        )


def _check_groups_fit(catalog: Catalog, shuffle_window: int) -> None:
    """Refuse Parquet from another writer if a single row group is larger than the shuffle window."""
    if catalog.manifest:
        return
    largest = int(catalog.sizes.max(initial=0))
    if largest > shuffle_window:
        file = catalog.location_of(int(catalog.sizes.argmax()))
        raise UsageError(
            f"{file} has a row group of {format_size(largest)}, more than the shuffle_window of "
            f"{format_size(shuffle_window)}. Rebuild it with shardmill build --no-tokenize, or raise shuffle_window."
        )


def _check_enough_samples(part: Part, is_mixed: bool) -> None:
    if part.calendar.steps > 0:
        return
    advice = "Lower batch_size or seq_len"
    if not is_mixed:
        advice += ", or pass drop_last=False"
    raise UsageError(
        f"{part.catalog.name} has {part.samples:,} samples, too few for one global batch of "
        f"{part.settings.global_batch:,}. {advice}."
    )


def _check_memory(limit: int, need: int, catalogs: list[Catalog]) -> None:
    if need <= limit:
        return
    advice = f"Raise memory_limit to {math.ceil(need / MIB)}MiB"
    if sum(map(_bytes_of_two_groups, catalogs)) <= limit:
        advice += ", or lower shuffle_window, which changes the order."
    else:
        advice += ". However small the window, it may hold two row groups of each dataset."
    raise UsageError(f"memory_limit is {format_size(limit)}, too little for one shuffle window on this rank. {advice}")


def _bytes_of_two_groups(catalog: Catalog) -> int:
    return min(2 * int(catalog.sizes.max()), int(catalog.sizes.sum()))
