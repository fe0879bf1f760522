"""The loader from which a Hugging Face trainer takes its batches for evaluation and prediction."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import gather, pad_across_processes, recursively_apply

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.columns import SAMPLE_MASK
from shardmill.format.splits import default_split, evaluation_splits
from shardmill.format.versions import open_version
from shardmill.integrations.torch import StreamDataset, source_of
from shardmill.integrations.trainer.inputs import Batch, MakeInputs, choose_columns
from shardmill.integrations.trainer.sources import (
    check_agreement,
    decoding_options,
    given_options,
    mix_of,
    rank_options,
    trainer_rank,
)
from shardmill.reader.dataset import Dataset, dataset_of
from shardmill.reader.mix import Mix, as_mix, catalogs_of
from shardmill.storage import Location


class EvalLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """A loader that gives each sample of each dataset once, in stored order.

    A stream fills up its last global batch, so that every process gets as many batches. This loader takes that
    filling out again, both from the batches and from the results that are gathered. A process that is left with
    nothing gets *stand-ins*, since the others wait for its model. They count for nothing.

    Args:
        source: The dataset to evaluate. A URL means a split that is held out.
        args: The trainer's `TrainingArguments`.
        seq_len: The length of the training sequences, if documents are joined. A StreamDataset keeps its own.
        make_inputs: Returns the `Inputs` for the datasets.

    Attributes:
        part: The number of the dataset that the latest batch is from.
        weight: How many values the loss of this process's latest batch is the mean of.
    """

    def __init__(self, source: Any, args: Any, *, seq_len: int | None, make_inputs: MakeInputs) -> None:
        self.catalogs = catalogs_of(_data_to_evaluate(source))
        given = given_options(source)
        self._batch_size: int = args.eval_batch_size
        self._rank: int = args.process_index
        self._world_size: int = args.world_size
        batching = {"batch_size": self._batch_size, "global_batch_size": self._batch_size * self._world_size}
        check_agreement(given, required=batching | trainer_rank(args))

        if isinstance(source, StreamDataset):
            seq_len = given["seq_len"]
        elif self.catalogs[0].pack:
            seq_len = None
        self.inputs = make_inputs(self.catalogs)
        options = given | batching | rank_options(args) | decoding_options(given, args)
        options |= {"seq_len": seq_len, "epochs": 1, "shuffle": False, "drop_last": False}
        options["columns"] = choose_columns(self.inputs, given, seq_len, only_used=args.remove_unused_columns)
        options["decode"] = partial(_real_samples, given["decode"]) if given.get("decode") else None
        self._options = options
        self._streams = [StreamDataset(dataset_of(catalog), **options) for catalog in self.catalogs]

        self._samples = [source_of(stream).shared.core.num_samples for stream in self._streams]
        if args.dataloader_drop_last:
            self._samples = [count - count % batching["global_batch_size"] for count in self._samples]
        self.dataset = range(sum(self._samples))  # The Trainer counts samples by it.
        self.gradient_state = GradientState()  # The mixin tells Accelerate through this which loader is running.
        self.part = 0
        self.weight = 0
        self._real_rows: list[int] = []  # How many of each process's latest samples are no stand-ins.

    def __len__(self) -> int:
        return sum(map(self._steps, self._samples))

    def __iter__(self) -> Iterator[Batch]:
        self.begin()
        samples_left = len(self.dataset)
        try:
            for self.part, stream in enumerate(self._streams):  # noqa: B020
                for batch in self._batches_of(stream, self._samples[self.part]):
                    samples_left -= sum(self._real_rows)
                    self.end_of_dataloader = samples_left == 0
                    yield batch
        finally:
            self.end()

    def gather(self, values: Any) -> Any:
        """Return the results of the latest global batch's real samples, from all processes."""
        return recursively_apply(self._gather_tensor, values)

    def _gather_tensor(self, tensor: Any) -> Any:
        """Gather a result. Not all have a row for each sample: a mixture of experts also gives its routers' loss."""
        tensor = torch.atleast_1d(tensor)
        lengths = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        each_process = gather(pad_across_processes(tensor)).chunk(self._world_size)
        kept = []
        for rows, length, real_rows in zip(each_process, lengths, self._real_rows, strict=True):
            is_repeated_loss = length == self._batch_size and tensor.ndim == 1
            kept.append(rows[: real_rows if is_repeated_loss or not real_rows else length])
        return torch.cat(kept)

    def _steps(self, samples: int) -> int:
        return len(range(0, samples, self._batch_size * self._world_size))

    def _batches_of(self, stream: StreamDataset, samples: int) -> Iterator[Batch]:
        size = self._batch_size
        stream.set_epoch(0)
        for step, batch in enumerate(islice(stream, self._steps(samples))):
            # The real samples come first in a global batch.
            samples_left = samples - step * size * self._world_size
            real_rows = [min(max(samples_left - rank * size, 0), size) for rank in range(self._world_size)]
            edges = sorted({0, *real_rows}) if self.inputs.needs_equal_batches else [0, size]
            batch.pop(SAMPLE_MASK, None)
            for start, stop in pairwise(edges):
                self._real_rows = [max(min(rows, stop) - start, 0) for rows in real_rows]
                yield self._prepare(batch, start, stop)

    def _prepare(self, batch: Batch, start: int, stop: int) -> Batch:
        """Return this process's real samples between two rows, ready for the model, and note their weight."""
        real_rows = self._real_rows[self._rank]
        if not real_rows:
            self.weight = 0
            copies = stop - start if self.inputs.needs_equal_batches else 1
            return self.inputs.prepare({name: _repeat(values, copies) for name, values in self._stand_in.items()})
        if not self._options["decode"]:  # Otherwise the filling is out already, and a value may have other rows.
            batch = {name: values[start : start + real_rows] for name, values in batch.items()}
        batch = self.inputs.prepare(batch)
        self.weight = self.inputs.weight(batch)
        return batch

    @cached_property
    def _stand_in(self) -> Batch:
        """A batch of the first sample alone."""
        alone: dict[str, Any] = {"batch_size": 1, "global_batch_size": 1, "rank": 0, "world_size": 1, "num_workers": 0}
        batch: Batch = next(iter(StreamDataset(dataset_of(self.catalogs[0]), **self._options | alone)))
        batch.pop(SAMPLE_MASK, None)
        return batch


def _data_to_evaluate(source: Any) -> Mix:
    if isinstance(source, Dataset | Mix | StreamDataset):
        return mix_of(source)
    root = Location(source)
    _, manifest = open_version(source, {})
    splits = manifest.splits
    choices = evaluation_splits(splits)
    if len(choices) == 1:
        return as_mix(Dataset(source, choices[0]))
    if choices:
        problem = f"has several splits to evaluate on: {listed(choices)}. To choose one"
    else:
        problem = "has no split that is held out. Build it with --validation-fraction. To evaluate on training data"
    named = f"shardmill.Dataset({root.url!r}, split={default_split(choices or splits)!r})"
    raise UsageError(f"{root} {problem}, pass {named} in place of its URL.")


def _real_samples(decode: Callable[[Batch], Batch], batch: Batch) -> Batch:
    """Decode a batch without its filling, which is nothing that a decoder could take."""
    real_rows = int(batch.pop(SAMPLE_MASK).sum())
    return dict(decode({name: values[:real_rows] for name, values in batch.items()})) if real_rows else {}


def _repeat(values: Any, copies: int) -> Any:
    return torch.cat([values] * copies) if torch.is_tensor(values) else values * copies
