"""One dataset of a stream: the order, applied to its row groups."""

from collections.abc import Iterator

import numpy as np

from shardmill.format.arrays import Array
from shardmill.reader.catalog import Catalog
from shardmill.reader.groups import ReadStats
from shardmill.reader.order import EpochOrder, Epochs, OrderSettings
from shardmill.reader.state import Place, Settings
from shardmill.reader.window import Spans, Window, find_spans

_ROW_BYTES = 64  # what it takes to shuffle a row and to find it


class Part:
    """This holds no data, and outlives any one loop. Its steps are its own, and count from its place."""

    def __init__(self, catalog: Catalog, weight: float, settings: Settings, place: Place) -> None:
        self.catalog, self.place = catalog, place
        self.settings = OrderSettings(
            settings.seed + (place.number << 32),
            settings.shuffle,
            int(settings.shuffle_window * weight),
            settings.global_batch_size,
            settings.seq_len or 1,
            settings.drop_last,
        )
        self._units = catalog.tokens if settings.seq_len else catalog.rows
        total, start = int(self._units.sum()), place.start
        self.samples = self.settings.samples(total)
        self.calendar = Epochs(self.settings.steps(total), start.epoch, self.settings.steps(total, start.passed))
        self.by_sample = Epochs(self.samples, start.epoch, self.samples - start.passed)
        """The same, as if each step drew one sample."""
        self.row_bytes = 0 if settings.seq_len else _ROW_BYTES
        self.sizes = np.maximum(catalog.sizes, catalog.rows * self.row_bytes) if self.row_bytes else catalog.sizes
        """The least that each row group takes of the memory limit."""
        self.stats = ReadStats()
        self._order: tuple[int, EpochOrder] | None = None

    @property
    def weights(self) -> Array:
        return self.settings.weights(self._units, self.catalog.sizes)

    def order(self, epoch: int) -> EpochOrder:
        if self._order is None or self._order[0] != epoch:
            self._order = None  # let go of one before building the next
            self._order = (epoch, EpochOrder(self._units, self.catalog.sizes, self.settings, epoch, self.place.start))
        return self._order[1]

    def window(self, step: int, slots: range) -> Window:
        """The window that holds a step. Groups that only earlier steps use aren't needed."""
        epoch, within = self.calendar.locate(step)
        order, size = self.order(epoch), self.settings.sample_size
        number = order.window_at(within)
        first, stop = (int(edge) for edge in order.edges[number : number + 2])
        samples = order.window_samples(number, slots)[within - first :].ravel()
        (line, groups), real = order.stretch(samples), order.samples

        def find(some: slice) -> Spans:
            begins = samples[some] * size
            ends = np.where(samples[some] < real, np.minimum(begins + size, line[-1]), begins)
            return find_spans(begins, ends, line, groups)

        return Window(step, step - within + stop, len(samples), find)

    def most_bytes(self, step: int, slots: range) -> int:
        return self.order(self.calendar.locate(step)[0]).most_bytes(self.sizes, slots)

    def deal(self, drawn: int, cells: Array, global_batch: int) -> Iterator[tuple[EpochOrder, Array, Array]]:
        """For a Mix: the samples after so many, for these cells of [step, slot]. By epoch: its cells and samples."""
        while len(cells):
            epoch, within = self.by_sample.locate(drawn)
            order = self.order(epoch)
            own, cells = np.split(cells, [order.samples - order.passed - within])
            slots = (own % global_batch).astype(np.min_scalar_type(global_batch))  # narrow types sort faster
            yield order, own, order.deal(within, slots)
            drawn += len(own)

    def epochs_done(self, samples: int) -> float:
        """After drawing so many samples from its place."""
        epoch_samples = self.calendar.steps * self.settings.global_batch
        return self.place.start.epoch + (self.place.start.passed + samples) / epoch_samples
