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
from shardmill.reader.batch.plan import IGNORED_LABEL
from shardmill.reader.dataset import dataset_of
from shardmill.reader.io.catalog import Catalog

_CLASS = "label"  # transformers' own collators pass this column as `labels`
_SAME_TOKENS = 0.9

Batch = dict[str, Any]


class Inputs:
    def __init__(self, model: Any, catalogs: list[Catalog], collator: Callable[..., Any] | None) -> None:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.catalogs, self._collator = catalogs, collator
        self._stored = [name for name in catalogs[0].columns if all(name in other.columns for other in catalogs)]
        self._accepted = {*inspect.signature(model.forward).parameters, _CLASS}
        has_labels = LABELS in self._stored and bool(catalogs[0].manifest and catalogs[0].manifest.tokenizer)
        self.is_causal = _CLASS not in self._stored and not has_labels
        if hasattr(model, "can_generate"):
            self.is_causal = model.can_generate() and not model.config.is_encoder_decoder
        if self.is_causal and has_labels:
            raise UsageError(
                f"the labels of {catalogs[0].root} are targets or classes, and this model predicts its own input. "
                "Use a model of that kind, or build with --prompt-column and --completion-column."
            )
        for catalog in catalogs:
            if catalog.other_ids and INPUT_IDS not in catalog.columns:
                raise UsageError(f"{catalog.root} is preference data. Use a StreamDataset in a loop with a DPO loss.")
            if collator and {LOSS_MASK, DOC_LENGTHS} & set(catalog.columns):
                raise UsageError(
                    f"a data_collator would lose the loss mask or the packed documents of {catalog.root}. Leave it "
                    "out: the batches come padded, and with labels."
                )

    def columns(self, seq_len: int | None, *, only_used: bool) -> list[str]:
        is_joined, is_ours = bool(seq_len or self.catalogs[0].pack), self.is_causal and not self._collator
        names = []
        if INPUT_IDS in self._stored:
            names = [INPUT_IDS, POSITION_IDS if is_joined and is_ours else ATTENTION_MASK, *[LABELS] * is_ours]
        kept = [name for name in self._stored if name not in (LOSS_MASK, DOC_LENGTHS) and not is_joined]
        if only_used:
            kept = [name for name in kept if name in self._accepted and not (name == _CLASS and self.is_causal)]
        return list(dict.fromkeys(names + kept))

    def prepare(self, batch: Batch) -> Batch:
        if self._collator:
            batch = dict(self._collator(_samples(batch)))
            if self.is_causal and batch.get(LABELS) is None:
                batch[LABELS] = batch[INPUT_IDS]
        elif _CLASS in batch and LABELS not in batch:
            if not torch.is_tensor(classes := batch.pop(_CLASS)):
                raise UsageError(f'"{_CLASS}" holds text, and a model needs numbers. Map them in a --transform.')
            batch[LABELS] = classes.float() if classes.is_floating_point() else classes.long()
        if LABELS in batch and ATTENTION_MASK in batch and self.is_causal:  # stored labels are padded with 0
            batch[LABELS] = batch[LABELS].masked_fill(batch[ATTENTION_MASK] == 0, IGNORED_LABEL)
        return batch

    def weight(self, batch: Batch) -> int:
        """What the batch's loss is the mean of: its trained tokens, or its samples."""
        labels = batch.get(LABELS)
        if labels is None or labels.ndim < 2 or labels.is_floating_point():
            return len(next(iter(batch.values())))
        return int((labels[:, int(self.is_causal) :] != IGNORED_LABEL).sum())


def check_tokenizer(tokenizer: Any, catalog: Catalog) -> None:
    """The trainer's may have tokens added or renamed, but most ids must mean what they did in the build."""
    if not (hasattr(tokenizer, "get_vocab") and catalog.manifest and (built := catalog.manifest.tokenizer)):
        return
    stored = dataset_of(catalog).tokenizer.get_vocab().items()
    if len(stored & tokenizer.get_vocab().items()) < _SAME_TOKENS * len(stored):
        raise UsageError(
            f"{catalog.root} was built with the tokenizer {built.name}, and the trainer has {tokenizer.name_or_path}, "
            "whose ids mean other tokens. Build it with the model's tokenizer, or pass that one as processing_class."
        )


def _samples(batch: Batch) -> list[Batch]:
    """As a collator expects them: lists, without padding."""
    columns = {name: values.tolist() if torch.is_tensor(values) else values for name, values in batch.items()}
    samples = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    for sample in samples if ATTENTION_MASK in batch else ():
        length = sum(sample[ATTENTION_MASK])
        sample |= {
            name: sample[name][:length] for name in (INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS) if name in sample
        }
    return samples
