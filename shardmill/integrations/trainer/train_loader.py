"""The loader from which a Hugging Face trainer takes its training batches."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from shardmill.errors import UsageError
from shardmill.integrations.torch import StreamDataset, source_of
from shardmill.integrations.trainer.arguments import required_shuffle
from shardmill.integrations.trainer.inputs import Batch, MakeInputs, choose_columns
from shardmill.integrations.trainer.sources import (
    check_agreement,
    decoding_options,
    given_options,
    mix_of,
    rank_options,
    trainer_rank,
)
from shardmill.reader.mix import catalogs_of
from shardmill.reader.state import from_the_start, parse_state

SavedState = dict[str, Any]


class TrainLoader:
    """One stream without an end, of which each pass takes an epoch's worth. So it can go on from any position.

    Args:
        source: The trainer's `train_dataset`. A StreamDataset only lends its data and settings, and isn't read.
        args: The trainer's `TrainingArguments`.
        batch_size: The samples in each batch of this process. `auto_find_batch_size` may have lowered it.
        seq_len: The trainer's `seq_len`, if it was given one.
        make_inputs: Returns the `Inputs` for the datasets.
    """

    def __init__(
        self, source: Any, args: Any, *, batch_size: int, seq_len: int | None, make_inputs: MakeInputs
    ) -> None:
        mix = mix_of(source)
        given = given_options(source)
        self._global_batch_size: int = batch_size * args.gradient_accumulation_steps * args.world_size
        batching = {"batch_size": batch_size, "global_batch_size": self._global_batch_size, "drop_last": True}
        self._finds_batch_size: bool = args.auto_find_batch_size
        check_agreement(given, required=_required_options(args, seq_len))

        self.seq_len: int | None = seq_len or given.get("seq_len")
        self.inputs = make_inputs(catalogs_of(mix))
        options = given | batching | rank_options(args) | decoding_options(given, args)
        if (shuffle := required_shuffle(args)) is not None:
            options["shuffle"] = shuffle
        options["seed"] = _choose_seed(source, args)
        options["seq_len"] = self.seq_len
        options["epochs"] = None
        options["columns"] = choose_columns(self.inputs, given, self.seq_len, only_used=args.remove_unused_columns)
        self.stream = StreamDataset(mix, **options)
        self.was_read = False
        self._core = source_of(self.stream).shared.core
        self._batches: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return self._core.steps_per_epoch * self._core.batches_per_step

    def __iter__(self) -> Iterator[Batch]:
        if self._batches is None:
            self._batches = iter(self.stream)
        self.was_read = True
        return map(self.inputs.prepare, islice(self._batches, len(self)))

    @property
    def dataset(self) -> range:
        """A stand-in whose length is the number of samples in an epoch. The Trainer counts them by it."""
        return range(self._core.steps_per_epoch * self._global_batch_size)

    def start_at(self, *, placed: SavedState | None, checkpoint: SavedState | None) -> None:
        """Go to where the user has put the stream, unless the checkpoint is further on, as a later one is.

        Args:
            placed: The state of the user's StreamDataset, which `seek` or `continue_from` may have moved.
            checkpoint: The state in the checkpoint that the run resumes from.
        """
        if placed is None or not _was_moved(placed):
            if checkpoint:
                self._load(checkpoint)
        elif not checkpoint:
            self._load(placed)
        elif checkpoint["step"] > placed["step"]:
            self._load(checkpoint)
        elif _was_continued(placed):
            self._load(placed)
        else:
            self._load(checkpoint)  # This pins the version of the data that the run began on.
            self.stream.seek(placed["step"])

    def close(self) -> None:
        """Drop the running loop, which stops its threads and frees its row groups."""
        self._batches = None

    def _load(self, state: SavedState) -> None:
        saved_size = state["settings"]["global_batch_size"]
        if saved_size != self._global_batch_size and self._finds_batch_size:
            self.stream.continue_from(state)
            return
        if saved_size != self._global_batch_size:
            raise UsageError(
                f"the stream's position is for a global batch of {saved_size} samples, and this run's has "
                f"{self._global_batch_size}. Make per_device_train_batch_size x gradient_accumulation_steps x "
                f"processes {saved_size}, or pass a StreamDataset that has global_batch_size={self._global_batch_size} "
                "and was given the state with continue_from."
            )
        self.stream.load_state_dict(state)


def _required_options(args: Any, seq_len: int | None) -> dict[str, Any]:
    """Return the arguments of `Stream` that the trainer has a value of its own for."""
    required: dict[str, Any] = {
        "batch_size": args.train_batch_size,
        "global_batch_size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "drop_last": True,
        "shuffle": required_shuffle(args),
    }
    if args.max_steps <= 0:
        required["epochs"] = args.num_train_epochs
    if args.data_seed is not None:
        required["seed"] = args.data_seed
    required |= trainer_rank(args)
    if seq_len:
        required["seq_len"] = seq_len
    return required


def _choose_seed(source: Any, args: Any) -> Any:
    """Return `data_seed` if it is set, or else a StreamDataset's own seed, or else the trainer's `seed`."""
    if args.data_seed is not None:
        return args.data_seed
    if isinstance(source, StreamDataset):
        return given_options(source).get("seed", 0)
    return args.seed


def _was_moved(state: SavedState) -> bool:
    return state["step"] > 0 or _was_continued(state)


def _was_continued(state: SavedState) -> bool:
    """Return whether `continue_from` has changed the stream. A change that its Mix states doesn't count."""
    first_leg = parse_state(state).all_legs[0]
    return first_leg.since != from_the_start(len(first_leg.data))
