"""A stream's position as it moves. Every rule for where a loop starts and stops is here.

A *loop* is one `for batch in stream`, and covers `epochs` epochs. A *step* is one global batch, counted from 0
over all epochs.
"""

from dataclasses import dataclass
from enum import StrEnum

from shardmill.errors import UsageError
from shardmill.reader.order.epoch import Epochs
from shardmill.reader.state import State


class Phase(StrEnum):
    """What last happened to a cursor, which decides where the next loop starts."""

    PLACED = "placed"  # It is new, or `set_epoch` has put it at the start of an epoch.
    LOADED = "loaded"  # A saved state or a seek has put it at some step.
    RUNNING = "running"  # A loop has begun. It may have been left early.
    FINISHED = "finished"  # A loop has run to its end.


@dataclass
class Cursor:
    """The next batch that a stream will deliver, and the loop that may deliver it.

    A loop gets a number from `begin_loop`, and passes it to `has_next` and `advance` for each batch. Those refuse
    the number once another loop has begun, or the cursor has been moved to where that loop can't follow.
    """

    epochs: int | None  # How many epochs one loop covers. None is for ever.
    calendar: Epochs
    first_epoch: int = 0  # The epoch at which the current loop's epochs begin.
    step: int = 0
    samples_in_step: int = 0  # What this rank has delivered of the step. It is 0 unless gradients are accumulated.
    phase: Phase = Phase.PLACED
    loop: int = 0  # The number of the only loop that may go on.
    seeks: int = 0  # A running loop notices a seek by a change in this count.
    loop_ended_by_seek: int | None = None  # This loop ends quietly, since a seek went outside its epochs.
    batches: int = 0  # How many were delivered in this process.

    @property
    def start(self) -> int:
        """The step at which a whole loop over the current epochs begins."""
        return self.calendar.start_of(self.first_epoch)

    @property
    def stop(self) -> int | None:
        """The step at which the current loop ends, or None if it has no end."""
        if self.epochs is None:
            return None
        return self.calendar.start_of(self.first_epoch + self.epochs)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless a position in the loop that begins with that epoch was just loaded."""
        if epoch < 0:
            raise UsageError(f"epoch is {epoch}. Epochs count from 0.")
        # Training loops set the epoch after they resume, and that must not lose the place within it.
        if self.phase is Phase.LOADED and epoch == self.first_epoch:
            return
        if epoch < self.calendar.first:
            raise UsageError(f"this stream was continued in epoch {self.calendar.first}, so it has no epoch {epoch}.")
        self._move(Phase.PLACED, first_epoch=epoch, step=self.calendar.start_of(epoch))

    def load(self, state: State, calendar: Epochs) -> None:
        """Go to a saved position. The calendar is that of the data and settings that the state was saved with."""
        self.calendar = calendar
        self._move(Phase.LOADED, first_epoch=state.first_epoch, step=state.step, samples_in_step=state.samples_in_step)

    def seek(self, step: int) -> None:
        """Go to a step. A running loop follows if the step is within its epochs, and otherwise ends."""
        if step < self.calendar.begin:
            message = f"there is no step {step:,}: this stream begins at step {self.calendar.begin:,}."
            if self.calendar.begin:
                message += " For earlier ones, use a state from before continue_from."
            raise UsageError(message)
        first_epoch = self._first_epoch_of_loop_with(step)
        self.seeks += 1
        if self.phase is Phase.RUNNING:
            if self.epochs is None or first_epoch == self.first_epoch:
                self.first_epoch = first_epoch
                self.step = step
                self.samples_in_step = 0
                return
            self.loop_ended_by_seek = self.loop
        self._move(Phase.LOADED, first_epoch=first_epoch, step=step)

    def begin_loop(self, *, restart: bool) -> int:
        """Begin a loop, and return its number.

        After a loop that ran to its end, the new one covers the next epochs. After one that was left early, it
        goes on from there, unless `restart` asks for the next epochs all the same.
        """
        was_left_early = self.phase is Phase.RUNNING
        if self.phase is Phase.FINISHED or (was_left_early and restart):
            next_epoch = self.first_epoch + (self.epochs or 1)
            self.set_epoch(max(next_epoch, self.calendar.first))
        self.phase = Phase.RUNNING
        self.loop += 1
        return self.loop

    def has_next(self, loop: int) -> bool:
        """Return whether this loop has another batch. If it has reached its end, note that it is finished."""
        if loop == self.loop_ended_by_seek:
            return False
        self._check_current(loop)
        stop = self.stop
        if stop is not None and self.step >= stop:
            self.phase = Phase.FINISHED
        return self.phase is Phase.RUNNING

    def advance(self, loop: int, batch_size: int, samples_per_step: int) -> None:
        """Count a batch as delivered."""
        self._check_current(loop)
        steps, self.samples_in_step = divmod(self.samples_in_step + batch_size, samples_per_step)
        self.step += steps
        self.batches += 1

    def _first_epoch_of_loop_with(self, step: int) -> int:
        """Return the first epoch of the loop that holds a step, where loops lie end to end around the current one."""
        epoch, _ = self.calendar.locate(step)
        if self.epochs is None:
            return min(self.first_epoch, epoch)
        epochs_into_loop = (epoch - self.first_epoch) % self.epochs
        return max(epoch - epochs_into_loop, 0)

    def _move(self, phase: Phase, *, first_epoch: int, step: int, samples_in_step: int = 0) -> None:
        """Go to a position, which makes any running loop stale."""
        self.phase = phase
        self.first_epoch = first_epoch
        self.step = step
        self.samples_in_step = samples_in_step
        self.loop += 1

    def _check_current(self, loop: int) -> None:
        if loop != self.loop:
            raise UsageError("this loop is stale: the stream was moved, or another loop began. Start a new one.")
