"""One dataset of a stream: the order, applied to its row groups."""

from dataclasses import dataclass

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.reader.catalog import Catalog
from shardmill.reader.groups import ReadStats
from shardmill.reader.order import EpochOrder, Epochs, OrderSettings
from shardmill.reader.state import Place, Settings


@dataclass(frozen=True)
class Window:
    first: int
    stop: int  # steps, counted across epochs
    spans: Array  # three rows: the group, start and stop of each sample's ranges, step by step and slot by slot
    edges: Array  # Where each sample's spans start, and where the last one's end. Filling has none.
    needed: list[int]  # in order of first use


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
        begins = samples * size
        lows = np.searchsorted(order.starts, begins, side="right") - 1
        highs = np.searchsorted(order.starts, np.minimum(begins + size, order.starts[-1]))
        counts = np.where(samples < order.samples, highs - lows, 0)
        edges = running_total(counts)
        used = np.repeat(lows - edges[:-1], counts) + np.arange(edges[-1])
        starts, groups = np.repeat(begins, counts) - order.starts[used], order.groups[used]
        stops = np.minimum(starts + size, order.starts[used + 1] - order.starts[used])
        needed = groups[np.sort(np.unique(groups, return_index=True)[1])]
        return Window(step, step - within + stop, np.stack([groups, starts.clip(min=0), stops]), edges, needed.tolist())

    def epochs_done(self, samples: int) -> float:
        """After drawing so many samples from its place."""
        epoch_samples = self.calendar.steps * self.settings.global_batch
        return self.place.start.epoch + (self.place.start.passed + samples) / epoch_samples
