"""The order of one dataset's samples: a pure function of its row groups' sizes, the seed and the stream's settings.

Saved states depend on every detail here. A change must come as a new order version beside this one.

Each epoch lays the row groups end to end, in a hashed order, to form a *line*. Lengths on the line are in tokens if
the stream cuts sequences, and otherwise in rows. The line is divided into samples of one size, and a sample's
*position* is its number along the line.

The line is also cut into *windows*, whose row groups are held and shuffled together. A *step* delivers one global
batch, and a *slot* is one place in that batch. In a window of T steps, slot s owns the s-th run of T samples, and
delivers them in a hashed order. A rank owns consecutive slots, so it reads one stretch of each window. A dataset that
fits in one window is shuffled fully instead.

Without `drop_last`, an epoch's last batch is completed with *filling*: positions past the end of the line.
A stream that was continued with other settings begins some way along one epoch's line.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill.common.text import MIB
from shardmill.format.arrays import Array, running_total
from shardmill.reader.order.hashing import GROUPS_SALT, SAMPLES_SALT, hashes, permutation

DEFAULT_WINDOW = 256 * MIB
# However small a sample is, it counts as this much of a window. That bounds the number of samples in one.
_LEAST_SAMPLE_BYTES = 256
_LARGEST_UNSHUFFLED_WINDOW = 32 * MIB


def window_size(shuffle_window: int, shuffle: bool) -> int:
    """Return the bytes of a window. A stream that doesn't shuffle gains nothing from a large one."""
    return shuffle_window if shuffle else min(shuffle_window, _LARGEST_UNSHUFFLED_WINDOW)


