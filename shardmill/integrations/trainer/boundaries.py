"""Keep the documents of a packed or joined row from attending to each other.

Models differ in how they must be told where a document ends, and one that wasn't told trains on without a word. So
each way of telling it is tried on the model itself, with a few tiny inputs.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

from shardmill.errors import UsageError
from shardmill.format.columns import INPUT_IDS, POSITION_IDS
from shardmill.integrations.trainer.inputs import Batch

# It takes a batch whose `position_ids` restart at each document, and returns the model's arguments.
BatchFormat = Callable[[Batch], Batch]

_PROBE_ROWS = 2
_PROBE_ROW_LENGTH = 16
_HALF_ROW = _PROBE_ROW_LENGTH // 2
# A boundary must cut one document's influence on the next by this factor. It may not fall to exactly 0, since
# rounding in a mixture of experts depends on the rest of the batch.
_LEAST_REDUCTION = 10


def as_rows(batch: Batch) -> Batch:
    """Return the batch for a model that finds the boundaries from where the positions restart."""
    return batch | {"use_cache": False}  # With a cache, transformers doesn't look at where they restart.


def as_one_row(batch: Batch) -> Batch:
    """Return the batch as one long row with explicit boundaries, which flash attention and recurrent layers need."""
    batch_shape = batch[INPUT_IDS].shape
    row = {}
    for name, value in batch.items():
        has_value_per_token = getattr(value, "shape", None) == batch_shape
        row[name] = value.reshape(1, -1) if has_value_per_token else value

    starts_document = batch[POSITION_IDS].flatten() == 0
    is_edge = torch.cat([starts_document, starts_document.new_ones(1)])  # The last document's end is an edge too.
    edges = is_edge.nonzero().flatten().int()
    longest = int(edges.diff().max())
    document_of_token = starts_document.cumsum(0) - 1
    return as_rows(row) | {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": document_of_token.int().unsqueeze(0),
    }


def choose_batch_format(model: Any, device: Any) -> BatchFormat:
    """Return the first format in which this model keeps documents apart. Raise if there is none."""
    # DataParallel would give each replica one row of the probe, and flash attention heeds position_ids in a single row.
    # It would also cut up the one row's boundaries, as if they were a batch.
    is_scattered = isinstance(model, torch.nn.DataParallel)
    if is_scattered:
        model = model.module
    was_training = model.training
    model.eval()
    try:
        for batch_format in (as_rows, as_one_row):
            with suppress(TypeError), torch.no_grad():  # The model may not take this format's arguments.
                across_boundary = _influence(model, batch_format, device, document_length=_HALF_ROW)
                within_document = _influence(model, batch_format, device, document_length=_PROBE_ROW_LENGTH)
                if across_boundary <= within_document / _LEAST_REDUCTION:
                    return _refuse_one_row() if is_scattered and batch_format is as_one_row else batch_format
    finally:
        model.train(was_training)
    raise UsageError(
        "this model ignores where the documents of a row end, so they would attend to each other. Train it on "
        "rows that aren't packed or joined. To accept it, pass "
        'StreamDataset(..., columns=["input_ids", "attention_mask", "labels"]).'
    )


def _refuse_one_row() -> NoReturn:
    raise UsageError(
        "this model keeps documents apart only if a batch is one long row, which nn.DataParallel can't share out among "
        "GPUs. Start a process for each GPU with torchrun, or use one GPU."
    )


def _influence(model: Any, batch_format: BatchFormat, device: Any, *, document_length: int) -> float:
    """Return how far the logits of each row's second half move when the tokens of its first half are changed."""
    offsets = torch.arange(_PROBE_ROWS * _PROBE_ROW_LENGTH, device=device).view(_PROBE_ROWS, -1)
    positions = offsets % document_length
    ids = offsets % 11 + 1  # Any varied ids will do, if they are small enough for every vocabulary.
    changed_ids = ids.clone()
    changed_ids[:, :_HALF_ROW] += 13

    def second_half_logits(input_ids: Any) -> Any:
        output = model(**batch_format({INPUT_IDS: input_ids, POSITION_IDS: positions}))
        logits = output["logits"].reshape(_PROBE_ROWS, _PROBE_ROW_LENGTH, -1)
        return logits[:, _HALF_ROW:].float()

    change = second_half_logits(ids) - second_half_logits(changed_ids)
    return float(change.abs().mean())
