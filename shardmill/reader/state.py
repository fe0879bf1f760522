"""A stream's position as `state_dict()` saves it, and the checks on one that is loaded.

Users keep states in their checkpoints, so the names and meanings of all the fields here are fixed.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardmill.errors import UsageError
from shardmill.reader.order.epoch import Start

# The values of `format_version`. Only a stream that `continue_from` has changed needs the second.
PLAIN_VERSION = 1
CONTINUED_VERSION = 2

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


class State(msgspec.Struct, kw_only=True):
    """A stream's whole position. The order is a pure function of these fields, so nothing else needs saving."""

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

    @property
    def continuation(self) -> Continuation:
        return self.continued or from_the_start(len(self.data))


def from_the_start(parts: int) -> Continuation:
    """Return the continuation of a new stream with so many datasets."""
    return Continuation(step=0, epoch=0, places=[Place(number) for number in range(parts)], resting=[])


def parse_state(saved: Mapping[str, Any]) -> State:
    """Return the `State` in what `state_dict()` gave. Anything else, or a state of a later release, is refused."""
    try:
        _check_version(saved, "format_version", newest=CONTINUED_VERSION)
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
