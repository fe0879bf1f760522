"""Take the tokens of a source that is a tokenized dataset. A packed row becomes its documents again."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, offsets, running_total, to_numpy
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.manifest import StoredColumn
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.pipeline.stages.encode import Encode
from shardmill.records.batch import Records
from shardmill.records.tokens import Tokens
from shardmill.sources.columns import ColumnRequest

_TYPES = {INPUT_IDS: pa.list_(pa.int32()), LOSS_MASK: pa.list_(pa.bool_()), DOC_LENGTHS: pa.list_(pa.int32())}


class Tokenized(StreamingStage):
    """It takes the place of `Encode`, and gives the same columns."""

    def applies(self) -> bool:
        return bool(self.recipe.tokenized)

    def needs(self) -> list[ColumnRequest]:
        # Of several datasets, only some may have a mask, or be packed.
        return [
            ColumnRequest(name, flag="", type=_TYPES[name], need="file" if is_in_every_source else "none")
            for name, is_in_every_source in self.recipe.tokenized.items()
        ]

    def adds(self) -> list[StoredColumn]:
        return Encode(self.recipe).adds()

    def key(self) -> dict[str, Any]:
        return Encode(self.recipe).key() | {"tokenized": True}

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        assert self.recipe.tokenizer
        vocab_size = self.recipe.tokenizer.info.vocab_size
        for records in batches:
            records = account.reject(records, _find_faults(records, vocab_size))
            ids, edges = _flatten(records.inputs[INPUT_IDS])
            mask = _flat_mask(records.inputs.get(LOSS_MASK), edges)
            doc_lengths = records.inputs.get(DOC_LENGTHS)
            others = {name: values for name, values in records.inputs.items() if name not in _TYPES}
            records = replace(records, inputs=others)
            if doc_lengths is not None and doc_lengths.null_count < len(doc_lengths):
                lengths, row_edges = _flatten(doc_lengths)
                account.added += len(lengths) - len(records)
                records = records[np.repeat(np.arange(len(records)), np.diff(row_edges))]
                edges = running_total(lengths)
            yield replace(records, tokens=Tokens(ids, edges, mask))


def _flatten(lists: pa.Array) -> tuple[Array, Array]:
    """Return the lists' values end to end, and the edges between the lists. A null is an empty list."""
    lengths = np.where(to_numpy(lists.is_valid()), np.diff(offsets(lists)), 0)
    return to_numpy(lists.flatten()), running_total(lengths)


def _flat_mask(masks: pa.Array | None, edges: Array) -> Array | None:
    """Return the mask of every token. A row that has none is a plain text, and all of it is trained on."""
    if masks is None:
        return None
    mask = np.ones(edges[-1], np.bool_)
    is_given = np.repeat(to_numpy(masks.is_valid()), np.diff(edges))
    mask[is_given] = to_numpy(masks.flatten())
    return mask


def _find_faults(records: Records, vocab_size: int) -> dict[int, str]:
    """Return the reason for each row that can't be used. A transform may have changed the columns in any way."""
    ids, id_edges = _flatten(records.inputs[INPUT_IDS])
    reasons: dict[int, str] = {}
    token_columns = {name: lists for name, lists in records.inputs.items() if name in _TYPES}
    for name, lists in token_columns.items():
        values, edges = _flatten(lists)
        if lists.flatten().null_count:
            for row in _rows_with(to_numpy(lists.flatten().is_null()), edges):
                reasons[row] = f"{name} holds a null"
        if lists.null_count == len(lists):  # This source lacks the column.
            continue
        tokens_covered = np.diff(running_total(values)[edges] if name == DOC_LENGTHS else edges)
        for row in np.flatnonzero(tokens_covered != np.diff(id_edges)).tolist():
            reasons[row] = f"{name} doesn't match input_ids"
    # As an unsigned number, a negative id is too large as well.
    for row in _rows_with(ids.view(np.uint32) >= vocab_size, id_edges):
        reasons[row] = "input_ids holds an id that the tokenizer lacks"
    return reasons


def _rows_with(is_marked: Array, edges: Array) -> list[int]:
    """Return the row of each marked value, for values that are given end to end."""
    rows: list[int] = (np.searchsorted(edges, np.flatnonzero(is_marked), side="right") - 1).tolist()
    return rows
