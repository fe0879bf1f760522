"""A stream's position as it is saved."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardmill.errors import UsageError
from shardmill.reader.order import Start

PLAIN_VERSION, CONTINUED_VERSION = 1, 2
FIRST_ORDER, BLENDED_ORDER = 1, 2  # a single dataset has only the first
STATE_FILE = "stream_state.json"  # in a checkpoint folder


class Settings(msgspec.Struct, frozen=True):
    """All that the order depends on, besides the data."""

    seed: int
    shuffle: bool
    shuffle_window: int
    seq_len: int | None
    drop_last: bool
    global_batch_size: int


class PartState(msgspec.Struct, frozen=True):
    version: int | None
    digest: str
    weight: float


class Place(msgspec.Struct, frozen=True):
    """Where one dataset enters a stream."""

    number: int  # It varies the seed. A dataset keeps the one that it first had.
    start: Start = Start()
    put_off: int = 0  # samples that `continue_from` left to the next epoch


class PartProgress(msgspec.Struct, frozen=True):
    """How far a stream has come in one dataset."""

    part: PartState
    place: Place
    settings: Settings
    steps: int  # in the first order: the most samples that any slot of the global batch has drawn
    samples: int  # those of all slots together
    reach: int | msgspec.UnsetType = msgspec.UNSET  # in a blend: what `samples` comes to by the period's end


class Continuation(msgspec.Struct, frozen=True):
    step: int
    epoch: int
    places: list[Place]
    resting: list[PartProgress]  # the parts that were removed, in case they come back


class State(msgspec.Struct, kw_only=True):
    format_version: int = PLAIN_VERSION
    order_version: int = FIRST_ORDER
    data: list[PartState]
    settings: Settings
    first_epoch: int  # the epoch from which `epochs` counts
    step: int  # global batches delivered, over all epochs
    samples_in_step: int  # What each rank has delivered of the next global batch. Not 0 only in gradient accumulation.
    world_size: int | None  # set only along with `samples_in_step`, which means nothing at another world size
    continued: Continuation | msgspec.UnsetType = msgspec.UNSET
    period: int | msgspec.UnsetType = msgspec.UNSET  # of a blend, in steps

    @property
    def continuation(self) -> Continuation:
        return self.continued or from_the_start(len(self.data))


def from_the_start(parts: int) -> Continuation:
    return Continuation(0, 0, [Place(number) for number in range(parts)], [])


def parse_state(saved: Mapping[str, Any]) -> State:
    try:
        for name, known in (("format_version", CONTINUED_VERSION), ("order_version", BLENDED_ORDER)):
            if saved[name] > known:
                raise UsageError(
                    f"this stream state has {name} {saved[name]}, and this shardmill reads up to {known}. "
                    "Upgrade shardmill."
                )
        return msgspec.convert(dict(saved), State)
    except (KeyError, TypeError, msgspec.ValidationError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"this is not a stream's state ({why}). Pass what state_dict() returned.") from None


def find_state(saved: Any) -> Any:
    """A stream's state, alone or within a StatefulDataLoader's. There, only the first worker's copy is current."""
    for path in (["dataset_state"], ["_snapshot", "_worker_snapshots", "worker_0", "dataset_state"]):
        inner = saved
        for key in path:
            inner = inner.get(key) if isinstance(inner, Mapping) else None
        if inner:
            return inner
    return saved


def check_settings(saved: Settings, ours: Settings) -> None:
    pairs = zip(Settings.__struct_fields__, *map(msgspec.structs.astuple, (saved, ours)), strict=True)
    if differences := [f"{name} was {old} and is {new}" for name, old, new in pairs if old != new]:
        raise UsageError(f"this state is from a stream with other settings: {', '.join(differences)}. Use the same.")
