"""Take the tokens of a source that is a tokenized dataset. A packed row becomes its documents again."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, offsets, running_total, to_numpy
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.manifest import StoredColumn
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.pipeline.stages.encode import Encode
from shardmill.records.batch import Records
from shardmill.records.tokens import Tokens
from shardmill.sources.columns import ColumnRequest

_TYPES = {INPUT_IDS: pa.list_(pa.int32()), LOSS_MASK: pa.list_(pa.bool_()), DOC_LENGTHS: pa.list_(pa.int32())}


class Tokenized(Stage):
    def applies(self) -> bool:
        return bool(self.recipe.tokenized)

    def needs(self) -> list[ColumnRequest]:
        # Of several datasets, only some may have a mask, or be packed.
        return [
            ColumnRequest(name, "", _TYPES[name], "file" if everywhere else "none")
            for name, everywhere in self.recipe.tokenized
        ]

    def adds(self) -> list[StoredColumn]:
        return Encode(self.recipe).adds()

    def key(self) -> dict[str, Any]:
        return Encode(self.recipe).key() | {"tokenized": True}

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        assert self.recipe.tokenizer
        for records in batches:
            records = account.reject(records, _faults(records, self.recipe.tokenizer.info.vocab_size))
            ids, edges = _flat(records.inputs[INPUT_IDS])
            mask = None
            if (masks := records.inputs.get(LOSS_MASK)) is not None:  # all of a plain text is trained on
                mask = np.ones(len(ids), np.bool_)
                mask[np.repeat(to_numpy(masks.is_valid()), np.diff(edges))] = _flat(masks)[0]
            records, packed = replace(records, inputs={}), records.inputs.get(DOC_LENGTHS)
            if packed is not None and packed.null_count < len(packed):
                lengths, rows = _flat(packed)
                account.added += len(lengths) - len(records)
                records, edges = records[np.repeat(np.arange(len(records)), np.diff(rows))], running_total(lengths)
            yield replace(records, tokens=Tokens(ids, edges, mask))


def _flat(lists: pa.Array) -> tuple[Array, Array]:
    """The values end to end, and where each list starts among them."""
    return to_numpy(lists.flatten()), running_total(np.diff(offsets(lists)) * to_numpy(lists.is_valid()))


def _faults(records: Records, vocab_size: int) -> dict[int, str]:
    """A transform may have changed the columns in any way."""
    ids, edges = _flat(records.inputs[INPUT_IDS])
    reasons: dict[int, str] = {}
    for name, lists in records.inputs.items():
        values, starts = _flat(lists)
        nulls = np.flatnonzero(to_numpy(lists.flatten().is_null()) if lists.flatten().null_count else [])
        reasons |= dict.fromkeys((np.searchsorted(starts, nulls, "right") - 1).tolist(), f"{name} holds a null")
        lengths = np.diff(running_total(values)[starts] if name == DOC_LENGTHS else starts)
        is_given = to_numpy(lists.is_valid()) | (lists.null_count < len(lists))
        reasons |= dict.fromkeys(
            np.flatnonzero(is_given & (lengths != np.diff(edges))).tolist(), f"{name} doesn't match input_ids"
        )
    foreign = np.searchsorted(edges, np.flatnonzero(ids.view(np.uint32) >= vocab_size), "right") - 1
    return reasons | dict.fromkeys(foreign.tolist(), "input_ids holds an id that the tokenizer lacks")
