"""`StreamLoader`, which feeds Lightning from a `StreamDataset` and resumes exactly from any of its checkpoints.

Lightning is not imported. The loader only asks questions of the trainer that it is given, so it serves both
`lightning` and `pytorch_lightning`.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torchdata.stateful_dataloader import StatefulDataLoader

from shardmill.errors import UsageError
from shardmill.integrations.torch import StreamDataset, source_of
from shardmill.reader.cursor import Phase
from shardmill.reader.state import find_state

# Lightning reads a batch ahead of a loader that has no length, and a checkpoint would count that batch as trained.
_LENGTH_WITHOUT_END = 10**12


class StreamLoader:
    """The loader through which Lightning reads a `StreamDataset`. Return it from `train_dataloader()`.

    Each of Lightning's epochs is one loop over the dataset. Checkpoints hold the stream's state, and a resumed run
    gets the batches of an unbroken one. It can also be a loader for validation, testing or prediction.

    Args:
        dataset: The dataset. Unless it was given a rank and world size, it gets the trainer's.
        trainer: The Lightning trainer that will read it, which is `self.trainer` in a module's hooks.
        **options: Arguments of PyTorch's `DataLoader`, such as `pin_memory`. No `num_workers` are needed, and any
            are started anew for each epoch.
    """

    def __init__(self, dataset: StreamDataset, trainer: Any, **options: Any) -> None:
        if not isinstance(dataset, StreamDataset):
            raise UsageError(
                f"a StreamLoader takes a shardmill.torch.StreamDataset, not a {type(dataset).__name__}. To change "
                "the batches, pass collate_fn, or subclass StreamDataset."
            )
        if not hasattr(trainer, "fit_loop"):
            raise UsageError(f"trainer is {trainer!r}. Pass the Lightning Trainer, which is self.trainer in a hook.")
        if options.pop("batch_size", None) is not None:
            raise UsageError("a StreamDataset gives whole batches. Pass batch_size to it, and not to the StreamLoader.")
        self._dataset = dataset
        self._source = source_of(dataset)
        self._trainer = trainer
        self._options = options
        self._has_read = False
        # While a loop runs, this does the reading, and counts the batches that Lightning has received.
        self._reader: StatefulDataLoader[Any] | None = None
        self._state_after_loop: dict[str, Any] = {}

    def __len__(self) -> int:
        self._take_rank()
        if self._source.shared.core.cursor.epochs is None:
            return _LENGTH_WITHOUT_END
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        # Lightning makes iterators before it has restored its progress, and some that it never uses. As a generator,
        # this does nothing until a batch is asked for.
        if self._trainer.state.status != "running":
            raise UsageError(
                "this StreamLoader was made for a trainer that isn't running. Make one for each trainer. To look at "
                "batches yourself, iterate over a StreamDataset."
            )
        self._take_rank()
        most_batches = None
        if self in _stateful_loaders(self._trainer.train_dataloader):
            most_batches = self._prepare_training_epoch()
        if most_batches != 0:
            yield from self._read_loop(most_batches)

    def state_dict(self) -> dict[str, Any]:
        """Return the stream's state after the batches that Lightning has received. Lightning calls this."""
        self._load_withheld_state()
        if self._reader is not None:
            return _stream_state(self._reader)
        if self._state_after_loop and self._source.shared.position.is_read_by_worker:
            return self._state_after_loop
        return self._dataset.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from the state of a StreamLoader or of a StatefulDataLoader. Lightning calls this."""
        if state_dict:
            self._take_rank()
            self._dataset.load_state_dict(find_state(state_dict))
            self._reader = None

    def _read_loop(self, most_batches: int | None) -> Iterator[Any]:
        """Yield the batches of one loop over the dataset, and then let go of the reader and its workers.

        This loader and its trainer refer to each other, so a reader that was kept would be left to the garbage
        collector. Stopped from there, each worker costs a wait of five seconds.
        """
        reader = StatefulDataLoader(self._dataset, batch_size=None, **self._options)
        batches = iter(reader)
        self._reader = reader
        self._has_read = True
        try:
            yield from islice(batches, most_batches)
        finally:
            if self._reader is reader:
                self._state_after_loop = _stream_state(reader)
                self._reader = None

    def _take_rank(self) -> None:
        """Give the dataset the trainer's data-parallel rank, which isn't known until `fit` starts the processes."""
        replicas = self._trainer.distributed_sampler_kwargs
        if not replicas or not self._source.finds_own_rank:
            return
        core = self._source.shared.core
        if replicas["rank"] == core.rank and replicas["num_replicas"] == core.world_size:
            return
        if core.cursor.step > 0 and not self._source.options.get("global_batch_size"):
            raise UsageError(
                "this dataset was moved to a step before Lightning started its processes, when its global batch "
                "wasn't known. Pass global_batch_size, or make it in train_dataloader()."
            )
        self._source.change_rank(replicas["rank"], replicas["num_replicas"])
        self._reader = None

    def _prepare_training_epoch(self) -> int | None:
        """Move the stream to where Lightning is, and return the most batches to give it, or None for all."""
        self._load_withheld_state()
        shared = self._source.shared
        # This is 0 unless Lightning has resumed within one of its epochs.
        batches_trained = self._trainer.fit_loop.batch_idx + 1
        if not self._has_read and shared.is_at_start():
            self._skip_what_was_trained(batches_trained)
        if batches_trained >= self._trainer.num_training_batches:
            # Lightning may resume in an epoch that is over, and would train on one more batch before it noticed.
            return 0
        if batches_trained > 0 or shared.position.phase is not Phase.LOADED:
            return None
        # Lightning starts a new epoch, from a state that was saved at the end of one or where a run stopped early.
        if shared.core.batches_into_loop == self._batches_into_loop_at_epoch_end():
            shared.skip_rest_of_loop()
            return None
        epoch_length = int(min(len(self), self._trainer.num_training_batches))
        return epoch_length - shared.core.batches_into_loop % epoch_length

    def _batches_into_loop_at_epoch_end(self) -> int:
        """Return how far into a loop over the dataset each of Lightning's epochs ends.

        That is before the loop's end under `limit_train_batches`, and when Lightning starts this loader over to
        keep up with a longer one.
        """
        batches_in_epoch = self._trainer.num_training_batches
        if math.isinf(batches_in_epoch):
            return len(self)
        return int(batches_in_epoch % len(self)) or len(self)

    def _load_withheld_state(self) -> None:
        """Load this loader's state from the checkpoint that the run resumed from, if Lightning hasn't passed it on.

        Lightning keeps the state to itself after a checkpoint from an epoch's end. It does so too if the loader was
        set up before the checkpoint was restored, as `trainer.estimated_stepping_batches` causes. No hook gives it
        to a loader.
        """
        states = self._trainer.fit_loop._combined_loader_states_to_load  # noqa: SLF001
        loaders = _stateful_loaders(self._trainer.train_dataloader)
        if self not in loaders or len(states) != len(loaders):
            return
        index = loaders.index(self)
        self.load_state_dict(states[index])
        states[index] = {}  # Neither this loader nor one that is made for a later epoch may load it again.

    def _skip_what_was_trained(self, batches_trained: int) -> None:
        """Move a stream that has no state to Lightning's epoch and batch.

        That is needed when a dataset is made anew for each epoch, and after a checkpoint of a plain `DataLoader`.
        """
        core = self._source.shared.core
        epochs_ended, batches_in_epoch = divmod(batches_trained, self._trainer.num_training_batches)
        loops_done = self._trainer.current_epoch + epochs_ended
        self._dataset.set_epoch(loops_done * (core.cursor.epochs or 1))
        if batches_in_epoch:
            self._dataset.seek(core.cursor.step + batches_in_epoch // core.batches_per_step)


def _stream_state(reader: Any) -> dict[str, Any]:
    """Return the stream's own state, from within a StatefulDataLoader's."""
    return dict(find_state(reader.state_dict()))


def _stateful_loaders(loaders: Any) -> list[Any]:
    """Return the loaders that have states, in Lightning's order, from one loader or from nested lists and dicts."""
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple):
        return [loader for member in loaders for loader in _stateful_loaders(member)]
    is_stateful = hasattr(loaders, "state_dict") and hasattr(loaders, "load_state_dict")
    return [loaders] if is_stateful else []
