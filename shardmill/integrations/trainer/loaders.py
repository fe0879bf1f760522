"""What a Trainer iterates over. Accelerate never sees these, since a stream is one process's share already."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import gather, recursively_apply

from shardmill.errors import UsageError
from shardmill.format.columns import ATTENTION_MASK, SAMPLE_MASK
from shardmill.format.manifest import read_manifest
from shardmill.integrations.torch import StreamDataset, arguments_of, is_distributed
from shardmill.integrations.trainer.inputs import Batch, Inputs
from shardmill.reader.dataset import Dataset, dataset_of
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.mix import Mix, as_mix, parts_of
from shardmill.reader.stream import internals
from shardmill.storage import Location

SOURCES = (str, os.PathLike, Dataset, Mix, StreamDataset)
MakeInputs = Callable[[list[Catalog]], Inputs]


class TrainLoader:
    """One stream without an end, of which each pass takes an epoch's worth. So it goes on from any position."""

    def __init__(self, source: Any, args: Any, batch_size: int, seq_len: int | None, make_inputs: MakeInputs) -> None:
        mix, given = arguments_of(source)[:2] if isinstance(source, StreamDataset) else (as_mix(source), {})
        self._global_batch = batch_size * args.gradient_accumulation_steps * args.world_size
        self._slice: int = batch_size * args.world_size
        settled = {"batch_size": batch_size, "global_batch_size": self._global_batch, "drop_last": True}
        epochs = {"epochs": args.num_train_epochs} if args.max_steps <= 0 else {}
        seed = {} if args.data_seed is None else {"seed": args.data_seed}
        _check_agreement(given, settled | epochs | seed | _place(args) | ({"seq_len": seq_len} if seq_len else {}))
        seed = seed or {"seed": given.get("seed", 0) if given else args.seed}
        self.seq_len = seq_len or given.get("seq_len")
        self.inputs = make_inputs([catalog for catalog, _ in parts_of(mix)])
        columns = given.get("columns") or self.inputs.columns(self.seq_len, only_used=args.remove_unused_columns)
        ours: dict[str, Any] = settled | seed | {"seq_len": self.seq_len, "columns": columns, "epochs": None}
        self.stream = StreamDataset(mix, **given | ours | _place_unless_known(args))
        self._batches: Iterator[Batch] | None = None
        self.was_read = False

    def __len__(self) -> int:
        return len(self.dataset) // self._slice

    def __iter__(self) -> Iterator[Batch]:
        self._batches, self.was_read = self._batches or iter(self.stream), True
        return map(self.inputs.prepare, islice(self._batches, len(self)))

    @property
    def dataset(self) -> range:
        """The Trainer counts an epoch's samples by this."""
        return range(internals(arguments_of(self.stream)[2])[0].calendar.steps * self._global_batch)

    def start_at(self, placed: dict[str, Any] | None, saved: dict[str, Any] | None) -> None:
        """Where the user has put the stream, unless the checkpoint is further on, as a later one is."""
        if not placed or not (placed["step"] or "continued" in placed) or (saved and saved["step"] > placed["step"]):
            if saved:
                self._load(saved)
        elif saved and "continued" not in placed:
            self._load(saved)  # for its version of the data
            self.stream.seek(placed["step"])
        else:
            self._load(placed)

    def _load(self, state: dict[str, Any]) -> None:
        if (saved := state["settings"]["global_batch_size"]) != self._global_batch:
            raise UsageError(
                f"the stream's position is for a global batch of {saved} samples, and this run's has "
                f"{self._global_batch}. Make per_device_train_batch_size x gradient_accumulation_steps x processes "
                f"{saved}, or pass a StreamDataset that has global_batch_size={self._global_batch} and was given "
                "the state with continue_from."
            )
        self.stream.load_state_dict(state)

    def close(self) -> None:
        self._batches = None


class EvalLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """Each sample of each part once, in stored order. Every process gets as many batches, but none of the filling."""

    def __init__(self, source: Any, args: Any, seq_len: int | None, make_inputs: MakeInputs) -> None:
        mix, given = arguments_of(source)[:2] if isinstance(source, StreamDataset) else (_held_out(source), {})
        self._batch_size, self._global_batch = args.eval_batch_size, args.eval_batch_size * args.world_size
        settled = {"batch_size": self._batch_size, "global_batch_size": self._global_batch}
        _check_agreement(given, settled | _place(args))
        catalogs = [catalog for catalog, _ in parts_of(mix)]
        seq_len = given.get("seq_len") if given else None if catalogs[0].pack else seq_len
        self.inputs = make_inputs(catalogs)
        columns = given.get("columns") or self.inputs.columns(seq_len, only_used=args.remove_unused_columns)
        ours: dict[str, Any] = {
            "seq_len": seq_len,
            "columns": columns,
            "epochs": 1,
            "shuffle": False,
            "drop_last": False,
        }
        options = given | settled | ours | _place_unless_known(args)
        self._streams = [StreamDataset(dataset_of(catalog), **options) for catalog in catalogs]
        self._samples = [internals(arguments_of(stream)[2])[0].parts[0].samples for stream in self._streams]
        self.dataset = range(sum(self._samples))
        self.gradient_state = GradientState()
        self.weight = self._real = 0  # of this process's batch, and the real samples of the global one

    def __len__(self) -> int:
        return sum(map(len, self._streams))

    def __iter__(self) -> Iterator[Batch]:
        self.begin()
        try:
            for stream, samples in zip(self._streams, self._samples, strict=True):
                stream.set_epoch(0)
                for step, batch in enumerate(stream):
                    self._real = min(samples - step * self._global_batch, self._global_batch)
                    self.end_of_dataloader = stream is self._streams[-1] and step == len(stream) - 1
                    yield self._without_filling(batch)
        finally:
            self.end()

    def gather(self, values: Any) -> Any:
        """The real samples' values from all processes. Those come first in a global batch."""

        def one(tensor: Any) -> Any:
            filling = tensor.new_zeros((max(self._batch_size - len(tensor), 0), *tensor.shape[1:]))
            return gather(torch.cat([tensor, filling]))[: self._real]

        return recursively_apply(one, values)

    def _without_filling(self, batch: Batch) -> Batch:
        real = int(batch.pop(SAMPLE_MASK).sum())
        batch = {name: values[: max(real, 1)] for name, values in batch.items()}
        if not real and ATTENTION_MASK in batch:  # the model must run all the same, as the others wait for it
            batch[ATTENTION_MASK] = torch.ones_like(batch[ATTENTION_MASK])
        batch = self.inputs.prepare(batch)
        self.weight = self.inputs.weight(batch) if real else 0
        return batch


def _held_out(source: Any) -> Mix:
    if not isinstance(source, Dataset | Mix):
        source = Dataset(source, "validation" if "validation" in read_manifest(Location(source)).splits else "train")
    return as_mix(source)


def _place(args: Any) -> dict[str, Any]:
    return {"rank": args.process_index, "world_size": args.world_size}


def _place_unless_known(args: Any) -> dict[str, Any]:
    """A dataset that finds its own place also checks that all ranks have opened the same version."""
    return dict.fromkeys(_place(args)) if is_distributed() else _place(args)


def _check_agreement(given: dict[str, Any], settled: dict[str, Any]) -> None:
    for name, value in settled.items():
        if given.get(name) not in (None, value):
            raise UsageError(
                f"the StreamDataset has {name}={given[name]}, and the trainer's arguments come to {value}. "
                "Make them agree, or pass the dataset's URL, and the trainer sets all of that."
            )
