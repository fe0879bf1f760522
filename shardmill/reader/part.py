"""One dataset of a stream: the order, applied to its row groups."""

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.reader.catalog import Catalog
from shardmill.reader.groups import ReadStats
from shardmill.reader.order import EpochOrder, Epochs, OrderSettings
from shardmill.reader.state import Place, Settings

_SAMPLES_AT_ONCE = 1 << 14
_ROW_BYTES = 64  # what it takes to shuffle a row and to find it


class Window:
    """Some slots' samples from step `first` up to `stop`. Ranges are worked out a block at a time, to save memory."""

    def __init__(self, first: int, stop: int, samples: Array, order: EpochOrder, size: int) -> None:
        self.first, self.stop = first, stop
        self._samples, self._real, self._size = samples, order.samples, size
        low = min(int(order.starts.searchsorted(samples.min() * size, side="right")), len(order.groups)) - 1
        high = int(order.starts.searchsorted((samples.max() + 1) * size))
        self._starts, self._groups = order.starts[low : high + 1].copy(), order.groups[low:high].copy()
        self.needed: dict[int, None] = {}  # groups, in order of first use
        for at in range(0, len(samples), _SAMPLES_AT_ONCE):
            self._block = (at, *self._work_out(at, _SAMPLES_AT_ONCE))
            groups = self._block[1][0]
            self.needed |= dict.fromkeys(groups[np.sort(np.unique(groups, return_index=True)[1])].tolist())

    def spans(self, first: int, most: int) -> tuple[list[list[int]], list[int]]:
        """The groups, starts and stops of some samples' ranges, and how many ranges each has. Filling has none."""
        at, spans, edges = self._block
        if not at <= first <= min(first + most, len(self._samples)) < at + len(edges):
            at, spans, edges = self._block = (first, *self._work_out(first, max(most, _SAMPLES_AT_ONCE)))
        edges = edges[first - at : first - at + most + 1]
        return spans[:, edges[0] : edges[-1]].tolist(), (edges[1:] - edges[:-1]).tolist()

    def _work_out(self, first: int, count: int) -> tuple[Array, Array]:
        samples, line, size = self._samples[first : first + count], self._starts, self._size
        begins = samples * size
        lows = np.searchsorted(line, begins, side="right") - 1
        highs = np.searchsorted(line, np.minimum(begins + size, line[-1]))
        counts = np.where(samples < self._real, highs - lows, 0)
        edges = running_total(counts)
        used = np.repeat(lows - edges[:-1], counts) + np.arange(edges[-1])
        starts = np.repeat(begins, counts) - line[used]
        stops = np.minimum(starts + size, line[used + 1] - line[used])
        return np.stack([self._groups[used], starts.clip(min=0), stops]), edges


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
        self.row_bytes = 0 if settings.seq_len else _ROW_BYTES
        self.sizes = np.maximum(catalog.sizes, catalog.rows * self.row_bytes) if self.row_bytes else catalog.sizes
        """The least that each row group takes of the memory limit."""
        self.stats = ReadStats()
        self._order: tuple[int, EpochOrder] | None = None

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
        return Window(step, step - within + stop, samples, order, size)

    def epochs_done(self, samples: int) -> float:
        """After drawing so many samples from its place."""
        epoch_samples = self.calendar.steps * self.settings.global_batch
        return self.place.start.epoch + (self.place.start.passed + samples) / epoch_samples
