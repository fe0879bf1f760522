"""A recipe: everything but the sources that decides what a shard holds."""

from dataclasses import dataclass, field

import pyarrow as pa

from shardmill.curate.contamination import EvalIndex
from shardmill.format.columns import LOSS_MASK
from shardmill.format.manifest import StoredColumn, id_columns
from shardmill.options import CurateOptions, EncodeOptions, ReadOptions, comma_separated, has_loss_mask, is_chat
from shardmill.pipeline.user_function import UserFunction
from shardmill.sources.columns import ColumnRequest, ReadRequest
from shardmill.sources.types import TypedColumn
from shardmill.tokenizer.resolve import TokenizerSpec

_TEXTS = ("prompt", "completion", "chosen", "rejected", "target", "pair")


@dataclass(frozen=True)
class Recipe:
    read: ReadOptions
    encode: EncodeOptions
    parquet_encoding: str
    transform: UserFunction | None
    curate: CurateOptions = field(default_factory=CurateOptions)
    eval_index: EvalIndex | None = None
    kept: tuple[TypedColumn, ...] = ()
    tokenizer: TokenizerSpec | None = None
    tokenized: tuple[tuple[str, bool], ...] = ()  # the token columns of sources that have them, and whether all do
    inputs: tuple[ColumnRequest, ...] = ()  # the columns that the stages need
    schema: tuple[StoredColumn, ...] = ()  # the columns that they add, and then the kept ones

    @property
    def text_columns(self) -> list[ColumnRequest]:
        """The columns that become tokens."""
        return [] if self.encode.no_tokenize or self.tokenized else self._texts

    @property
    def _texts(self) -> list[ColumnRequest]:
        options = self.encode
        if options.messages_column:
            return [ColumnRequest(options.messages_column, "--messages-column", need="record")]
        kind = None if options.chat else pa.string()
        names = {"text": None if has_loss_mask(options) else self.read.text_column}
        names |= {name: getattr(options, f"{name}_column") for name in _TEXTS}
        return [ColumnRequest(column, f"--{name}-column", kind, "record") for name, column in names.items() if column]

    @property
    def document_columns(self) -> dict[str, ColumnRequest]:
        """The texts, and all else that a conversation is made of. By what each holds, as in --messages-column."""
        options, columns = self.encode, self._texts
        if is_chat(options):
            columns += [ColumnRequest(options.tools_column, "--tools-column", need="none")]
            columns += [ColumnRequest(options.system_column, "--system-column", need="none")]
            columns += [ColumnRequest(options.input_column or "", "--input-column")]
            columns += [ColumnRequest(options.history_column or "", "--history-column")]
        named = {column.flag.split("-")[2]: column for column in columns if column.name}
        if is_chat(options):
            named["variables"] = ColumnRequest("chat_template_kwargs", "", need="none")
            if options.tools_column == "tools":
                named["functions"] = ColumnRequest("functions", "", need="none")
        return named

    @property
    def id_columns(self) -> list[str]:
        return id_columns(self.schema) if self.tokenizer else []

    @property
    def wanted(self) -> tuple[ColumnRequest, ...]:
        kept = [ColumnRequest(c.name, "--keep", None if c.json or c.tensor else c.type) for c in self.kept]
        return tuple({column.name: column for column in (*kept, *self.inputs)}.values())

    @property
    def has_mask(self) -> bool:
        return has_loss_mask(self.encode) or LOSS_MASK in dict(self.tokenized)

    @property
    def keeps_all(self) -> bool:
        return self.encode.no_tokenize and not self.read.keep

    @property
    def request(self) -> ReadRequest:
        text = self._texts[0].name if self._texts else self.read.text_column
        hints = (text, *(item.partition(":")[0] for item in comma_separated(self.read.keep)))
        if self.transform:
            return ReadRequest(self.read, None, header_hints=hints)
        return ReadRequest(self.read, self.wanted, self.keeps_all, hints)
