"""A stream's position, as it is saved and as it moves. Every rule for where a loop starts and stops is here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from shardmill.errors import UsageError
from shardmill.reader.order import ORDER_VERSION

Phase = Literal["placed", "loaded", "running", "finished"]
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
    first_epoch: int  # the epoch from which `epochs` counts
    step: int  # global batches delivered, over all epochs
    samples_in_step: int  # What each rank has delivered of the next global batch. Not 0 only in gradient accumulation.
    world_size: int | None  # set only along with `samples_in_step`, which means nothing at another world size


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


@dataclass
class Cursor:
    epochs: int | None  # in one loop
    epoch_steps: int
    first_epoch: int = 0
    step: int = 0
    samples_in_step: int = 0
    phase: Phase = "placed"
    loop: int = 0  # raised whenever the cursor is moved or a loop begins, which makes any earlier loop stale
    batches: int = 0  # delivered in this process

    @property
    def stop(self) -> int | None:
        """The step at which this loop ends."""
        return None if self.epochs is None else (self.first_epoch + self.epochs) * self.epoch_steps

    def set_epoch(self, epoch: int) -> None:
        if epoch < 0:
            raise UsageError(f"epoch is {epoch}. Epochs count from 0.")
        # Training loops set the epoch after they resume, and that must not lose the place within it.
        if not (self.phase == "loaded" and epoch == self.first_epoch):
            self._move(epoch, epoch * self.epoch_steps, 0, "placed")

    def load(self, state: State, epoch_steps: int) -> None:
        self.epoch_steps = epoch_steps
        self._move(state.first_epoch, state.step, state.samples_in_step, "loaded")

    def begin_loop(self, *, restart: bool) -> int:
        """After a loop that was left early, a Stream goes on. PyTorch and TensorFlow `restart`, at the next epoch."""
        if self.phase == "finished" or (restart and self.phase == "running"):
            self.set_epoch(self.first_epoch + (self.epochs or 1))
        self.phase = "running"
        self.loop += 1
        return self.loop

    def has_next(self, loop: int) -> bool:
        self._check_current(loop)
        if self.stop is not None and self.step >= self.stop:
            self.phase = "finished"
        return self.phase == "running"

    def advance(self, loop: int, batch_size: int, samples_per_step: int) -> None:
        """Count a batch as delivered."""
        self._check_current(loop)
        steps, self.samples_in_step = divmod(self.samples_in_step + batch_size, samples_per_step)
        self.step += steps
        self.batches += 1

    def _move(self, first_epoch: int, step: int, samples_in_step: int, phase: Phase) -> None:
        self.first_epoch, self.step, self.samples_in_step, self.phase = first_epoch, step, samples_in_step, phase
        self.loop += 1

    def _check_current(self, loop: int) -> None:
        if loop != self.loop:
            raise UsageError("this loop is stale: the stream was moved, or another loop began. Start a new one.")
