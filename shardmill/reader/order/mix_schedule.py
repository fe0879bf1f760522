"""What one rank of a Mix reads at each step.

A `Blend` says which part each slot of the global batch draws from, and that part's own order says which sample the
draw gets. The blend takes steps a period at a time, and each period is one window.
"""

import math

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.reader.order.blend import Blend
from shardmill.reader.order.epoch import Stretch, window_size
from shardmill.reader.order.part import Part
from shardmill.reader.order.schedule import WindowSchedule
from shardmill.reader.order.window import Window
from shardmill.reader.state import Settings

# A period holds at most this many epochs of one part, since each takes a moment to lay out.
_MOST_EPOCHS_IN_A_PERIOD = 256
# Rounding may give a part this many samples more than its exact share of a period.
_MOST_ROUNDING_GAIN = 2


class MixSchedule(WindowSchedule):
    """The schedule of a Mix. Its `period` is that of a saved state, or else what `choose_period` gives."""

    def __init__(self, parts: list[Part], settings: Settings, slots: range, period: int) -> None:
        super().__init__(parts, slots)
        self._blend = Blend([part.weight for part in parts], settings.seed, settings.global_batch_size, period)
        self._sample_size = parts[0].settings.sample_size

    def window(self, step: int) -> Window:
        slots = self._slots
        period, steps_before = divmod(step, self._blend.period)
        drawn = self._blend.before_period(period)
        draws_by_part = self._draws_by_part(period)

        # The stretches that this rank uses, of any part's and any epoch's line, are joined into one.
        joined = _JoinedStretches()
        begins = np.empty((self._blend.period - steps_before, len(slots)), np.int64)
        worth_keeping: set[int] = set()
        for index, part in enumerate(self._parts):
            numbers = self._groups.numbers_of(index)
            for dealt in part.deal(drawn[index], draws_by_part[index]):
                # Every window draws from all over a part that is shuffled fully.
                if dealt.order.shuffles_fully and numbers.start not in worth_keeping:
                    worth_keeping.update(numbers)
                draw_steps, draw_slots = np.divmod(dealt.draws, self._global_batch)
                is_ours = (draw_steps >= steps_before) & (draw_slots >= slots.start) & (draw_slots < slots.stop)
                if not is_ours.any():
                    continue
                positions = dealt.positions[is_ours]
                shift = joined.append(dealt.order.stretch_under(positions), first_number=numbers.start)
                our_steps = draw_steps[is_ours] - steps_before
                our_slots = draw_slots[is_ours] - slots.start
                begins[our_steps, our_slots] = positions * self._sample_size + shift

        return Window(
            first=step,
            begins=begins,
            sample_size=self._sample_size,
            stretch=joined.as_one(),
            worth_keeping=worth_keeping,
        )

    def _draws_by_part(self, period: int) -> list[Array]:
        """Return each part's draws in a period, in rising order. A draw is numbered `step * global_batch + slot`."""
        part_of_draw = self._blend.parts(period).ravel()
        counts = np.bincount(part_of_draw, minlength=len(self._parts))
        return np.split(np.argsort(part_of_draw, kind="stable"), counts.cumsum()[:-1])

    def epochs_done(self, step: int) -> list[float]:
        drawn = self._blend.before_step(step)
        return [part.epochs_by_sample(samples) for part, samples in zip(self._parts, drawn, strict=True)]

    def memory_needed(self, step: int) -> int:
        """Return the bytes of a whole window, or what the parts would need if each were read alone, if that is less.

        A limit between the two only makes the feed cut windows short. It must be accepted, because a stream is made
        before it is given a saved state, and a state of order version 1 does read each part alone.
        """
        read_alone = sum(part.memory_needed(0, self._slots) for part in self._parts)
        return min(self.whole_window_bytes(step), read_alone)

    def whole_window_bytes(self, step: int) -> int:
        """Return the most bytes that this rank needs for a window, while each part is in its epoch of this step."""
        our_samples = self._blend.period * len(self._slots)
        all_samples = self._blend.period * self._global_batch
        held_whole = 0
        # The parts that aren't held whole are bounded in two ways, and the lower bound counts.
        # By the first, the rank reads each part's whole share of the period.
        all_shares = 0
        # By the second, all its samples are of the bulkiest part, and each part that it touches adds its ends.
        bulkiest = 0
        ends_by_part = []

        for part, drawn in zip(self._parts, self._blend.before_step(step), strict=True):
            epoch, _ = part.sample_calendar.locate(drawn)
            order = part.order(epoch)
            part_bytes = int(part.least_memory.sum())
            if order.shuffles_fully:
                held_whole += part_bytes
                continue
            bytes_before = running_total(part.least_memory[order.groups])
            # A stretch uses only some of the row group at each of its ends.
            two_ends = 2 * int(part.least_memory.max())

            share = min(part.weight * all_samples + _MOST_ROUNDING_GAIN, our_samples)
            share_bytes = _most_bytes_under(order.starts, bytes_before, share * self._sample_size)
            if our_samples < all_samples:
                # Where a period runs into the next epoch, one of several ranks gets a stretch of each.
                share_bytes += two_ends
            all_shares += min(share_bytes, part_bytes)

            bulkiest = max(bulkiest, _most_bytes_under(order.starts, bytes_before, our_samples * self._sample_size))
            ends_by_part.append(2 * two_ends)

        parts_touched = self._blend.most_parts(len(self._slots))
        largest_ends = sorted(ends_by_part, reverse=True)[:parts_touched]
        return held_whole + min(all_shares, bulkiest + sum(largest_ends))


class _JoinedStretches:
    """Stretches of several lines, laid end to end."""

    def __init__(self) -> None:
        self._groups: list[Array] = []
        self._starts: list[Array] = []
        self._length = 0

    def append(self, stretch: Stretch, first_number: int) -> int:
        """Add a stretch of the part whose row groups are numbered from `first_number`. Return how far it was moved."""
        shift = self._length - int(stretch.starts[0])
        self._groups.append(stretch.groups + first_number)
        self._starts.append(stretch.starts[:-1] + shift)
        self._length = int(stretch.starts[-1]) + shift
        return shift

    def as_one(self) -> Stretch:
        return Stretch(groups=np.concatenate(self._groups), starts=np.concatenate([*self._starts, [self._length]]))


def choose_period(parts: list[Part], settings: Settings) -> int:
    """Return as many steps as fill the shuffle window."""
    window = window_size(settings.shuffle_window, settings.shuffle)
    # A period uses only some of the row group at each end of a part's stretch. Those get up to a quarter of the window.
    ends = 2 * sum(int(part.window_bytes().max()) for part in parts)
    room = max(window - ends, window * 3 // 4)
    mean_sample_bytes = math.fsum(part.weight * int(part.window_bytes().sum()) / part.samples for part in parts)

    fitting = room / mean_sample_bytes - _MOST_ROUNDING_GAIN * len(parts)
    in_one_epoch = sum(part.samples for part in parts)
    within_most_epochs = min(_MOST_EPOCHS_IN_A_PERIOD * part.samples / part.weight for part in parts)
    samples = int(min(fitting, in_one_epoch, within_most_epochs))
    return max(samples // settings.global_batch_size, 1)


def _most_bytes_under(starts: Array, bytes_before: Array, length: float) -> int:
    """Return the most bytes that the row groups under a stretch of this length can have, anywhere on a line."""
    # A stretch reaches furthest when it begins at the very end of a row group.
    stop_groups = np.searchsorted(starts, starts[1:] + length).clip(max=len(starts) - 1)
    return int((bytes_before[stop_groups] - bytes_before[:-1]).max())
