"""A stream's position as `state_dict()` saves it, and the checks on one that is loaded.

Users keep states in their checkpoints, so the names and meanings of all the fields here are fixed.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardmill.errors import UsageError
from shardmill.reader.order.epoch import Start

# The values of `format_version`. A stream that `continue_from` has changed needs the second, and a Mix with
# `changes` the third.
PLAIN_VERSION = 1
CONTINUED_VERSION = 2
LEGS_VERSION = 3

# The values of `order_version`. A single dataset has only the first order. A new Mix gets the second.
FIRST_ORDER = 1
BLENDED_ORDER = 2

STATE_FILE = "stream_state.json"  # The name of a state in a trainer's checkpoint folder.

# Where torchdata's StatefulDataLoader puts its dataset's state, without workers and with them.
# With workers, only the first one's copy is current.
_PATHS_IN_A_LOADER_STATE = (
    ("dataset_state",),
    ("_snapshot", "_worker_snapshots", "worker_0", "dataset_state"),
)


class Settings(msgspec.Struct, frozen=True):
    """All that the order of a stream's samples depends on, besides the data."""

    seed: int
    shuffle: bool
    shuffle_window: int
    seq_len: int | None
    drop_last: bool
    global_batch_size: int


class PartState(msgspec.Struct, frozen=True):
    """One of the datasets that a stream draws from. It is known by the digest of its content."""

    version: int | None
    digest: str
    weight: float


class Place(msgspec.Struct, frozen=True):
    """Where one dataset enters a stream."""

    number: int  # It varies the seed. A dataset keeps the one that it first had.
    start: Start = Start()
    put_off: int = 0  # The samples that `continue_from` skipped, which get their turn in the next epoch.


class PartProgress(msgspec.Struct, frozen=True):
    """How far a stream has come in one dataset since its `place`, and with which settings."""

    part: PartState
    place: Place
    settings: Settings
    steps: int  # In the first order, the most samples that any slot of the global batch has drawn. In a blend, 0.
    samples: int  # The samples that all slots together have drawn.
    reach: int | msgspec.UnsetType = msgspec.UNSET  # In a blend, what `samples` comes to by the period's end.


class Continuation(msgspec.Struct, frozen=True):
    """The point from which a stream's present settings hold: its beginning, or its last `continue_from`."""

    step: int
    epoch: int
    places: list[Place]  # One for each dataset that the stream draws from.
    resting: list[PartProgress]  # The datasets that were removed, in case they come back.


class LegState(msgspec.Struct, frozen=True, kw_only=True):
    """The order of a stream during one *leg*, which is a run of steps with the same datasets and weights."""

    data: list[PartState]
    since: Continuation
    order_version: int
    period: int | None


class State(msgspec.Struct, kw_only=True):
    """A stream's whole position. The order is a pure function of these fields, so nothing else needs saving.

    `order_version`, `data`, `continued` and `period` describe the leg that `step` is in.
    """

    format_version: int = PLAIN_VERSION
    order_version: int = FIRST_ORDER
    data: list[PartState]
    settings: Settings
    first_epoch: int  # The epoch from which the stream's `epochs` counts.
    step: int  # The global batches that were delivered, over all epochs.
    samples_in_step: int  # What each rank has delivered of the next global batch. It is 0 but in gradient accumulation.
    world_size: int | None  # It is set only along with `samples_in_step`, which means nothing at another world size.
    continued: Continuation | msgspec.UnsetType = msgspec.UNSET
    period: int | msgspec.UnsetType = msgspec.UNSET  # The steps in one period of a blend.
    legs: list[LegState] | msgspec.UnsetType = msgspec.UNSET  # All of them, if there are several.
    epoch: int | msgspec.UnsetType = msgspec.UNSET  # That of `step`, if the current leg's datasets don't imply it.

    @property
    def continuation(self) -> Continuation:
        return self.continued or from_the_start(len(self.data))

    @property
    def current_leg(self) -> LegState:
        period = self.period or None
        return LegState(data=self.data, since=self.continuation, order_version=self.order_version, period=period)

    @property
    def all_legs(self) -> list[LegState]:
        return self.legs or [self.current_leg]


def state_in_leg(leg: LegState, settings: Settings, *, step: int) -> State:
    """Return the state of a stream that has only this leg, and stands at the start of a step."""
    state = State(
        order_version=leg.order_version,
        data=leg.data,
        settings=settings,
        first_epoch=leg.since.epoch,
        step=step,
        samples_in_step=0,
        world_size=None,
        period=leg.period or msgspec.UNSET,
    )
    # A state names a later version only when it needs one, so that older releases can load all the others.
    if leg.since != from_the_start(len(leg.data)):
        state.format_version = CONTINUED_VERSION
        state.continued = leg.since
    return state


def from_the_start(parts: int) -> Continuation:
    """Return the continuation of a new stream with so many datasets."""
    return Continuation(step=0, epoch=0, places=[Place(number) for number in range(parts)], resting=[])


def parse_state(saved: Mapping[str, Any]) -> State:
    """Return the `State` in what `state_dict()` gave. Anything else, or a state of a later release, is refused."""
    try:
        _check_version(saved, "format_version", newest=LEGS_VERSION)
        _check_version(saved, "order_version", newest=BLENDED_ORDER)
        return msgspec.convert(dict(saved), State)
    except KeyError as error:
        why = f"it has no {error}"
    except (TypeError, msgspec.ValidationError) as error:
        why = str(error)
    raise UsageError(f"this is not a stream's state ({why}). Pass what state_dict() returned.")


def find_state(saved: Any) -> Any:
    """Return the stream's state from within a StatefulDataLoader's. Anything else is returned as it is."""
    for path in _PATHS_IN_A_LOADER_STATE:
        inner = saved
        for key in path:
            inner = inner.get(key) if isinstance(inner, Mapping) else None
        if inner:
            return inner
    return saved


def check_settings(saved: Settings, ours: Settings) -> None:
    """Refuse a state whose settings aren't the stream's, and name each that differs."""
    old = msgspec.structs.asdict(saved)
    new = msgspec.structs.asdict(ours)
    differences = [f"{name} was {old[name]} and is {new[name]}" for name in old if old[name] != new[name]]
    if differences:
        raise UsageError(f"this state is from a stream with other settings: {', '.join(differences)}. Use the same.")


def _check_version(saved: Mapping[str, Any], name: str, newest: int) -> None:
    if saved[name] > newest:
        raise UsageError(
            f"this stream state has {name} {saved[name]}, and this shardmill reads up to {newest}. Upgrade shardmill."
        )