@dataclass(frozen=True)
class OrderSettings:
    """All that one dataset's order depends on, besides the sizes of its row groups."""

    seed: int
    shuffle: bool
    window: int  # This dataset's share of the shuffle window, in bytes.
    global_batch: int
    sample_size: int  # A sample's length on the line: the tokens of a sequence, or 1 for a row.
    drop_last: bool

    def count_samples(self, line_length: int) -> int:
        return self._divide(line_length, self.sample_size)

    def count_steps(self, line_length: int, passed: int = 0) -> int:
        """Return the steps of an epoch, or of what is left of it after `passed` samples."""
        samples_left = max(self.count_samples(line_length) - passed, 0)
        return self._divide(samples_left, self.global_batch)

    def window_bytes(self, lengths: Array, sizes: Array) -> Array:
        """Return how much of a window each row group takes, given its length on the line and its decoded bytes."""
        taken: Array = np.maximum(sizes, lengths * _LEAST_SAMPLE_BYTES // self.sample_size)
        return taken

    def _divide(self, total: int, size: int) -> int:
        return total // size if self.drop_last else _divide_rounding_up(total, size)


@dataclass(frozen=True)
class Start:
    """The point at which a stream begins to draw from a dataset. Saved states hold these fields by name."""

    epoch: int = 0
    passed: int = 0  # The samples of that epoch that lie before the start.
    shuffles_fully: bool = False  # Whether those are the first of a full shuffle. If not, they are first on the line.


@dataclass(frozen=True)
class Epochs:
    """A calendar that says which steps each epoch has. Only the first epoch may be short."""

    steps: int  # The steps of a whole epoch.
    first: int  # The number of the first epoch.
    first_steps: int  # The steps of the first epoch.
    begin: int = 0  # The number of the first step.

    def start_of(self, epoch: int) -> int:
        """Return the first step of an epoch."""
        if epoch <= self.first:
            return self.begin
        whole_epochs_before = epoch - self.first - 1
        return self.begin + self.first_steps + whole_epochs_before * self.steps

    def locate(self, step: int) -> tuple[int, int]:
        """Return a step's epoch, and its number within that epoch."""
        elapsed = step - self.begin
        if elapsed < self.first_steps:
            return self.first, elapsed
        whole_epochs_before, within = divmod(elapsed - self.first_steps, self.steps)
        return self.first + 1 + whole_epochs_before, within


class Stretch(NamedTuple):
    """Some row groups that lie next to each other on a line."""

    groups: Array
    starts: Array  # Where each of them starts on the line, and then where the last one ends.


class EpochOrder:
    """The order of one dataset's samples in one epoch.

    A stream of one dataset asks `window_samples` for the positions of its samples, and a Mix asks `deal`.
    `stretch_under` then tells in which row groups those positions lie.

    Args:
        lengths: Each row group's length on the line, in tokens or rows.
        sizes: Each row group's decoded bytes.
        start: Where the stream began. It matters only in the epoch that it names.

    Attributes:
        groups: The row groups, in their order on the line.
        starts: Where each of `groups` starts on the line, and then where the last one ends.
        samples: The number of samples on the whole line.
        passed: How many of those lie before the stream's start.
        steps: The number of steps that the others make.
        shuffles_fully: Whether the epoch is one window, in which any slot may get any sample.
        edges: The step at which each window starts, and then `steps`.
    """

    def __init__(
        self, lengths: Array, sizes: Array, settings: OrderSettings, epoch: int, start: Start | None = None
    ) -> None:
        self._settings = settings
        self._epoch = epoch
        if start is None or start.epoch != epoch:
            start = Start(epoch)
        self.passed = start.passed

        if settings.shuffle:
            self.groups = permutation(len(lengths), settings.seed, epoch, GROUPS_SALT)
        else:
            self.groups = np.arange(len(lengths))
        self.starts = running_total(lengths[self.groups])
        line_length = int(self.starts[-1])
        self.samples = settings.count_samples(line_length)
        self.steps = settings.count_steps(line_length, self.passed)

        window_bytes = settings.window_bytes(lengths, sizes)
        if self.passed:
            # An epoch must end in the manner in which it began, or it would repeat samples.
            self.shuffles_fully = start.shuffles_fully
        else:
            self.shuffles_fully = settings.shuffle and int(window_bytes.sum()) <= settings.window
        self.edges = np.array([0, self.steps]) if self.shuffles_fully else self._cut_windows(window_bytes)

    def _cut_windows(self, window_bytes: Array) -> Array:
        """Return the steps that divide the line into windows of about equal bytes."""
        settings = self._settings
        window = window_size(settings.window, settings.shuffle)
        # Cuts fall between row groups, so a window may come out one row group larger than its aim.
        aim = max(window - int(window_bytes.max()), window // 2, 1)
        bytes_before = running_total(window_bytes[self.groups])
        total = int(bytes_before[-1])
        windows = min(_divide_rounding_up(total, aim), len(self.groups))
        first_groups = np.searchsorted(bytes_before, np.arange(windows) * (total // windows))

        from_start = (self.starts[first_groups] - self.passed * settings.sample_size).clip(min=0)
        first_steps = from_start // (settings.sample_size * settings.global_batch)
        # A last step that has filling is a window of its own, so that the filling isn't spread about.
        full_steps = min((self.samples - self.passed) // settings.global_batch, self.steps)
        return np.unique(np.concatenate([first_steps, [full_steps, self.steps]]))

    def window_at(self, step: int) -> int:
        """Return the number of the window that holds a step of this epoch."""
        return int(np.searchsorted(self.edges, step, side="right")) - 1

    def window_samples(self, window: int, slots: range) -> Array:
        """Return the positions that these slots deliver in a window, as [step, slot].

        A position at or past `samples` is filling.
        """
        batch = self._settings.global_batch
        first_step = int(self.edges[window])
        steps = int(self.edges[window + 1]) - first_step
        begin = self.passed + first_step * batch
        end = begin + steps * batch

        if self.shuffles_fully:
            filling = np.arange(self.samples, end)
            positions = np.append(self._full_shuffle()[begin:end], filling)
        elif not self._settings.shuffle:
            positions = np.arange(begin, end)
        else:
            return self._shuffled_runs(begin, steps, slots)
        return positions.reshape(steps, batch)[:, slots.start : slots.stop]

    def _shuffled_runs(self, begin: int, steps: int, slots: range) -> Array:
        """Give each slot its own run of the window that starts at `begin`, and shuffle within each run."""
        run_begins = begin + np.array(slots) * steps
        runs = run_begins[:, None] + np.arange(steps)
        shuffle = np.argsort(self._hash(runs), axis=1)
        return np.take_along_axis(runs, shuffle, axis=1).T

    def deal(self, drawn: int, slots: Array) -> Array:
        """Return a position for each of a Mix's next draws from this dataset, of which `drawn` came before.

        `slots` holds the slot that makes each draw. Each slot gets one run of the line, in a hashed order.
        """
        next_positions = self.passed + drawn + np.arange(len(slots))
        if self.shuffles_fully:
            return self._full_shuffle()[next_positions]
        if not self._settings.shuffle:
            return next_positions
        # Shuffle the draws, group them by slot without undoing that, and give out the positions in that order.
        shuffled_draws = np.argsort(self._hash(next_positions))
        draws_by_slot = shuffled_draws[np.argsort(slots[shuffled_draws], kind="stable")]
        positions = np.empty_like(next_positions)
        positions[draws_by_slot] = next_positions
        return positions

    def stretch_under(self, positions: Array) -> Stretch:
        """Return the stretch of the line on which these samples lie. It is a copy, so that the line can be freed."""
        begin = positions.min() * self._settings.sample_size
        end = (positions.max() + 1) * self._settings.sample_size
        # Filling lies past the last row group.
        first = min(int(self.starts.searchsorted(begin, side="right")), len(self.groups)) - 1
        stop = int(self.starts.searchsorted(end))
        return Stretch(groups=self.groups[first:stop].copy(), starts=self.starts[first : stop + 1].copy())

    def memory_needed(self, sizes: Array, slots: range) -> int:
        """Return the most bytes that these slots need of any one window, given the bytes of each row group."""
        if self.shuffles_fully:
            return int(sizes.sum())
        settings = self._settings
        window_edges = self.passed + self.edges * settings.global_batch
        if settings.shuffle:
            steps = np.diff(self.edges)
            begins = window_edges[:-1] + slots.start * steps
            ends = window_edges[:-1] + slots.stop * steps
        else:
            begins = window_edges[:-1]
            ends = window_edges[1:]
        first_groups = np.searchsorted(self.starts, begins * settings.sample_size, side="right") - 1
        stop_groups = np.searchsorted(self.starts, ends * settings.sample_size).clip(max=len(self.groups))
        bytes_before = running_total(sizes[self.groups])
        return int((bytes_before[stop_groups] - bytes_before[first_groups]).max())

    def _full_shuffle(self) -> Array:
        return permutation(self.samples, self._settings.seed, self._epoch, SAMPLES_SALT)

    def _hash(self, positions: Array) -> Array:
        return hashes(positions, self._settings.seed, self._epoch, SAMPLES_SALT)


def _divide_rounding_up(total: int, size: int) -> int:
    return (total + size - 1) // size
