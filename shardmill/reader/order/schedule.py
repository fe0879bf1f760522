"""What one rank of a stream reads at each step.

A step delivers one global batch, and a rank owns some consecutive slots of it. Here steps count from 0 at the point
where the stream began, or last got other weights or settings.

A *part* is one of the stream's datasets. A *window* is the row groups that are shuffled together, over some steps.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from shardmill.reader.batch.samples import Samples
from shardmill.reader.io.feed import Feed, FeedSettings
from shardmill.reader.order.numbered_groups import NumberedGroups
from shardmill.reader.order.part import Part
from shardmill.reader.order.window import Window


class PartSpan(NamedTuple):
    """A run of tokens or rows in one row group of a part."""

    part: Part
    group: int
    start: int
    stop: int


class SampleSource(Protocol):
    """An open schedule, which fetches row groups and gives their samples. It serves one loop, and must be closed."""

    def draw(self, step: int, first_slot: int, batch_size: int, most_batches: int) -> Samples:
        """Return from one to `most_batches` batches of samples. `first_slot` counts from this rank's first."""

    def close(self) -> None: ...


class Schedule(ABC):
    """The samples that one rank's `slots` get at each step. It reads no data until it is opened."""

    def __init__(self, parts: list[Part], slots: range) -> None:
        self._parts = parts
        self._slots = slots
        self._global_batch = parts[0].settings.global_batch

    @abstractmethod
    def memory_needed(self, step: int) -> int:
        """Return the least `memory_limit` with which a stream may start at this step."""

    @abstractmethod
    def epochs_done(self, step: int) -> list[float]:
        """Return how many epochs of each part all ranks together have drawn before a step."""

    @abstractmethod
    def open(self, feed_settings: FeedSettings, step: int, stop: int | None) -> SampleSource:
        """Begin to fetch the samples from `step` up to `stop`, or without end if that is None."""

    @abstractmethod
    def spans(self, step: int) -> list[list[PartSpan]]:
        """Return where each slot's sample lies at a step."""


class WindowSchedule(Schedule):
    """A schedule that is one series of windows, and so one `Feed` fetches all of its row groups."""

    def __init__(self, parts: list[Part], slots: range) -> None:
        super().__init__(parts, slots)
        self._groups = NumberedGroups(parts)

    @abstractmethod
    def window(self, step: int) -> Window:
        """Return the window that holds a step, from that step on."""

    def open(self, feed_settings: FeedSettings, step: int, stop: int | None) -> SampleSource:
        return Feed(self._groups, self.window, feed_settings, first=step, stop=stop)

    def spans(self, step: int) -> list[list[PartSpan]]:
        window = self.window(step)
        return [spans_of_sample(window, slot, self._groups) for slot in range(len(self._slots))]


class SingleSchedule(WindowSchedule):
    """The schedule of a stream of one dataset."""

    def __init__(self, part: Part, slots: range) -> None:
        super().__init__([part], slots)
        self._part = part

    def window(self, step: int) -> Window:
        return self._part.window(step, self._slots)

    def memory_needed(self, step: int) -> int:
        return self._part.memory_needed(step, self._slots)

    def epochs_done(self, step: int) -> list[float]:
        return [self._part.epochs_by_batch(step * self._global_batch)]


def spans_of_sample(window: Window, sample: int, groups: NumberedGroups) -> list[PartSpan]:
    """Return where one sample of a window lies. `groups` is the numbering that the window uses."""
    spans = window.spans(sample, 1)
    found = []
    for number, start, stop in zip(spans.groups, spans.starts, spans.stops, strict=True):
        part, group = groups.locate(number)
        found.append(PartSpan(part, group, start, stop))
    return found
