"""Tokenize each record's texts or conversations."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from shardmill.chat.preference import SIDES
from shardmill.common.text import MIB, format_size, size_flag
from shardmill.errors import TooLargeError
from shardmill.format.arrays import row_bytes, to_numpy
from shardmill.format.columns import CHOSEN, INPUT_IDS, LABELS, LOSS_MASK, REJECTED
from shardmill.format.manifest import StoredColumn
from shardmill.format.receipt import Counts
from shardmill.options import has_loss_mask
from shardmill.options.budget import Budget, tokenizer_memory
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.records.batch import PAIR, Records, Values, as_list
from shardmill.sources.columns import ColumnRequest
from shardmill.tokenizer.encoder import Encoder, borrow_engines
from shardmill.tokenizer.masked import MaskedEncoder
from shardmill.tokenizer.resolve import TokenizerSpec


class Encode(Stage):
    def applies(self) -> bool:
        return self.recipe.tokenizer is not None and not self.recipe.tokenized

    def needs(self) -> list[ColumnRequest]:
        return list(self.recipe.document_columns.values())

    def adds(self) -> list[StoredColumn]:
        options = self.recipe.encode
        sides = (CHOSEN, REJECTED) if options.chosen_column else ("",)
        names = [side + INPUT_IDS for side in sides] + [LABELS] * bool(options.target_column)
        masks = [StoredColumn(side + LOSS_MASK, "list<bool>") for side in sides if self.recipe.has_mask]
        return [StoredColumn(name, "list<int32>", ids=name != INPUT_IDS) for name in names] + masks

    def key(self) -> dict[str, Any]:
        spec = self.recipe.tokenizer
        assert spec
        chat: dict[str, Any] = {"chat_template": spec.chat} if spec.chat else {}
        if spec.chat and spec.style and spec.style.stops != (spec.chat.tokens.get("eos_token"),):
            chat["stop_tokens"] = spec.style.stops
        return {"tokenizer": spec.info.definition.sha256, "prefix": spec.prefix, "suffix": spec.suffix, **chat}

    def memory(self) -> int:
        return tokenizer_memory(self.recipe.tokenizer.info.definition.size if self.recipe.tokenizer else 0)

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        spec, options = self.recipe.tokenizer, self.recipe.encode
        assert spec
        with borrow_engines(spec, context.read_tokenizer) as engines:
            encoder = Encoder(engines, context.budget, fast=context.fast and spec.why_slow is None)
            masked = MaskedEncoder(encoder, spec, options) if has_loss_mask(options) else None
            for records in batches:
                inputs = {name: records.inputs[column.name] for name, column in self.recipe.document_columns.items()}
                _check_fits(records, list(inputs.values()), encoder, context.budget)
                if masked:
                    yield _with_masks(records, inputs, masked, account, context.ledger.tallies)
                else:
                    yield _with_texts(records, inputs, encoder, spec, account)


def _with_texts(
    records: Records, inputs: dict[str, Values], encoder: Encoder, spec: TokenizerSpec, account: Account
) -> Records:
    if len(inputs) == 1:
        return replace(records, tokens=encoder.encode(inputs["text"]).wrapped(spec.prefix, spec.suffix))
    reasons: dict[int, str] = {}
    encoded = []
    for name, texts in inputs.items():
        encoded.append(tokens := encoder.encode(texts.fill_null("")))
        is_bad = to_numpy(texts.is_null())
        if not spec.pair:  # the texts of a pair may be empty, as a missing title is
            is_bad = is_bad | (tokens.lengths == 0) | to_numpy(pc.utf8_is_space(texts.fill_null("")))
        reasons |= dict.fromkeys(np.flatnonzero(is_bad).tolist(), f"--{name}-column has no text")
    first, second = encoded if spec.pair else (tokens.wrapped(spec.prefix, spec.suffix) for tokens in encoded)
    return account.reject(replace(records, tokens=first, others={PAIR if spec.pair else LABELS: second}), reasons)


def _with_masks(
    records: Records, inputs: dict[str, Values], masked: MaskedEncoder, account: Account, tallies: Counts
) -> Records:
    results = [masked.encode(_as_dicts(inputs, records), side) for side in (SIDES if "chosen" in inputs else [None])]
    reasons = {row: why for result in reversed(results) for row, why in result.reasons.items()}
    tallies.without_reasoning += len({row for result in results for row in result.without_reasoning} - reasons.keys())
    tallies.with_losses += len({row for result in results for row in result.with_losses} - reasons.keys())
    others = {REJECTED + INPUT_IDS: results[1].tokens} if "chosen" in inputs else {}
    return account.reject(replace(records, tokens=results[0].tokens, others=others), reasons)


def _as_dicts(inputs: dict[str, Values], records: Records) -> Iterator[dict[str, Any]]:
    for file, *values in zip(records.origins.files, *map(as_list, inputs.values()), strict=True):
        yield dict(zip(inputs, values, strict=True), has_structs=file.unit.endswith("row"))  # Parquet and Arrow


def _check_fits(records: Records, inputs: list[Values], encoder: Encoder, budget: Budget) -> None:
    origins, is_nested = records.origins, isinstance(inputs[0], list)
    sizes = origins.sizes if is_nested else np.sum([row_bytes(texts) for texts in inputs], axis=0)
    for row in np.flatnonzero(sizes > MIB // 2).tolist():
        memory = (
            sizes[row] * encoder.memory_per_byte
            if is_nested
            else sum(encoder.memory_for(t[row : row + 1]) for t in inputs)
        )
        if not budget.has_room(memory):
            needed = budget.needed(memory)
            cause = (
                f"has a document of {format_size(sizes[row])} at {origins.place(row)}, which needs about "
                f"{format_size(needed)} to tokenize. Pass --worker-memory {size_flag(needed)}, or reject such records "
                "with a lower --max-record-size."
            )
            raise TooLargeError({origins.url(row): cause})
