"""The *legs* of a stream: the runs of steps in which its datasets and their weights stay the same.

Most streams have one. A `Mix` with `changes` has another from each change on, which begins just where `continue_from`
would go on at that step.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from shardmill.common.text import format_size
from shardmill.errors import UsageError
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.order.continuing import continuation, stream_calendar
from shardmill.reader.order.epoch import Epochs
from shardmill.reader.order.first_mix_order import FirstMixSchedule
from shardmill.reader.order.mix_schedule import MixSchedule, choose_period
from shardmill.reader.order.part import Part
from shardmill.reader.order.schedule import Schedule, SingleSchedule
from shardmill.reader.state import (
    BLENDED_ORDER,
    FIRST_ORDER,
    Continuation,
    LegState,
    PartState,
    Settings,
    from_the_start,
    state_in_leg,
)


@dataclass(frozen=True, kw_only=True)
class Weighting:
    """The datasets that a Mix is to draw from, from some step on, with an amount for each."""

    step: int
    catalogs: list[Catalog]
    amounts: list[float]
    counts_epochs: bool = False  # Whether the amounts are epochs. Otherwise they are weights.

    def shares(self, seq_len: int | None, catalogs: list[Catalog] | None = None) -> list[float]:
        """Return each dataset's share of the samples. `catalogs` may be other versions of the datasets."""
        weights = self.amounts
        if self.counts_epochs:
            # A dataset without a sample is refused later, with its name.
            samples = [max(count_samples(catalog, seq_len), 1) for catalog in catalogs or self.catalogs]
            weights = [epochs * count for epochs, count in zip(self.amounts, samples, strict=True)]
        total = math.fsum(weights)
        return [weight / total for weight in weights]

    def is_like(self, other: "Weighting") -> bool:
        return self.catalogs == other.catalogs and self.shares(seq_len=None) == other.shares(seq_len=None)


def count_samples(catalog: Catalog, seq_len: int | None) -> int:
    return int(catalog.tokens.sum()) // seq_len if seq_len else int(catalog.rows.sum())


def from_step(weightings: list[Weighting], step: int) -> list[Weighting]:
    """Return the weighting that holds at a step, and all later ones."""
    return weightings[bisect_right(weightings, step, key=lambda weighting: weighting.step) - 1 :]


class Leg:
    """The order of a stream while its weights stay the same. Making one checks that each dataset is large enough.

    Args:
        catalogs: The datasets to draw from.
        weights: The share of each. They add up to 1.
        since: The step at which the leg begins, and where each dataset is then.
        saved: A saved leg whose order must be kept. Without one, a Mix gets the newest order.
    """

    def __init__(
        self,
        catalogs: list[Catalog],
        weights: list[float],
        settings: Settings,
        since: Continuation,
        saved: LegState | None = None,
    ) -> None:
        self.catalogs = catalogs
        self.settings = settings
        self.since = since
        self.begin = since.step
        self.parts = [
            Part(catalog, weight, settings, place)
            for catalog, weight, place in zip(catalogs, weights, since.places, strict=False)
        ]
        is_mixed = len(catalogs) > 1
        for part in self.parts:
            _check_groups_fit(part.catalog, settings.shuffle_window)
            _check_enough_samples(part, is_mixed=is_mixed)

        data = [PartState(part.catalog.version, part.catalog.digest, part.weight) for part in self.parts]
        self.saved = LegState(data=data, since=since, order_version=FIRST_ORDER, period=None)
        if is_mixed and (saved is None or saved.order_version == BLENDED_ORDER):
            period = (saved and saved.period) or choose_period(self.parts, settings)
            self.saved = msgspec.structs.replace(self.saved, order_version=BLENDED_ORDER, period=period)

    def schedule(self, slots: range) -> Schedule:
        """Return the schedule of one rank's *slots*, which are its places in each global batch."""
        if len(self.parts) == 1:
            return SingleSchedule(self.parts[0], slots)
        if self.saved.period:
            return MixSchedule(self.parts, self.settings, slots, self.saved.period)
        return FirstMixSchedule(self.parts, self.settings, slots)


def new_legs(weightings: list[Weighting], settings: Settings) -> list[Leg]:
    """Return the legs of a stream that begins at step 0."""
    first, *later = weightings
    leg = Leg(first.catalogs, first.shares(settings.seq_len), settings, from_the_start(len(first.catalogs)))
    return with_later_legs(leg, later)


def with_later_legs(first: Leg, weightings: Sequence[Weighting]) -> list[Leg]:
    """Return a leg, and one for each of the weightings that follow it."""
    settings = first.settings
    legs = [first]
    for weighting in weightings:
        weights = weighting.shares(settings.seq_len)
        reached = state_in_leg(legs[-1].saved, settings, step=weighting.step)
        catalogs, since = continuation(reached, weighting.catalogs, weights, settings)
        legs.append(Leg(catalogs, weights, settings, since))
    return legs


def calendar_of(first: Leg, weighting: Weighting) -> Epochs:
    """Return the epochs of a whole stream. Its first leg, which follows this weighting, decides their length."""
    if not weighting.counts_epochs:
        return stream_calendar(first.parts, first.since)
    if len(first.parts) == 1:  # Read alone, a dataset ends each epoch with a whole global batch.
        steps = weighting.amounts[0] * first.parts[0].calendar.steps
    else:
        samples = math.fsum(epochs * part.samples for epochs, part in zip(weighting.amounts, first.parts, strict=True))
        steps = samples / first.settings.global_batch_size
    whole_steps = max(int(steps), 1)
    return Epochs(steps=whole_steps, first=first.since.epoch, first_steps=whole_steps, begin=first.begin)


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


def _check_enough_samples(part: Part, *, is_mixed: bool) -> None:
    if part.calendar.steps > 0:
        return
    advice = "Lower batch_size or seq_len"
    if not is_mixed:
        advice += ", or pass drop_last=False"
    raise UsageError(
        f"{part.catalog.name} has {part.samples:,} samples, too few for one global batch of "
        f"{part.settings.global_batch:,}. {advice}."
    )
