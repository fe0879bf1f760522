"""A stream's saved state."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardmill.errors import UsageError
from shardmill.reader.order import ORDER_VERSION

STATE_VERSION = 1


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


class State(msgspec.Struct, kw_only=True):
    format_version: int = STATE_VERSION
    order_version: int = ORDER_VERSION
    data: list[PartState]
    settings: Settings
    first_epoch: int
    """The epoch from which `epochs` counts."""
    step: int
    """Global batches delivered, over all epochs."""
    samples_in_step: int
    """What each rank has delivered of the next global batch. Not 0 only in gradient accumulation."""
    world_size: int | None
    """Set only along with `samples_in_step`, which means nothing at another world size."""


def parse_state(saved: Mapping[str, Any]) -> State:
    try:
        for name, known in (("format_version", STATE_VERSION), ("order_version", ORDER_VERSION)):
            if saved[name] > known:
                raise UsageError(
                    f"this stream state has {name} {saved[name]}, and this shardmill reads up to {known}. "
                    "Upgrade shardmill."
                )
        return msgspec.convert(dict(saved), State)
    except (KeyError, TypeError, msgspec.ValidationError) as error:
        raise UsageError(f"this is not a stream's state ({error}). Pass what state_dict() returned.") from None


def check_settings(saved: Settings, ours: Settings) -> None:
    pairs = zip(Settings.__struct_fields__, *map(msgspec.structs.astuple, (saved, ours)), strict=True)
    if differences := [f"{name} was {old} and is {new}" for name, old, new in pairs if old != new]:
        raise UsageError(f"this state is from a stream with other settings: {', '.join(differences)}. Use the same.")
