"""The loader from which a Hugging Face trainer takes its batches for evaluation and prediction."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import gather, recursively_apply

from shardmill.format.columns import ATTENTION_MASK, SAMPLE_MASK
from shardmill.format.manifest import read_manifest
from shardmill.integrations.torch import StreamDataset, source_of
from shardmill.integrations.trainer.inputs import Batch, MakeInputs
from shardmill.integrations.trainer.sources import check_agreement, given_options, mix_of, rank_options, trainer_rank
from shardmill.reader.dataset import Dataset, dataset_of
from shardmill.reader.mix import Mix, as_mix, catalogs_of
from shardmill.storage import Location


class EvalLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """A loader that gives each sample of each dataset once, in stored order.

    A stream fills up its last global batch, so that every process gets as many batches. This loader takes that
    filling out again, both from the batches and from the results that are gathered.

    Args:
        source: The dataset to evaluate. A URL means its validation split, or its train split if it has none.
        args: The trainer's `TrainingArguments`.
        seq_len: The length of the training sequences, if documents are joined. A StreamDataset keeps its own.
        make_inputs: Returns the `ModelInputs` for the datasets.
    """

    def __init__(self, source: Any, args: Any, *, seq_len: int | None, make_inputs: MakeInputs) -> None:
        catalogs = catalogs_of(_data_to_evaluate(source))
        given = given_options(source)
        self._batch_size: int = args.eval_batch_size
        self._global_batch_size: int = args.eval_batch_size * args.world_size
        batching = {"batch_size": self._batch_size, "global_batch_size": self._global_batch_size}
        check_agreement(given, required=batching | trainer_rank(args))

        if isinstance(source, StreamDataset):
            seq_len = given["seq_len"]
        elif catalogs[0].pack:
            seq_len = None
        self.inputs = make_inputs(catalogs)
        options = given | batching | rank_options(args)
        options |= {"seq_len": seq_len, "epochs": 1, "shuffle": False, "drop_last": False}
        if not options.get("columns"):
            options["columns"] = self.inputs.columns(seq_len, only_used=args.remove_unused_columns)
        self._streams = [StreamDataset(dataset_of(catalog), **options) for catalog in catalogs]

        self.dataset = range(sum(_num_samples(stream) for stream in self._streams))  # The Trainer counts samples by it.
        self.gradient_state = GradientState()  # The mixin tells Accelerate through this which loader is running.
        self.weight = 0  # How many values the loss of this process's latest batch is the mean of.
        self._real_samples = 0  # How many samples of the latest global batch are not filling.

    def __len__(self) -> int:
        return sum(len(stream) for stream in self._streams)

    def __iter__(self) -> Iterator[Batch]:
        self.begin()
        try:
            for stream in self._streams:
                yield from self._batches_of(stream)
        finally:
            self.end()

    def gather(self, values: Any) -> Any:
        """Return the values of the latest global batch's real samples, from all processes."""
        return recursively_apply(self._gather_tensor, values)

    def _gather_tensor(self, tensor: Any) -> Any:
        # Every process must send as many rows. The real samples come first in a global batch.
        missing_rows = max(self._batch_size - len(tensor), 0)
        filling = tensor.new_zeros((missing_rows, *tensor.shape[1:]))
        gathered = gather(torch.cat([tensor, filling]))
        return gathered[: self._real_samples]

    def _batches_of(self, stream: StreamDataset) -> Iterator[Batch]:
        is_last_stream = stream is self._streams[-1]
        last_step = len(stream) - 1
        samples_left = _num_samples(stream)
        stream.set_epoch(0)
        for step, batch in enumerate(stream):
            self._real_samples = min(samples_left, self._global_batch_size)
            samples_left -= self._real_samples
            self.end_of_dataloader = is_last_stream and step == last_step
            yield self._without_filling(batch)

    def _without_filling(self, batch: Batch) -> Batch:
        """Return the batch's real samples, ready for the model, and note its weight.

        A batch that is all filling keeps one sample. The model must run all the same, as the others wait for it.
        """
        real_rows = int(batch.pop(SAMPLE_MASK).sum())
        batch = {name: values[: max(real_rows, 1)] for name, values in batch.items()}
        if real_rows == 0 and ATTENTION_MASK in batch:
            batch[ATTENTION_MASK] = torch.ones_like(batch[ATTENTION_MASK])
        batch = self.inputs.prepare(batch)
        self.weight = self.inputs.weight(batch) if real_rows else 0
        return batch


def _data_to_evaluate(source: Any) -> Mix:
    if isinstance(source, Dataset | Mix | StreamDataset):
        return mix_of(source)
    splits = read_manifest(Location(source)).splits
    return as_mix(Dataset(source, "validation" if "validation" in splits else "train"))


def _num_samples(stream: StreamDataset) -> int:
    return source_of(stream).shared.core.num_samples
