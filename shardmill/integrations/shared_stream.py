"""A stream whose position is shared between a process and its PyTorch loader workers."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from shardmill.reader.cursor import Phase
from shardmill.reader.stream import Stream, core_of

_SPARE_BYTES = 1 << 16  # A state may grow to twice its first size and this much, as its weights change.


class Position(NamedTuple):
    """Where a stream was last moved to, or where its latest loop began. Delivering a batch doesn't change it."""

    state: dict[str, Any]
    phase: Phase
    is_read_by_worker: bool
    # A seek is kept until a loop follows it, since a state that a loader holds back and loads later would undo it.
    pending_seek: int | None


class SharedStream:
    """A `Stream`, with a copy of its position in shared memory.

    A loader worker reads from its own copy of the dataset, which may last for one loop or for many. So whichever
    process moves the stream writes the new position to the shared memory, and each loop starts from what is there.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.core = core_of(stream)
        size = 2 * len(json.dumps(stream.state_dict())) + _SPARE_BYTES
        self._memory = torch.zeros(size, dtype=torch.uint8).share_memory_()
        self._write(pending_seek=None)

    @property
    def position(self) -> Position:
        text = self._memory.numpy().tobytes().rstrip(b"\0")
        state, phase, is_read_by_worker, pending_seek = json.loads(text)
        return Position(state, Phase(phase), is_read_by_worker, pending_seek)

    def is_at_start(self) -> bool:
        """Return whether the stream is at step 0, with no loop begun there and no state loaded."""
        position = self.position
        return position.phase is Phase.PLACED and position.state["step"] == 0

    def set_epoch(self, epoch: int) -> None:
        self._go_to_shared_position()
        self.stream.set_epoch(epoch)
        has_moved = self.core.cursor.phase is Phase.PLACED
        self._write(pending_seek=None if has_moved else self.position.pending_seek)

    def seek(self, step: int) -> None:
        if self.position.is_read_by_worker:
            self._go_to_shared_position()
        self.stream.seek(step)
        self._write(pending_seek=int(step))

    def continue_from(self, state: Mapping[str, Any]) -> dict[str, int]:
        put_off = self.stream.continue_from(state)
        self._write(pending_seek=None)
        return put_off

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state)
        self._write(pending_seek=self.position.pending_seek)

    def skip_rest_of_loop(self) -> None:
        """Make the next loop cover the epochs after those of the state that was just loaded."""
        self.core.cursor.phase = Phase.FINISHED
        self._write(pending_seek=self.position.pending_seek)

    def begin_loop(self, run: Callable[[int], Iterator[Any]]) -> Iterator[Any]:
        """Begin a loop at once, and return its batches, which `run` makes from the loop's number."""
        self._go_to_shared_position()
        batches = run(self.core.cursor.begin_loop(restart=True))
        self._write(pending_seek=None, is_read_by_worker=get_worker_info() is not None)
        return self._forgetting_followed_seeks(batches)

    def _forgetting_followed_seeks(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Pass the batches on. A seek that this loop follows is no longer pending for the next."""
        cursor = self.core.cursor
        seeks = cursor.seeks
        for batch in batches:
            if cursor.seeks != seeks:
                seeks = cursor.seeks
                self._write(pending_seek=None)
            yield batch

    def _write(self, *, pending_seek: int | None, is_read_by_worker: bool = False) -> None:
        """Copy this process's position to the shared memory."""
        position = Position(self.stream.state_dict(), self.core.cursor.phase, is_read_by_worker, pending_seek)
        padded = json.dumps(position).encode().ljust(len(self._memory), b"\0")
        self._memory.numpy()[:] = np.frombuffer(padded, np.uint8)

    def _go_to_shared_position(self) -> None:
        position = self.position
        self.stream.load_state_dict(position.state)
        if position.pending_seek is None:
            self.core.cursor.phase = position.phase
        else:
            self.stream.seek(position.pending_seek)
