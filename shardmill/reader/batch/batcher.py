"""One rank's batches, from a stream's position on.

This puts the reader together. A *schedule* says which samples the rank gets at each step, its *feed* fetches and
decodes their row groups, and a *collator* copies the samples into the arrays of a batch.
"""

import math
from bisect import bisect_right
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
from shardmill.reader.order.legs import Leg
from shardmill.reader.order.schedule import SampleSource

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
        legs: The order of the samples, for each run of steps with the same weights.
        local: This rank's own settings.
        step: The step that the stream will start at. The memory limit is checked for its epoch, and for later legs.
    """

    def __init__(self, legs: list[Leg], local: RankSettings, step: int) -> None:
        self.legs = legs
        self.settings = settings = legs[0].settings
        self.local = local
        _check_batch_sizes(settings.global_batch_size, local)
        self.samples_per_step = settings.global_batch_size // local.world_size
        self.catalogs = list(dict.fromkeys(catalog for leg in legs for catalog in leg.catalogs))

        self._plan = plan_batches(self.catalogs, local.columns, seq_len=settings.seq_len, drop_last=settings.drop_last)
        self.collator = Collator(self._plan)

        first_slot = local.rank * self.samples_per_step
        self.schedules = [leg.schedule(range(first_slot, first_slot + self.samples_per_step)) for leg in legs]
        if local.memory_limit is not None:
            for number in range(self.leg_at(step), len(legs)):
                need = self.schedules[number].memory_needed(max(step - legs[number].begin, 0))
                _check_memory(local.memory_limit, need, legs[number].catalogs)

    def leg_at(self, step: int) -> int:
        """Return the number of the leg that holds a step."""
        return bisect_right(self.legs, step, lo=1, key=lambda leg: leg.begin) - 1

    def epochs_done(self, step: int) -> dict[str, float]:
        """Return how many epochs of each dataset, by its name, all ranks together have drawn before a step."""
        done = {catalog.name: 0.0 for catalog in self.catalogs}
        for number, leg in enumerate(self.legs[: self.leg_at(step) + 1]):
            steps = min(step, self._end_of_leg(number) or step) - leg.begin
            names = [catalog.name for catalog in leg.catalogs]
            done.update(zip(names, self.schedules[number].epochs_done(steps), strict=True))
        return done

    def run(self, cursor: Cursor, loop: int, dtypes: Mapping[str, np.dtype[Any]]) -> Iterator[dict[str, Array]]:
        """Yield the batches of one `for batch in stream`. `loop` is the number that `cursor.begin_loop` gave it.

        `dtypes` overrides the usual types of the arrays that it names.
        """
        # This block is made only to be freed. glibc holds on to free memory up to twice the largest block that was ever
        # freed. If it held less, each batch's pages would be faulted in anew.
        np.empty(_ALLOCATOR_PRIMING_BYTES, np.uint8)
        while cursor.has_next(loop):
            yield from self._run_one_source(cursor, loop, dtypes)

    def _run_one_source(
        self, cursor: Cursor, loop: int, dtypes: Mapping[str, np.dtype[Any]]
    ) -> Iterator[dict[str, Array]]:
        """Yield batches from one open source, until the loop or the leg ends, or a seek moves the cursor."""
        batch_size = self.local.batch_size
        seeks_at_start = cursor.seeks
        most_at_once = self.collator.batches_at_once(batch_size)
        # The number of batches to collate at once doubles from one, so that the first batch waits for little data.
        at_once = 1
        leg = self.leg_at(cursor.step)
        begin = self.legs[leg].begin
        stop = min((step for step in (cursor.stop, self._end_of_leg(leg)) if step is not None), default=None)
        with closing(self._open_source(leg, cursor.step, stop)) as source:
            while cursor.has_next(loop):
                samples = source.draw(cursor.step - begin, cursor.samples_in_step, batch_size, at_once)
                count = len(samples)
                arrays = self.collator.collate(samples, dtypes)
                # Samples hold their row groups, so they must be gone before the next window is read.
                del samples
                for start in range(0, count, batch_size):
                    cursor.advance(loop, batch_size, self.samples_per_step)
                    yield {name: values[start : start + batch_size] for name, values in arrays.items()}
                    # The stop is checked too, since a leg or a Mix's epoch may end within a window.
                    if cursor.seeks != seeks_at_start or cursor.step == stop:
                        return
                at_once = min(2 * at_once, most_at_once)

    def _end_of_leg(self, number: int) -> int | None:
        return self.legs[number + 1].begin if number + 1 < len(self.legs) else None

    def _open_source(self, leg: int, step: int, stop: int | None) -> SampleSource:
        feed_settings = FeedSettings(
            plan=self._plan,
            slots=self.samples_per_step,
            memory_limit=self.local.memory_limit,
            timeout=self.local.timeout,
        )
        begin = self.legs[leg].begin
        return self.schedules[leg].open(feed_settings, step=step - begin, stop=None if stop is None else stop - begin)


def _check_batch_sizes(global_batch: int, local: RankSettings) -> None:
    if global_batch % (local.batch_size * local.world_size):
        raise UsageError(
            f"the global batch size, {global_batch}, is not a multiple of batch_size {local.batch_size} times "
            f"world_size {local.world_size}. Change batch_size, or call continue_from for another global batch."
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
