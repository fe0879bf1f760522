"""The internal interface of a `Stream`: what the adapters for trainers need beyond its public methods.

A *loop* is one `for batch in stream`. A *step* is one global batch, which all ranks deliver together.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shardmill.format.arrays import Array
from shardmill.reader.batch.batcher import Batcher
from shardmill.reader.batch.specs import ArraySpec
from shardmill.reader.cursor import Cursor
from shardmill.reader.io.catalog import Catalog


@dataclass
class StreamCore:
    """The two halves of a stream: a batcher, which makes the batch of any step, and a cursor, which says which step.

    An adapter gets this from `shardmill.reader.stream.core_of`. It may keep the cursor, but not the batcher, which
    the stream replaces when a state with other data or settings is loaded.
    """

    batcher: Batcher
    cursor: Cursor

    @property
    def rank(self) -> int:
        return self.batcher.local.rank

    @property
    def world_size(self) -> int:
        return self.batcher.local.world_size

    @property
    def batch_size(self) -> int:
        return self.batcher.local.batch_size

    @property
    def catalogs(self) -> list[Catalog]:
        """What is known of each dataset that the stream reads."""
        return self.batcher.catalogs

    @property
    def specs(self) -> Mapping[str, ArraySpec]:
        """The type of each array of a batch, and the shape of one sample of it."""
        return self.batcher.collator.specs

    @property
    def num_samples(self) -> int:
        """The samples in one epoch of the datasets that the stream begins with, over all ranks."""
        return sum(part.samples for part in self.batcher.legs[0].parts)

    @property
    def steps_per_epoch(self) -> int:
        return self.cursor.calendar.steps

    @property
    def batches_per_step(self) -> int:
        """The batches of this rank in one global batch. There are several when gradients are accumulated."""
        return self.batcher.samples_per_step // self.batch_size

    @property
    def batches_into_loop(self) -> int:
        """The batches of this rank that lie between the start of the current loop and the cursor."""
        whole_steps = self.cursor.step - self.cursor.start
        return whole_steps * self.batches_per_step + self.cursor.samples_in_step // self.batch_size

    def begin_loop(self, *, restart: bool) -> Iterator[dict[str, Array]]:
        """Begin a loop at once, and return its batches. Nothing is read until the first is asked for.

        Args:
            restart: If the last loop was left early, go to the next epochs, as PyTorch and TensorFlow expect.
                Otherwise go on from where it was left.
        """
        loop = self.cursor.begin_loop(restart=restart)
        return self.batcher.run(self.cursor, loop, dtypes={})
