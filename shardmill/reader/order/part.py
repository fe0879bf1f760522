"""One dataset as a part of a stream: the order of its samples, applied to its row groups, epoch after epoch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardmill.format.arrays import Array
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.io.groups import ReadStats
from shardmill.reader.order.epoch import EpochOrder, Epochs, OrderSettings
from shardmill.reader.order.window import Window
from shardmill.reader.state import Place, Settings

# It takes this much memory to shuffle a row and to find it, beside the row's own data.
_BYTES_TO_INDEX_A_ROW = 64
# The seeds of a Mix's parts lie this far apart.
_SEED_SPACING = 1 << 32


class Dealt(NamedTuple):
    """The samples that one epoch of a part gives to some draws of a Mix."""

    order: EpochOrder
    draws: Array  # Each is numbered `step * global_batch + slot`.
    positions: Array  # The sample that each draw gets, as a position on that epoch's line.


class Part:
    """One of a stream's datasets, with its order. A stream of a single dataset has one part.

    It holds no data, and outlives any one loop. Its steps are its own, and count from its `place`.
    A stream of one dataset reads it by `window`, and a Mix by `deal`.

    Attributes:
        samples: The number of samples in a whole epoch.
        calendar: Its epochs, when each step draws a global batch from it.
        sample_calendar: Its epochs, when each step draws one sample from it.
        row_overhead: The bytes that each row takes in memory, beside its data.
        least_memory: The least that each row group takes of the memory limit.
        stats: What reading it has cost so far.
    """

    def __init__(self, catalog: Catalog, weight: float, settings: Settings, place: Place) -> None:
        self.catalog = catalog
        self.weight = weight
        self.place = place
        self.settings = OrderSettings(
            seed=settings.seed + place.number * _SEED_SPACING,
            shuffle=settings.shuffle,
            window=int(settings.shuffle_window * weight),
            global_batch=settings.global_batch_size,
            sample_size=settings.seq_len or 1,
            drop_last=settings.drop_last,
        )
        if settings.seq_len:
            self._lengths = catalog.tokens
            self.row_overhead = 0
            self.least_memory = catalog.sizes
        else:
            self._lengths = catalog.rows
            self.row_overhead = _BYTES_TO_INDEX_A_ROW
            self.least_memory = np.maximum(catalog.sizes, catalog.rows * self.row_overhead)

        line_length = int(self._lengths.sum())
        start = place.start
        self.samples = self.settings.count_samples(line_length)
        self.calendar = Epochs(
            steps=self.settings.count_steps(line_length),
            first=start.epoch,
            first_steps=self.settings.count_steps(line_length, start.passed),
        )
        self.sample_calendar = Epochs(steps=self.samples, first=start.epoch, first_steps=self.samples - start.passed)
        self.stats = ReadStats()
        self._last_order: dict[int, EpochOrder] = {}  # It holds one epoch at most.

    def window_bytes(self) -> Array:
        """Return how much of a shuffle window each row group takes."""
        return self.settings.window_bytes(self._lengths, self.catalog.sizes)

    def order(self, epoch: int) -> EpochOrder:
        if epoch not in self._last_order:
            # An order can be large, so the last one is freed before the next is built.
            self._last_order.clear()
            order = EpochOrder(self._lengths, self.catalog.sizes, self.settings, epoch, self.place.start)
            self._last_order[epoch] = order
        return self._last_order[epoch]

    def window(self, step: int, slots: range) -> Window:
        """Return the window that holds a step, from that step on, so that it needs nothing for earlier steps."""
        epoch, step_in_epoch = self.calendar.locate(step)
        order = self.order(epoch)
        number = order.window_at(step_in_epoch)
        steps_before = step_in_epoch - int(order.edges[number])
        positions = order.window_samples(number, slots)[steps_before:]
        return Window(
            first=step,
            begins=np.multiply(positions, self.settings.sample_size, order="C"),
            sample_size=self.settings.sample_size,
            stretch=order.stretch_under(positions),
        )

    def memory_needed(self, step: int, slots: range) -> int:
        """Return the most bytes that these slots need of any `window` in this step's epoch."""
        epoch, _ = self.calendar.locate(step)
        return self.order(epoch).memory_needed(self.least_memory, slots)

    def deal(self, drawn: int, draws: Array) -> Iterator[Dealt]:
        """Give a Mix's draws the samples that follow the first `drawn`, one epoch at a time.

        `draws` are in rising order, and each is numbered `step * global_batch + slot`.
        """
        global_batch = self.settings.global_batch
        slot_type = np.min_scalar_type(global_batch)  # Narrow types sort faster.
        while len(draws):
            epoch, drawn_in_epoch = self.sample_calendar.locate(drawn)
            order = self.order(epoch)
            left_in_epoch = order.samples - order.passed - drawn_in_epoch
            in_this_epoch = draws[:left_in_epoch]
            slots = (in_this_epoch % global_batch).astype(slot_type)
            yield Dealt(order, in_this_epoch, order.deal(drawn_in_epoch, slots))
            drawn += len(in_this_epoch)
            draws = draws[left_in_epoch:]

    def epochs_by_batch(self, drawn: int) -> float:
        """Return the epochs done after `drawn` samples, where an epoch ends with its last global batch."""
        return self._epochs_done(drawn, self.calendar.steps * self.settings.global_batch)

    def epochs_by_sample(self, drawn: int) -> float:
        """Return the epochs done after `drawn` samples, where an epoch ends with its last sample."""
        return self._epochs_done(drawn, self.samples)

    def _epochs_done(self, drawn: int, epoch_samples: int) -> float:
        start = self.place.start
        return start.epoch + (start.passed + drawn) / epoch_samples
