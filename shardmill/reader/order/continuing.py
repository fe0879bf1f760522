"""Where each dataset goes on when a stream continues with other weights, parts, global batch size or shuffle window.

No dataset may repeat a sample within its epoch. What a stream has drawn from a window is scattered over it, in a
pattern that belongs to the old settings. So the new stream begins at the window's end, and the samples that this
skips are *put off* to the next epoch. A full shuffle and the stored order are drawn from the front, and go on where
they were.
"""

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import msgspec

from shardmill.reader.io.catalog import Catalog
from shardmill.reader.order.blend import Blend
from shardmill.reader.order.epoch import EpochOrder, Epochs, Start
from shardmill.reader.order.first_mix_order import first_mix_progress
from shardmill.reader.order.part import Part
from shardmill.reader.state import Continuation, PartProgress, Place, Settings, State


@dataclass
class _Match:
    """A dataset of the new stream, and how far the old stream had come in it. A new dataset has no progress."""

    catalog: Catalog
    progress: PartProgress | None = None


class _Position(NamedTuple):
    """Where the old stream stands in one dataset. The counts are of samples after `order.passed`."""

    epoch: int
    order: EpochOrder
    drawn: int
    window_end: int
    epoch_end: int
    lag: int  # How many of `drawn` were never delivered. Only a Mix of order version 1 has any.


def continuation(
    state: State, catalogs: list[Catalog], weights: list[float], settings: Settings
) -> tuple[list[Catalog], Continuation]:
    """Return where a stream of these datasets, weights and settings goes on from a state.

    The catalogs are returned too, each at the version that the state has.
    """
    active = _progress(state)
    known = [*active, *state.continuation.resting]
    matches, resting = _match(catalogs, known)

    unused_numbers = count(max(progress.place.number for progress in known) + 1)
    places = []
    for match, weight in zip(matches, weights, strict=True):
        if match.progress is None:
            places.append(Place(next(unused_numbers)))
        else:
            places.append(_place_after(match.progress, match.catalog, weight, settings))

    since = Continuation(step=state.step, epoch=_current_epoch(state, active, matches), places=places, resting=resting)
    return [match.catalog for match in matches], since


def pinned_versions(state: State, catalogs: list[Catalog]) -> list[Catalog]:
    """Return each dataset at the version that the state has, or as it is if the state doesn't know it."""
    matches, _ = _match(catalogs, [*_progress(state), *state.continuation.resting])
    return [match.catalog for match in matches]


def stream_calendar(parts: list[Part], since: Continuation) -> Epochs:
    """Return the epochs of a whole stream. An epoch of a Mix has as many steps as its parts have together."""
    return Epochs(
        steps=sum(part.calendar.steps for part in parts),
        first=since.epoch,
        first_steps=sum(part.calendar.first_steps for part in parts),
        begin=since.step,
    )


def _progress(state: State) -> list[PartProgress]:
    """Return how far a state has come in each of the datasets that it draws from."""
    if state.period:
        return _blend_progress(state, state.period)
    if len(state.data) > 1:
        return first_mix_progress(state)
    steps = state.step - state.continuation.step
    progress = PartProgress(
        part=state.data[0],
        place=state.continuation.places[0],
        settings=state.settings,
        steps=steps,
        samples=steps * state.settings.global_batch_size,
    )
    return [progress]


def _blend_progress(state: State, period: int) -> list[PartProgress]:
    settings = state.settings
    blend = Blend([part.weight for part in state.data], settings.seed, settings.global_batch_size, period)
    steps = state.step - state.continuation.step
    periods_begun = (steps + period - 1) // period
    drawn = blend.before_step(steps)
    drawn_by_period_end = blend.before_period(periods_begun)
    each_part = zip(state.data, state.continuation.places, drawn, drawn_by_period_end, strict=True)
    return [
        PartProgress(part=part, place=place, settings=settings, steps=0, samples=samples, reach=reach)
        for part, place, samples, reach in each_part
    ]


