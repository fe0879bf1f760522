"""Which of a dataset's arrays a model is given, and in what form."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from shardmill.errors import UsageError
from shardmill.format.columns import (
    ATTENTION_MASK,
    DOC_LENGTHS,
    INPUT_IDS,
    LABELS,
    LENGTHS,
    LOSS_MASK,
    POSITION_IDS,
    TOKEN_TYPE_IDS,
)
from shardmill.reader.batch.specs import stored_specs
from shardmill.reader.batch.targets import IGNORED_LABEL, document_lengths_column, has_stored_positions, loss_masks_in
from shardmill.reader.io.catalog import Catalog

_CLASS_COLUMNS = ("label", "label_ids")  # transformers' own collators pass these to the model as `labels`.
_BESIDE_THE_IDS = (INPUT_IDS, ATTENTION_MASK, POSITION_IDS, TOKEN_TYPE_IDS)

Batch = dict[str, Any]


class Inputs(Protocol):
    """What one trainer needs from some datasets. A loader asks its stream for `columns`, and `prepare`s each batch."""

    catalogs: list[Catalog]
    needs_equal_batches: bool  # Whether the trainer's step hangs unless all processes have as many samples.

    def columns(self, seq_len: int | None, *, only_used: bool) -> list[str]:
        """Return the arrays to ask a stream for. With `only_used`, those that the model doesn't take are left out."""

    def completed(self, chosen: Sequence[str], seq_len: int | None) -> list[str]:
        """Return the columns that a user has chosen, with any that the model needs for its loss to be right."""

    def prepare(self, batch: Batch) -> Batch:
        """Return a stream's batch as the trainer's step takes it."""

    def weight(self, batch: Batch) -> int:
        """Return how many values the loss of a prepared batch is the mean of."""


MakeInputs = Callable[[list[Catalog]], Inputs]


def choose_columns(
    inputs: Inputs, given: Mapping[str, Any], seq_len: int | None, *, only_used: bool
) -> list[str] | None:
    """Return the arrays to ask a stream for, or None for its default ones. `given` has a StreamDataset's arguments."""
    chosen = given.get("columns")
    if chosen:
        return inputs.completed([chosen] if isinstance(chosen, str) else chosen, seq_len)
    if not given.get("decode"):
        return inputs.columns(seq_len, only_used=only_used)
    every_column = inputs.columns(seq_len, only_used=False)  # The function may use any.
    return every_column if INPUT_IDS in every_column else None


@dataclass(frozen=True)
class Width:
    """What the arguments of TRL's trainers ask of the width of a batch of rows."""

    most: int | None = None
    multiple: int | None = None

    def fit(self, batch: Batch, pads: dict[str, int]) -> Batch:
        """Return the batch with the arrays that `pads` names cut and padded, as far as it has them."""
        width = min(batch[INPUT_IDS].shape[1], self.most or batch[INPUT_IDS].shape[1])
        padding = -width % (self.multiple or 1)
        fitted = {
            name: torch.nn.functional.pad(batch[name][:, :width], (0, padding), value=pad)
            for name, pad in pads.items()
            if name in batch
        }
        return batch | fitted


