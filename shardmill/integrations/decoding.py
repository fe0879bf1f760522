"""Run the user's function on each batch of a stream, in PyTorch's loader workers.

The stream is read once, in the process that trains, and its batches are dealt out to the workers. To keep them busy it
is read ahead, by a *scout*: a copy of its cursor. The stream's own cursor moves only as results are delivered, so its
state and `seek` work as they do without workers.
"""

import copy
import random
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from shardmill.format.arrays import Array
from shardmill.reader.core import StreamCore
from shardmill.reader.cursor import Cursor

_NUMERIC_KINDS = "biuf"  # NumPy's codes for booleans, signed and unsigned integers, and floats.

Decode = Callable[[dict[str, Any]], Any]
Dtypes = Mapping[str, np.dtype[Any]]
_Job = tuple[int, dict[str, Array]]  # A seed, and the batch to decode with it.


def as_tensors(batch: dict[str, Array]) -> dict[str, Any]:
    """Return the batch with its numbers as tensors, and any other values, such as text, as lists."""
    return {
        name: torch.from_numpy(values) if values.dtype.kind in _NUMERIC_KINDS else values.tolist()
        for name, values in batch.items()
    }


class Decoder(Dataset):  # type: ignore[misc]
    """The user's function, as a dataset whose "index" is a job. A `DataLoader` then does the dealing, in order."""

    def __init__(self, decode: Decode, num_workers: int, multiprocessing_context: str | None) -> None:
        self.num_workers = num_workers
        self._decode = decode
        self._context = multiprocessing_context if num_workers else None

    def __getitem__(self, job: _Job) -> Any:
        seed, batch = job
        with _seeded(seed):
            try:
                return self._decode(as_tensors(batch))
            except StopIteration as error:  # The DataLoader would take it for the end of the data.
                raise RuntimeError("decode raised StopIteration") from error

    def run(self, core: StreamCore, loop: int, dtypes: Dtypes) -> Iterator[Any]:
        """Yield the decoded batches of one loop. `loop` is the number that the cursor's `begin_loop` gave it."""
        cursor = core.cursor
        while cursor.has_next(loop):
            seeks_at_start = cursor.seeks
            with closing(_jobs(core, copy.copy(cursor), loop, dtypes)) as jobs:
                for result in self._results(jobs):
                    cursor.advance(loop, core.batch_size, core.batcher.samples_per_step)
                    yield result
                    if cursor.seeks != seeks_at_start:  # What was read ahead is of no use.
                        break

    def _results(self, jobs: Iterator[_Job]) -> Any:
        return DataLoader(
            self,
            batch_size=None,
            sampler=jobs,
            num_workers=self.num_workers,
            collate_fn=_unchanged,
            multiprocessing_context=self._context,
            generator=torch.Generator(),  # It would otherwise draw on the model's random numbers.
        )


def _jobs(core: StreamCore, scout: Cursor, loop: int, dtypes: Dtypes) -> Generator[_Job, None, None]:
    stream_seed = core.batcher.settings.seed % 2**64
    for batch in core.batcher.run(scout, loop, dtypes):
        batch_end = [stream_seed, core.rank, scout.step, scout.samples_in_step]
        yield int(np.random.SeedSequence(batch_end).generate_state(1)[0]), batch


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the random numbers of Python, NumPy and PyTorch's CPU for a while, so that a resumed run draws the same."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _unchanged(result: Any) -> Any:
    return result
