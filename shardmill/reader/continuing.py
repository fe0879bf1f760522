"""Where each dataset goes on when a stream's weights, parts or global batch size change.

What a stream has drawn from a window is scattered over it, in a pattern that belongs to the old settings. So
the new stream begins at the window's end. A full shuffle and the stored order are drawn from the front, and
go on where they were.
"""

from itertools import count

import msgspec

from shardmill.reader.blend import Blend
from shardmill.reader.catalog import Catalog
from shardmill.reader.order import Epochs, MixOrder, Start
from shardmill.reader.part import Part
from shardmill.reader.state import Continuation, PartProgress, Place, Settings, State


def continuation(
    state: State, catalogs: list[Catalog], weights: list[float], settings: Settings
) -> tuple[list[Catalog], Continuation]:
    """The catalogs come back at the versions that the state has."""
    active = _progress(state)
    unmatched = [*active, *state.continuation.resting]
    numbers = count(max(progress.place.number for progress in unmatched) + 1)
    matches = _match(catalogs, unmatched)
    places = [
        _place_after(progress, catalog, weight, settings) if progress else Place(next(numbers))
        for (catalog, progress), weight in zip(matches, weights, strict=True)
    ]
    kept = [_old_part(catalog, progress) for catalog, progress in matches if progress and progress in active]
    epoch = max(state.first_epoch, state.continuation.epoch)
    if len(kept) == len(active):  # otherwise the length of the old epochs can't be known
        epoch = stream_calendar(kept, state.continuation).locate(state.step)[0]
    return [catalog for catalog, _ in matches], Continuation(state.step, epoch, places, unmatched)


def stream_calendar(parts: list[Part], since: Continuation) -> Epochs:
    """An epoch of a mix has as many steps as its parts have together."""
    steps, first_steps = sum(p.calendar.steps for p in parts), sum(p.calendar.first_steps for p in parts)
    return Epochs(steps, since.epoch, first_steps, since.step)


def _progress(state: State) -> list[PartProgress]:
    settings, since = state.settings, state.continuation
    slots, weights, step = range(settings.global_batch_size), [p.weight for p in state.data], state.step - since.step
    if state.period:
        blend = Blend(weights, settings.seed, len(slots), state.period)
        counts = blend.before_step(step), blend.before_period(-(-step // state.period))
        each = zip(state.data, since.places, *counts, strict=True)
        return [PartProgress(part, place, settings, 0, drawn, reach) for part, place, drawn, reach in each]
    mix = MixOrder(weights, settings.seed, len(slots), slots)
    by_slot = [mix.drawn(step, slot) for slot in slots]
    by_part = ([drawn[number] for drawn in by_slot] for number in range(len(state.data)))
    return [
        PartProgress(part, place, settings, max(drawn), sum(drawn))
        for part, place, drawn in zip(state.data, since.places, by_part, strict=True)
    ]


def _match(catalogs: list[Catalog], unmatched: list[PartProgress]) -> list[tuple[Catalog, PartProgress | None]]:
    """This takes out of `unmatched`: first what has the very content of a catalog, then its other versions."""
    matches: list[tuple[Catalog, PartProgress | None]] = [(catalog, None) for catalog in catalogs]
    for exact in (True, False):
        for number, (catalog, progress) in enumerate(matches):
            if progress or not unmatched:
                continue
            digests = [progress.part.digest for progress in unmatched]
            found = catalog if exact else catalog.with_content(*digests)
            if found and found.digest in digests:
                matches[number] = (found, unmatched.pop(digests.index(found.digest)))
    return matches


def _old_part(catalog: Catalog, progress: PartProgress) -> Part:
    return Part(catalog, progress.part.weight, progress.settings, progress.place)


def _place_after(progress: PartProgress, catalog: Catalog, weight: float, settings: Settings) -> Place:
    old = _old_part(catalog, progress)
    if progress.reach is msgspec.UNSET:  # it was drawn a global batch at a time
        unit, (epoch, drawn) = progress.settings.global_batch_size, old.calendar.locate(progress.steps)
        order = old.order(epoch)
        last, window_end = order.steps, int(order.edges[order.edges.searchsorted(drawn)])
        behind = progress.steps * unit - progress.samples  # in a mix, some slots have drawn a little less than others
    else:
        unit, behind, (epoch, drawn) = 1, 0, old.by_sample.locate(progress.samples)
        order = old.order(epoch)
        last = order.samples - order.passed
        window_end = min(drawn + progress.reach - progress.samples, last) if drawn else 0
    if order.shuffles_fully and (drawn or order.passed):
        new = Part(catalog, weight, settings, msgspec.structs.replace(progress.place, start=Start()))
        end = drawn if new.order(epoch).shuffles_fully else last
    else:
        end = window_end if settings.shuffle else drawn
    passed = min(order.passed + end * unit, order.samples)
    put_off = passed - order.passed - drawn * unit + behind
    start = Start(epoch, order.samples) if end == last else Start(epoch, passed, order.shuffles_fully)
    return Place(progress.place.number, start, put_off)