class ModelInputs:
    """The `Inputs` of a model that computes its own loss. Making one checks that it and the datasets suit each other.

    Args:
        model: The trainer's model.
        catalogs: The datasets that the batches are drawn from.
        collator: The `data_collator` that the user gave the trainer, if any.
        label_names: The trainer's `label_names`, which are kept whether or not the model takes them.
        width: How rows are cut and padded, if at all.
    """

    needs_equal_batches = False

    def __init__(
        self,
        model: Any,
        catalogs: list[Catalog],
        collator: Callable[..., Any] | None,
        label_names: Sequence[str],
        width: Width | None = None,
    ) -> None:
        if hasattr(model, "get_base_model"):  # PEFT's wrappers hide the arguments of the model's `forward`.
            model = model.get_base_model()
        first = catalogs[0]
        self.catalogs = catalogs
        self._collator = collator
        self._label_names = label_names
        self._width = width
        self._model_arguments = set(inspect.signature(model.forward).parameters)
        self._takes_positions = POSITION_IDS in self._model_arguments or hasattr(model, "config")

        specs = {catalog: stored_specs(catalog) for catalog in catalogs}
        self._stored = [name for name in first.columns if all(name in other.columns for other in catalogs)]
        self._lists = [name for name in self._stored if specs[first][name].is_list]
        self.has_loss_mask = any(loss_masks_in(each) for each in specs.values())
        self.is_packed = any(document_lengths_column(catalog, each) for catalog, each in specs.items())

        has_labels = LABELS in self._stored and first.tokenizer is not None
        if hasattr(model, "can_generate"):
            self.is_causal = model.can_generate() and not model.config.is_encoder_decoder
        else:  # Only the data can tell what a plain PyTorch module predicts.
            self.is_causal = not has_labels and not {*_CLASS_COLUMNS, *label_names} & {*self._stored} - {LABELS}
        # As in transformers, stored positions divide a row only for a causal model that is given no mask.
        if self.is_causal and not collator and not any(ATTENTION_MASK in each for each in specs.values()):
            self.is_packed |= any(has_stored_positions(catalog, each) for catalog, each in specs.items())
        if self.is_causal and has_labels:
            raise UsageError(
                f"the labels of {first.root} are targets or classes, and this model predicts its own input. "
                "Use a model of that kind, or build with --prompt-column and --completion-column."
            )
        if first.other_ids and INPUT_IDS not in first.columns:
            raise UsageError(f"{first.root} is preference data. Use shardmill.transformers.DPOTrainer.")
        if collator and (self.has_loss_mask or self.is_packed):
            masked = next(catalog for catalog, each in specs.items() if loss_masks_in(each) or self.is_packed)
            raise UsageError(
                f"a data_collator would lose the loss mask or the packed documents of {masked.root}. Leave it "
                "out: the batches come padded, and with labels."
            )

    def columns(self, seq_len: int | None, *, only_used: bool) -> list[str]:
        is_joined = bool(seq_len) or self.is_packed
        stream_makes_labels = self.is_causal and not self._collator
        names = []
        if INPUT_IDS in self._stored:
            names.append(INPUT_IDS)
            names.append(POSITION_IDS if is_joined and stream_makes_labels else ATTENTION_MASK)
            if stream_makes_labels or (is_joined and LABELS in self._lists):
                names.append(LABELS)
        if is_joined:
            # A sample has several documents, so no document's own columns belong to it. The stream says so.
            return names + [name for name in self._label_names if name in self._stored and name not in names]
        for name in self._stored:
            if name in names or name in (LOSS_MASK, DOC_LENGTHS):
                continue
            if not only_used or self._is_used(name):
                names.append(name)
        if self._collator:
            names += [name + LENGTHS for name in names if name in self._lists and name + LENGTHS not in self._stored]
        return names

    def completed(self, chosen: Sequence[str], seq_len: int | None) -> list[str]:
        names = list(chosen)
        if not self.is_causal or self._collator or INPUT_IDS not in names:
            return names
        names.append(LABELS)
        if not seq_len and not self.is_packed:
            if ATTENTION_MASK in self._model_arguments:
                names.append(ATTENTION_MASK)
        elif POSITION_IDS in names:  # Given a mask too, the model would not look at where they restart.
            names = [name for name in names if name != ATTENTION_MASK]
        elif ATTENTION_MASK not in names and self._takes_positions:
            names.append(POSITION_IDS)
        return list(dict.fromkeys(names))

    def prepare(self, batch: Batch) -> Batch:
        lengths = {}
        for name in self._lists:
            if name + LENGTHS in batch and name + LENGTHS not in (*self._stored, *self._model_arguments):
                lengths[name] = batch.pop(name + LENGTHS)
        if self._collator:
            return self._collate(self._fitted(batch), lengths)

        for name in dict.fromkeys((*_CLASS_COLUMNS, LABELS, *self._label_names)):
            if name in batch:
                batch[name] = _as_labels(name, batch[name], lengths.get(name))
        for name in _CLASS_COLUMNS:
            if name in batch and LABELS not in batch and name not in self._label_names:
                batch[LABELS] = batch.pop(name)
        return self._fitted(batch)

    def weight(self, batch: Batch) -> int:
        """Return the batch's trained tokens, or else its samples."""
        labels = batch.get(LABELS)
        if labels is None or labels.ndim < 2 or labels.is_floating_point():
            any_array = next(iter(batch.values()))
            return len(any_array)
        if self.is_causal:
            labels = labels[:, 1:]  # Nothing predicts the first token of a row.
        return int((labels != IGNORED_LABEL).sum())

    def _is_used(self, column: str) -> bool:
        if column in self._label_names:
            return True
        if column in _CLASS_COLUMNS:
            return not self.is_causal
        return column in self._model_arguments

    def _fitted(self, batch: Batch) -> Batch:
        if self._width is None or ATTENTION_MASK not in batch:  # Joined documents have no mask to hide padding.
            return batch
        pads = dict.fromkeys(_BESIDE_THE_IDS, 0) | {INPUT_IDS: self.catalogs[0].pad_id, LABELS: IGNORED_LABEL}
        return self._width.fit(batch, pads)

    def _collate(self, batch: Batch, lengths: dict[str, Any]) -> Batch:
        """Give the user's collator what it expects: a dict for each sample, of lists without padding."""
        assert self._collator
        if ATTENTION_MASK in batch:
            ids_lengths = lengths.get(INPUT_IDS)
            if ids_lengths is None:  # The user has chosen the columns, or the documents are joined.
                ids_lengths = batch[ATTENTION_MASK].sum(1)
            lengths = {name: ids_lengths for name in _BESIDE_THE_IDS if name in batch} | lengths
        columns = {name: values.tolist() if torch.is_tensor(values) else values for name, values in batch.items()}
        for name, row_lengths in lengths.items():
            columns[name] = [row[:length] for row, length in zip(columns[name], row_lengths.tolist(), strict=True)]

        samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        batch = dict(self._collator(samples))
        if self.is_causal and batch.get(LABELS) is None:
            batch[LABELS] = batch[INPUT_IDS]
        if self.is_causal and ATTENTION_MASK in batch and batch[ATTENTION_MASK].shape == batch[LABELS].shape:
            batch[LABELS] = batch[LABELS].masked_fill(batch[ATTENTION_MASK] == 0, IGNORED_LABEL)
        return batch


def _as_labels(name: str, values: Any, lengths: Any) -> Any:
    """Return classes, tags or scores in the type that a loss takes. Lists of tags have `lengths`."""
    if not torch.is_tensor(values):
        if name in (*_CLASS_COLUMNS, LABELS):
            raise UsageError(f'"{name}" holds text, and a model needs numbers. Map them in a --transform.')
        return values
    values = values.float() if values.is_floating_point() else values.long()
    if lengths is None:
        return values
    return values.masked_fill(torch.arange(values.shape[1]) >= lengths[:, None], IGNORED_LABEL)
