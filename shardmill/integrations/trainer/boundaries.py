"""Keep the documents of a row from attending to each other.

Models differ in how they must be told, and one that wasn't told trains on without a word. So this asks the model.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from shardmill.errors import UsageError
from shardmill.format.columns import INPUT_IDS, POSITION_IDS
from shardmill.integrations.trainer.inputs import Batch

Layout = Callable[[Batch], Batch]
_HALF = 8


def as_rows(batch: Batch) -> Batch:
    return batch | {"use_cache": False}  # with a cache, transformers doesn't look at where positions restart


def as_one_row(batch: Batch) -> Batch:
    """As flash attention and recurrent layers need it."""
    shape, is_first = batch[INPUT_IDS].shape, batch[POSITION_IDS].flatten() == 0
    edges = torch.cat([is_first, is_first.new_ones(1)]).nonzero().flatten().int()
    longest = int(edges.diff().max())
    row = {name: v.reshape(1, -1) if getattr(v, "shape", None) == shape else v for name, v in batch.items()}
    row |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
    return as_rows(row) | {"seq_idx": (is_first.cumsum(0) - 1).int()[None]}


def choose_layout(model: Any, device: Any) -> Layout:
    was_training = model.training
    model.eval()
    try:
        for layout in (as_rows, as_one_row):
            with suppress(TypeError), torch.no_grad():
                # Not exactly 0, since rounding in a mixture of experts depends on the rest of the batch.
                if _influence(model, layout, _HALF, device) <= _influence(model, layout, 2 * _HALF, device) / 10:
                    return layout
    finally:
        model.train(was_training)
    raise UsageError(
        "this model ignores where the documents of a row end, so they would attend to each other. Train it on "
        'rows that aren\'t packed or joined. To accept it, pass StreamDataset(..., columns=["input_ids", "labels"]).'
    )


def _influence(model: Any, layout: Layout, document: int, device: Any) -> float:
    """How far the logits of each row's second half move with its first half, for documents of this length."""
    places = torch.arange(4 * _HALF, device=device).view(2, -1)
    ids, logits = places % 11 + 1, []
    for shift in (0, 13):
        batch = {INPUT_IDS: ids + shift * (places % (2 * _HALF) < _HALF), POSITION_IDS: places % document}
        logits.append(model(**layout(batch))["logits"].reshape(2, 2 * _HALF, -1)[:, _HALF:].float())
    return float((logits[0] - logits[1]).abs().mean())
