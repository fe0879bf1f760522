"""Which of a dataset's arrays a model is given, and in what form."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from shardmill.errors import UsageError
from shardmill.format.columns import (
    ATTENTION_MASK,
    DOC_LENGTHS,
    INPUT_IDS,
    LABELS,
    LOSS_MASK,
    POSITION_IDS,
    TOKEN_TYPE_IDS,
)
from shardmill.reader.batch.targets import IGNORED_LABEL
from shardmill.reader.dataset import dataset_of
from shardmill.reader.io.catalog import Catalog

_CLASS_COLUMN = "label"  # transformers' own collators pass this column to the model as `labels`.
_PADDED_COLUMNS = (INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS)
_LEAST_SHARE_OF_SAME_TOKENS = 0.9

Batch = dict[str, Any]


class ModelInputs:
    """The arrays that one model needs from some datasets. Making one checks that the two suit each other.

    A loader asks its stream for `columns`, and passes each batch through `prepare`.

    Args:
        model: The trainer's model.
        catalogs: The datasets that the batches are drawn from.
        collator: The `data_collator` that the user gave the trainer, if any.
    """

    def __init__(self, model: Any, catalogs: list[Catalog], collator: Callable[..., Any] | None) -> None:
        if hasattr(model, "get_base_model"):  # PEFT's wrappers hide the arguments of the model's `forward`.
            model = model.get_base_model()
        first = catalogs[0]
        self.catalogs = catalogs
        self._collator = collator
        self._stored = [name for name in first.columns if all(name in other.columns for other in catalogs)]
        self._model_arguments = set(inspect.signature(model.forward).parameters)

        has_labels = LABELS in self._stored and bool(first.manifest and first.manifest.tokenizer)
        if hasattr(model, "can_generate"):
            self.is_causal = model.can_generate() and not model.config.is_encoder_decoder
        else:  # Only the data can tell what a plain PyTorch module predicts.
            self.is_causal = _CLASS_COLUMN not in self._stored and not has_labels
        if self.is_causal and has_labels:
            raise UsageError(
                f"the labels of {first.root} are targets or classes, and this model predicts its own input. "
                "Use a model of that kind, or build with --prompt-column and --completion-column."
            )
        for catalog in catalogs:
            _check_trainable(catalog, has_collator=bool(collator))

    def columns(self, seq_len: int | None, *, only_used: bool) -> list[str]:
        """Return the arrays to ask a stream for. With `only_used`, those that the model doesn't take are left out."""
        is_joined = bool(seq_len or self.catalogs[0].pack)
        stream_makes_labels = self.is_causal and not self._collator
        names = []
        if INPUT_IDS in self._stored:
            names.append(INPUT_IDS)
            names.append(POSITION_IDS if is_joined and stream_makes_labels else ATTENTION_MASK)
            if stream_makes_labels:
                names.append(LABELS)
        if is_joined:  # A sample has several documents, so no document's own columns belong to it.
            return names
        for name in self._stored:
            if name in names or name in (LOSS_MASK, DOC_LENGTHS):
                continue
            if not only_used or self._is_used(name):
                names.append(name)
        return names

    def prepare(self, batch: Batch) -> Batch:
        """Return a stream's batch as the model takes it, with its `labels`."""
        if self._collator:
            batch = dict(self._collator(_unpadded_samples(batch)))
            if self.is_causal and batch.get(LABELS) is None:
                batch[LABELS] = batch[INPUT_IDS]
        elif _CLASS_COLUMN in batch and LABELS not in batch:
            batch[LABELS] = _as_labels(batch.pop(_CLASS_COLUMN))
        if self.is_causal and LABELS in batch and ATTENTION_MASK in batch:  # Stored labels are padded with 0.
            batch[LABELS] = batch[LABELS].masked_fill(batch[ATTENTION_MASK] == 0, IGNORED_LABEL)
        return batch

    def weight(self, batch: Batch) -> int:
        """Return how many values the batch's loss is the mean of: its trained tokens, or else its samples."""
        labels = batch.get(LABELS)
        if labels is None or labels.ndim < 2 or labels.is_floating_point():
            any_array = next(iter(batch.values()))
            return len(any_array)
        if self.is_causal:
            labels = labels[:, 1:]  # Nothing predicts the first token of a row.
        return int((labels != IGNORED_LABEL).sum())

    def _is_used(self, column: str) -> bool:
        if column == _CLASS_COLUMN:
            return not self.is_causal
        return column in self._model_arguments


MakeInputs = Callable[[list[Catalog]], ModelInputs]


def check_tokenizer(tokenizer: Any, catalog: Catalog) -> None:
    """Raise unless most ids mean to the trainer's tokenizer what they meant in the build.

    A few may differ, since users add and rename tokens.
    """
    built_with = catalog.manifest.tokenizer if catalog.manifest else None
    if not built_with or not hasattr(tokenizer, "get_vocab"):
        return
    stored_tokens = dataset_of(catalog).tokenizer.get_vocab().items()
    same_tokens = stored_tokens & tokenizer.get_vocab().items()
    if len(same_tokens) < _LEAST_SHARE_OF_SAME_TOKENS * len(stored_tokens):
        raise UsageError(
            f"{catalog.root} was built with the tokenizer {built_with.name}, and the trainer has "
            f"{tokenizer.name_or_path}, whose ids mean other tokens. Build it with the model's tokenizer, or pass that "
            "one as processing_class."
        )


def _check_trainable(catalog: Catalog, *, has_collator: bool) -> None:
    if catalog.other_ids and INPUT_IDS not in catalog.columns:
        raise UsageError(f"{catalog.root} is preference data. Use a StreamDataset in a loop with a DPO loss.")
    if has_collator and (LOSS_MASK in catalog.columns or DOC_LENGTHS in catalog.columns):
        raise UsageError(
            f"a data_collator would lose the loss mask or the packed documents of {catalog.root}. Leave it "
            "out: the batches come padded, and with labels."
        )


def _as_labels(classes: Any) -> Any:
    """Return a column of classes or scores in the type that a model's loss takes."""
    if not torch.is_tensor(classes):
        raise UsageError(f'"{_CLASS_COLUMN}" holds text, and a model needs numbers. Map them in a --transform.')
    return classes.float() if classes.is_floating_point() else classes.long()


def _unpadded_samples(batch: Batch) -> list[Batch]:
    """Return a batch as a collator expects it: a dict for each sample, of lists without padding."""
    columns = {name: values.tolist() if torch.is_tensor(values) else values for name, values in batch.items()}
    samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if ATTENTION_MASK not in batch:
        return samples
    for sample in samples:
        length = sum(sample[ATTENTION_MASK])
        for name in _PADDED_COLUMNS:
            if name in sample:
                sample[name] = sample[name][:length]
    return samples
