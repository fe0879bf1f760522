"""The order of a shuffled export: that of the first epoch of a `Stream` with one row in a batch.

That order puts the row groups in a line, cuts the line into *windows*, and shuffles the rows within each. So an export
part is a run of windows, and a worker holds one window at a time.
"""

from dataclasses import dataclass

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.order.epoch import DEFAULT_WINDOW, EpochOrder, OrderSettings

_BYTES_TO_SHUFFLE_A_ROW = 64


@dataclass(frozen=True)
class ShuffledWindow:
    """Some row groups whose rows are shuffled together."""

    number: int
    groups: Array

    def memory(self, catalog: Catalog) -> int:
        return int(catalog.sizes[self.groups].sum() + _BYTES_TO_SHUFFLE_A_ROW * catalog.rows[self.groups].sum())


class ShuffledOrder:
    """One split's windows, and the order of the rows in each."""

    def __init__(self, catalog: Catalog, seed: int) -> None:
        settings = OrderSettings(
            seed=seed, shuffle=True, window=DEFAULT_WINDOW, global_batch=1, sample_size=1, drop_last=True
        )
        self._order = EpochOrder(catalog.rows, catalog.sizes, settings, epoch=0)

    def windows(self) -> list[ShuffledWindow]:
        # With one row in a batch, a step is a row, and each window begins with a row group.
        first_groups = np.searchsorted(self._order.starts, self._order.edges)
        groups = np.split(self._order.groups, first_groups[1:-1])
        return [ShuffledWindow(number, of_window) for number, of_window in enumerate(groups)]

    def rows(self, window: ShuffledWindow, catalog: Catalog) -> tuple[Array, Array]:
        """Return the window's rows in their new order, as places in `window.groups` and rows in those groups."""
        positions = self._order.window_samples(window.number, range(1)).ravel() - self._order.edges[window.number]
        first_rows = running_total(catalog.rows[window.groups])
        places = np.searchsorted(first_rows, positions, side="right") - 1
        return places, positions - first_rows[places]
