"""Tokenize each record's texts or conversations."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.chat.preference import SIDES
from shardmill.common.text import MIB
from shardmill.format.arrays import Array, row_bytes, to_numpy
from shardmill.format.columns import INPUT_IDS, LABELS, REJECTED
from shardmill.format.manifest import StoredColumn
from shardmill.format.receipt import Counts
from shardmill.options.budget import Budget, tokenizer_memory
from shardmill.options.shape import ColumnRole
from shardmill.pipeline.long_documents import check_room
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import PAIR, Records, Values, as_list
from shardmill.records.tokens import NO_WRAPPING, Tokens, Wrapping
from shardmill.sources.columns import ColumnRequest
from shardmill.tokenizer.encoder import Encoder, borrow_engines
from shardmill.tokenizer.masked import Masked, MaskedEncoder
from shardmill.tokenizer.resolve import TokenizerSpec

_ALWAYS_FITS = MIB // 2
"""A document of up to this size is tokenized without asking the budget."""

Inputs = dict[ColumnRole, Values]


class Encode(StreamingStage):
    """The stage that gives each record its tokens, and its loss mask if the shape has one."""

    packages = ("tokenizers",)

    def applies(self) -> bool:
        return self.recipe.tokenizer is not None and not self.recipe.tokenized

    def needs(self) -> list[ColumnRequest]:
        return list(self.recipe.shape_columns.values())

    def adds(self) -> list[StoredColumn]:
        shape = self.recipe.shape
        columns = [StoredColumn(name, "list<int32>", ids=name != INPUT_IDS) for name in shape.id_columns]
        if self.recipe.has_mask:
            columns += [StoredColumn(name, "list<bool>") for name in shape.mask_columns]
        return columns

    def key(self) -> dict[str, Any]:
        spec = self._spec
        key: dict[str, Any] = {"tokenizer": spec.info.definition.sha256, "prefix": spec.prefix, "suffix": spec.suffix}
        if spec.given_sha256:  # "tokenizer" tells whether the user changed tokenizers, which needs --replace.
            key |= {"tokenizer": spec.given_sha256, "with_listed_tokens": spec.info.definition.sha256}
        if spec.chat:
            key["chat_template"] = spec.chat
            usual_stops = (spec.chat.tokens.get("eos_token"),)
            if spec.style and spec.style.stops != usual_stops:
                key["stop_tokens"] = spec.style.stops
        return key

    def memory(self) -> int:
        return tokenizer_memory(self._spec.info.definition.size)

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        spec = self._spec
        columns = self.recipe.shape_columns
        is_one_text = len(columns) == 1 and not self.recipe.shape.has_loss_mask
        wrapping = Wrapping(spec.prefix, spec.suffix) if is_one_text else NO_WRAPPING  # The others add their own.
        with borrow_engines(spec, partial(context.read_asset, spec.info.definition)) as engines:
            encoder = Encoder(engines, context.budget, fast=context.fast and spec.why_slow is None, wrapping=wrapping)
            masked = MaskedEncoder(encoder, spec, self.recipe.encode) if self.recipe.shape.has_loss_mask else None
            for records in batches:
                inputs = {role: records.inputs[column.name] for role, column in columns.items()}
                _check_fits(records, list(inputs.values()), encoder, context.budget)
                if masked:
                    yield _encode_with_masks(records, inputs, masked, account, context.ledger.tallies)
                elif len(inputs) > 1:
                    yield _encode_two_texts(records, inputs, encoder, spec, account)
                else:
                    yield replace(records, tokens=encoder.encode(inputs[ColumnRole.TEXT]))

    @property
    def _spec(self) -> TokenizerSpec:
        assert self.recipe.tokenizer
        return self.recipe.tokenizer


def _encode_two_texts(
    records: Records, inputs: Inputs, encoder: Encoder, spec: TokenizerSpec, account: Account
) -> Records:
    """Encode a text with its target, or the two texts of a pair. A pair is joined later, by `Passages`."""
    reasons: dict[int, str] = {}
    encoded = []
    for role, texts in inputs.items():
        tokens = encoder.encode(texts.fill_null(""))
        encoded.append(tokens)
        # The texts of a pair may be empty, as a missing title is.
        is_missing = to_numpy(texts.is_null()) if spec.pair else _has_no_text(texts, tokens)
        for row in np.flatnonzero(is_missing).tolist():
            reasons[row] = f"{role.flag} has no text"
    first, second = encoded
    if spec.pair:
        records = replace(records, tokens=first, others={PAIR: second})
    else:
        labels = second.wrapped(spec.prefix, spec.suffix)
        records = replace(records, tokens=first.wrapped(spec.prefix, spec.suffix), others={LABELS: labels})
    return account.reject(records, reasons)


def _has_no_text(texts: pa.Array, tokens: Tokens) -> Array:
    is_space = to_numpy(pc.utf8_is_space(texts.fill_null("")))
    has_no_text: Array = to_numpy(texts.is_null()) | is_space | (tokens.lengths == 0)
    return has_no_text


def _encode_with_masks(
    records: Records, inputs: Inputs, masked: MaskedEncoder, account: Account, tallies: Counts
) -> Records:
    """Encode conversations or completions. A preference record is encoded twice, once with each answer."""
    is_preference = ColumnRole.CHOSEN in inputs
    sides = SIDES if is_preference else [None]
    results = [masked.encode(_as_dicts(inputs, records), side) for side in sides]

    reasons: dict[int, str] = {}
    without_reasoning: set[int] = set()
    with_losses: set[int] = set()
    for result in results:
        reasons = result.reasons | reasons  # The first side's reason is the one to show.
        without_reasoning.update(result.without_reasoning)
        with_losses.update(result.with_losses)

    # A record that is neither bad nor has tokens is one with nothing to train on.
    is_skipped = np.logical_or.reduce([result.tokens.lengths == 0 for result in results])
    equal_rows = _rows_with_equal_sides(*results) if is_preference else []
    is_skipped[equal_rows] = True
    is_skipped[list(reasons)] = False
    skipped = set(np.flatnonzero(is_skipped).tolist())
    tallies.equal_sides += len(equal_rows)
    tallies.nothing_to_train += len(skipped) - len(equal_rows)
    tallies.without_reasoning += len(without_reasoning - reasons.keys() - skipped)
    tallies.with_losses += len(with_losses - reasons.keys() - skipped)

    others = {REJECTED + INPUT_IDS: results[1].tokens} if is_preference else {}
    records = account.reject(replace(records, tokens=results[0].tokens, others=others), reasons)
    return account.skip(records, np.delete(is_skipped, list(reasons)))


def _rows_with_equal_sides(chosen: Masked, rejected: Masked) -> list[int]:
    """Return the records whose sides are written alike, and those whose sides differ in nothing that has tokens."""
    lengths = chosen.tokens.lengths
    may_be_equal = np.flatnonzero((lengths == rejected.tokens.lengths) & (lengths > 0)).tolist()
    same_ids = [
        row for row in may_be_equal if np.array_equal(chosen.tokens.document(row), rejected.tokens.document(row))
    ]
    return chosen.with_equal_sides + same_ids


def _as_dicts(inputs: Inputs, records: Records) -> Iterator[dict[str, Any]]:
    columns = map(as_list, inputs.values())
    for file, *values in zip(records.origins.files, *columns, strict=True):
        yield dict(zip(inputs, values, strict=True), has_structs=file.has_structs)


def _check_fits(records: Records, columns: list[Values], encoder: Encoder, budget: Budget) -> None:
    # A conversation has no text until it is rendered, so the size of its record stands in.
    are_conversations = isinstance(columns[0], list)
    sizes = records.origins.sizes if are_conversations else np.sum([row_bytes(texts) for texts in columns], axis=0)
    for row in np.flatnonzero(sizes > _ALWAYS_FITS).tolist():
        if are_conversations:
            memory = sizes[row] * encoder.memory_per_byte
        else:
            memory = sum(encoder.memory_for(texts[row : row + 1]) for texts in columns)
        check_room(budget, records.origins, row, size=sizes[row], memory=memory, purpose="tokenize")
