"""A stream's position as it moves. Every rule for where a loop starts and stops is here."""

from dataclasses import dataclass
from typing import Literal

from shardmill.errors import UsageError
from shardmill.reader.order.epoch import Epochs
from shardmill.reader.state import State

Phase = Literal["placed", "loaded", "running", "finished"]


@dataclass
class Cursor:
    epochs: int | None  # in one loop
    calendar: Epochs
    first_epoch: int = 0
    step: int = 0
    samples_in_step: int = 0
    phase: Phase = "placed"
    loop: int = 0  # raised whenever the cursor is moved or a loop begins, which makes any earlier loop stale
    seeks: int = 0
    sought_from: int | None = None  # the loop that a seek has left for another, which ends it
    batches: int = 0  # delivered in this process

    @property
    def stop(self) -> int | None:
        """The step at which this loop ends."""
        return None if self.epochs is None else self.calendar.start_of(self.first_epoch + self.epochs)

    def set_epoch(self, epoch: int) -> None:
        if epoch < 0:
            raise UsageError(f"epoch is {epoch}. Epochs count from 0.")
        # Training loops set the epoch after they resume, and that must not lose the place within it.
        if self.phase == "loaded" and epoch == self.first_epoch:
            return
        if epoch < self.calendar.first:
            raise UsageError(f"this stream was continued in epoch {self.calendar.first}, so it has no epoch {epoch}.")
        self._move(epoch, self.calendar.start_of(epoch), 0, "placed")

    def load(self, state: State, calendar: Epochs) -> None:
        self.calendar = calendar
        self._move(state.first_epoch, state.step, state.samples_in_step, "loaded")

    def seek(self, step: int) -> None:
        """A running loop follows, as far as its own epochs go."""
        if step < self.calendar.begin:
            raise UsageError(
                f"there is no step {step:,}: this stream begins at step {self.calendar.begin:,}."
                + " For earlier ones, use a state from before continue_from." * bool(self.calendar.begin)
            )
        epoch, epochs = self.calendar.locate(step)[0], self.epochs
        if epochs is None:
            first_epoch = min(self.first_epoch, epoch)
        else:
            first_epoch = max(epoch - (epoch - self.first_epoch) % epochs, 0)
        self.seeks += 1
        if self.phase == "running" and (first_epoch == self.first_epoch or epochs is None):
            self.first_epoch, self.step, self.samples_in_step = first_epoch, step, 0
        else:
            self.sought_from = self.loop if self.phase == "running" else self.sought_from
            self._move(first_epoch, step, 0, "loaded")

    def begin_loop(self, *, restart: bool) -> int:
        """After a loop that was left early, a Stream goes on. PyTorch and TensorFlow `restart`, at the next epoch."""
        if self.phase == "finished" or (restart and self.phase == "running"):
            self.set_epoch(max(self.first_epoch + (self.epochs or 1), self.calendar.first))
        self.phase = "running"
        self.loop += 1
        return self.loop

    def has_next(self, loop: int) -> bool:
        if loop == self.sought_from:
            return False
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
