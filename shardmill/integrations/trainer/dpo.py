"""`DPOTrainer`, for TRL, and the form in which it takes a batch of preferences."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import trl

from shardmill.errors import UsageError
from shardmill.format.columns import ATTENTION_MASK, CHOSEN, INPUT_IDS, LOSS_MASK, REJECTED
from shardmill.integrations.trainer.inputs import Batch, Inputs, Width
from shardmill.integrations.trainer.train_loader import TrainLoader
from shardmill.integrations.trainer.trl_base import StreamingTrlTrainer, longest_record_at_least
from shardmill.reader.dataset import dataset_of
from shardmill.reader.io.catalog import Catalog

_COMPLETION_MASK = "completion_mask"
_SIDES = (CHOSEN, REJECTED)


class DPOTrainer(StreamingTrlTrainer, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer`, whose datasets may also be the URL of preferences, a Dataset, a Mix or a StreamDataset."""

    def _arguments_for_base_class(self, arguments: dict[str, Any], streamed: dict[str, Any]) -> dict[str, Any]:
        if streamed:
            _refuse_precomputing(arguments.get("args"))
        return super()._arguments_for_base_class(arguments, streamed)

    def _inputs_for(self, catalogs: list[Catalog]) -> Inputs:
        _refuse_precomputing(self.args)
        if self._given_collator:
            raise UsageError("a data_collator would lose the loss masks. Leave it out: the batches come padded.")
        return PreferenceInputs(catalogs, self._width())

    def _check_options(self, loader: TrainLoader) -> None:
        catalogs = loader.inputs.catalogs
        self._check_max_length(catalogs, longest_record_at_least(catalogs) // len(_SIDES))


class PreferenceInputs:
    """The `Inputs` of DPO: all chosen sequences and then all rejected ones, with a mask of their completions."""

    needs_equal_batches = True  # TRL gathers a reward for each pair.

    def __init__(self, catalogs: list[Catalog], width: Width) -> None:
        for catalog in catalogs:
            if CHOSEN + INPUT_IDS not in catalog.other_ids:
                raise UsageError(
                    f"{catalog.root} has no preferences. Build it with --chosen-column and --rejected-column, and "
                    "with --prompt-column if the prompts have a column of their own."
                )
        self.catalogs = catalogs
        self._width = width
        self._pads = {INPUT_IDS: catalogs[0].pad_id, ATTENTION_MASK: 0, _COMPLETION_MASK: 0}
        decode = dataset_of(catalogs[0]).decode
        self._is_white_space = cache(lambda token: decode([token]).isspace())

    def columns(self, seq_len: int | None, *, only_used: bool) -> list[str]:
        return [side + name for side in _SIDES for name in (INPUT_IDS, ATTENTION_MASK, LOSS_MASK)]

    def completed(self, chosen: Sequence[str], seq_len: int | None) -> list[str]:
        return list(dict.fromkeys([*chosen, *self.columns(seq_len, only_used=True)]))

    def prepare(self, batch: Batch) -> Batch:
        stacked = {}
        for name, pad in self._pads.items():
            stored_name = LOSS_MASK if name == _COMPLETION_MASK else name
            rows = [row.long() for side in _SIDES for row in batch[side + stored_name]]
            stacked[name] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad)
        for ids, is_real, mask in zip(*stacked.values(), strict=True):
            self._take_in_line_end(ids[: is_real.sum()].tolist(), mask)
        return self._width.fit(stacked, self._pads)

    def weight(self, batch: Batch) -> int:
        return len(batch[INPUT_IDS]) // len(_SIDES)

    def _take_in_line_end(self, ids: list[int], mask: Any) -> None:
        """Add to a row's mask any white space that a template writes after the last stop token, as TRL has it."""
        start = len(ids)
        while start > 0 and not mask[start - 1] and self._is_white_space(ids[start - 1]):
            start -= 1
        if start > 0 and mask[start - 1]:
            mask[start : len(ids)] = 1


def _refuse_precomputing(args: Any) -> None:
    if getattr(args, "precompute_ref_log_probs", False):
        raise UsageError(
            "precompute_ref_log_probs adds a column to a dataset in memory, and a stream has none. Leave it out, and "
            "the reference model runs on each batch."
        )
