"""Tokenize texts, conversations, or prompts with their completions."""

from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.budget import document_memory, tokenizer_memory
from shardmill.config import has_loss_mask
from shardmill.encode.encoder import Encoder, borrow_engines
from shardmill.encode.masked import MaskedEncoder
from shardmill.errors import SourceError
from shardmill.format.arrays import Array, row_bytes
from shardmill.format.layout import INPUT_IDS, LOSS_MASK
from shardmill.format.manifest import StoredColumn
from shardmill.records import Origins, as_list
from shardmill.sources.columns import ColumnRequest
from shardmill.stages.stage import Account, Batches, Context, Stage
from shardmill.text import MIB, format_size, size_flag


class Encode(Stage):
    def applies(self) -> bool:
        return not self.recipe.encode.no_tokenize

    def needs(self) -> list[ColumnRequest]:
        tools = ColumnRequest(self.recipe.encode.tools_column, "--tools-column", need="none")
        return self.recipe.text_columns + ([tools] if self.recipe.encode.messages_column else [])

    def adds(self) -> list[StoredColumn]:
        mask = [StoredColumn(LOSS_MASK, "list<bool>")] if has_loss_mask(self.recipe.encode) else []
        return [StoredColumn(INPUT_IDS, "list<int32>"), *mask]

    def key(self) -> dict[str, Any]:
        spec = self.recipe.tokenizer
        assert spec
        chat = {"chat_template": spec.chat} if spec.chat else {}
        return {"tokenizer": spec.info.definition.sha256, "prefix": spec.prefix, "suffix": spec.suffix, **chat}

    def memory(self) -> int:
        return tokenizer_memory(self.recipe.tokenizer.info.definition.size if self.recipe.tokenizer else 0)

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        spec, options = self.recipe.tokenizer, self.recipe.encode
        assert spec
        with borrow_engines(spec, context.read_tokenizer) as engines:
            encoder = Encoder(engines, context.budget, fast=context.fast and spec.why_slow is None)
            masked = MaskedEncoder(encoder, spec, options.parse_special_tokens) if has_loss_mask(options) else None
            for records in batches:
                inputs = [records.inputs[column.name] for column in self.needs()]
                sizes = records.origins.sizes if options.messages_column else sum(map(row_bytes, inputs))
                _check_fits(records.origins, np.asarray(sizes), encoder, context.budget.total)
                if masked:
                    encode = masked.conversations if options.messages_column else masked.pairs
                    tokens, reasons = encode(zip(*map(as_list, inputs), strict=True))
                    records = account.reject(records, reasons)
                else:
                    tokens = encoder.encode(inputs[0]).wrapped(spec.prefix, spec.suffix)
                yield replace(records, tokens=tokens)


def _check_fits(origins: Origins, sizes: Array, encoder: Encoder, memory: int) -> None:
    row, size = int(sizes.argmax()), int(sizes.max())
    if size > MIB // 2 and (needed := document_memory(size, encoder.memory_per_byte)) > memory:
        cause = (
            f"has a document of {format_size(size)} at {origins.place(row)}, which needs about {format_size(needed)} "
            f"to tokenize. Pass --worker-memory {size_flag(needed)}, or reject such records with a lower "
            "--max-record-size."
        )
        raise SourceError({origins.url(row): cause})