def _match(catalogs: list[Catalog], known: list[PartProgress]) -> tuple[list[_Match], list[PartProgress]]:
    """Pair each catalog with the progress in its content. Return the pairs, and the progress that is left over.

    A catalog's very content is matched first, and only then that of its dataset's other versions.
    """
    matches = [_Match(catalog) for catalog in catalogs]
    left_over = list(known)
    for may_change_version in (False, True):
        for match in matches:
            if match.progress is not None or not left_over:
                continue
            digests = [progress.part.digest for progress in left_over]
            found = match.catalog.with_content(*digests) if may_change_version else match.catalog
            if found is not None and found.digest in digests:
                match.catalog = found
                match.progress = left_over.pop(digests.index(found.digest))
    return matches, left_over


def _current_epoch(state: State, active: list[PartProgress], matches: list[_Match]) -> int:
    """Return the epoch that the old stream was in."""
    if state.epoch is not msgspec.UNSET:
        return state.epoch
    old_parts = []
    for match in matches:
        if match.progress is not None and match.progress in active:
            old_parts.append(_old_part(match.catalog, match.progress))
    if len(old_parts) < len(active):
        # A dataset was removed, and without its catalog the length of the old epochs can't be known.
        return max(state.first_epoch, state.continuation.epoch)
    epoch, _ = stream_calendar(old_parts, state.continuation).locate(state.step)
    return epoch


def _old_part(catalog: Catalog, progress: PartProgress) -> Part:
    return Part(catalog, progress.part.weight, progress.settings, progress.place)


def _place_after(progress: PartProgress, catalog: Catalog, weight: float, settings: Settings) -> Place:
    """Return the first place in a dataset from which the new settings can't repeat a sample of the epoch."""
    position = _position(progress, catalog)
    order = position.order

    if order.shuffles_fully and (position.drawn or order.passed):
        # The rest of a full shuffle lies all over the dataset, so it can be read only if that still fits the window.
        new_part = Part(catalog, weight, settings, Place(progress.place.number))
        still_fits = new_part.order(position.epoch).shuffles_fully
        resume_at = position.drawn if still_fits else position.epoch_end
    elif settings.shuffle:
        resume_at = position.window_end
    else:
        resume_at = position.drawn

    passed = min(order.passed + resume_at, order.samples)
    delivered = order.passed + position.drawn - position.lag
    if resume_at == position.epoch_end:
        start = Start(position.epoch, passed=order.samples)
    else:
        start = Start(position.epoch, passed=passed, shuffles_fully=order.shuffles_fully)
    return Place(number=progress.place.number, start=start, put_off=passed - delivered)


def _position(progress: PartProgress, catalog: Catalog) -> _Position:
    part = _old_part(catalog, progress)
    if progress.reach is msgspec.UNSET:
        return _position_by_batch(part, steps=progress.steps, samples=progress.samples)
    return _position_in_blend(part, samples=progress.samples, reach=progress.reach)


def _position_by_batch(part: Part, steps: int, samples: int) -> _Position:
    """Return the position in a dataset that was drawn a global batch at a time."""
    global_batch = part.settings.global_batch
    epoch, step = part.calendar.locate(steps)
    order = part.order(epoch)
    window_stop = int(order.edges[order.edges.searchsorted(step)])
    return _Position(
        epoch=epoch,
        order=order,
        drawn=step * global_batch,
        window_end=window_stop * global_batch,
        epoch_end=order.steps * global_batch,
        lag=steps * global_batch - samples,
    )


def _position_in_blend(part: Part, samples: int, reach: int) -> _Position:
    """Return the position in a dataset that was drawn a sample at a time, and whose window ends at `reach`."""
    epoch, drawn = part.sample_calendar.locate(samples)
    order = part.order(epoch)
    epoch_end = order.samples - order.passed
    # If nothing of this epoch has been drawn, nothing of it needs to be skipped.
    window_end = min(drawn + reach - samples, epoch_end) if drawn else 0
    return _Position(epoch=epoch, order=order, drawn=drawn, window_end=window_end, epoch_end=epoch_end, lag=0)
