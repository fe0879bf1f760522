"""A recipe: everything but the sources that decides what a shard holds."""

import hashlib
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.config import EncodeOptions, ReadOptions, has_loss_mask
from shardmill.encode.resolve import Encoding
from shardmill.format.layout import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.manifest import Column
from shardmill.sources.records import Request, Wanted
from shardmill.sources.transform import Transform
from shardmill.sources.types import Field
from shardmill.text import parse_size

REVISION = 1
"""Raise this whenever a fix changes what a shard holds, so that no older shard is reused."""


def input_columns(read: ReadOptions, encode: EncodeOptions) -> tuple[Wanted, ...]:
    """The columns that become tokens."""
    if encode.no_tokenize:
        return ()
    if encode.messages_column:
        return (
            Wanted(encode.messages_column, "--messages-column", need="record"),
            Wanted(encode.tools_column, "--tools-column", need="none"),
        )
    if encode.prompt_column and encode.completion_column:
        return (
            Wanted(encode.prompt_column, "--prompt-column", pa.string(), "record"),
            Wanted(encode.completion_column, "--completion-column", pa.string(), "record"),
        )
    return (Wanted(read.text_column, "--text-column", pa.string(), "record"),)


def header_hints(read: ReadOptions, encode: EncodeOptions) -> tuple[str, ...]:
    kept = (item.partition(":")[0] for items in read.keep for item in items.split(","))
    return (*([wanted.name for wanted in input_columns(read, encode)[:1]] or [read.text_column]), *kept)


@dataclass(frozen=True)
class Recipe:
    read: ReadOptions
    encode: EncodeOptions
    parquet_encoding: str
    kept: tuple[Field, ...]
    encoding: Encoding | None
    transform: Transform | None

    @property
    def inputs(self) -> tuple[Wanted, ...]:
        return input_columns(self.read, self.encode)

    @property
    def wanted(self) -> tuple[Wanted, ...]:
        kept = [Wanted(f.name, "--keep", None if f.json or f.tensor else f.type) for f in self.kept]
        return tuple({wanted.name: wanted for wanted in (*kept, *self.inputs)}.values())

    @property
    def keeps_all(self) -> bool:
        return self.encode.no_tokenize and not self.read.keep

    def request(self, memory: int) -> Request:
        hints = header_hints(self.read, self.encode)
        if self.transform:
            return Request(self.read, None, memory, header_hints=hints)
        return Request(self.read, self.wanted, memory, self.keeps_all, hints)

    def schema(self) -> list[Column]:
        made = [
            (INPUT_IDS, "list<int32>", self.encoding),
            (LOSS_MASK, "list<bool>", has_loss_mask(self.encode)),
            (DOC_LENGTHS, "list<int32>", self.encode.pack),
        ]
        return [Column(name, kind) for name, kind, present in made if present] + [f.describe() for f in self.kept]

    def describe(self) -> dict[str, Any]:
        """As the manifest records it. Options left at their defaults are absent, so a new one changes no key."""
        elsewhere = {"exclude", "shard_size", "keep", "tensor", "transform", "eos", "chat_template", "template_date"}
        options = {
            name: value
            for group in (self.read, self.encode)
            for name, value in group.model_dump(mode="json", exclude_defaults=True, exclude=elsewhere).items()
        }
        options["max_record_size"] = parse_size(self.read.max_record_size)
        described = {"revision": REVISION, **options, "parquet_encoding": self.parquet_encoding}
        described |= {"keeps_all": self.keeps_all, "columns": self.schema()}
        if self.transform:
            described["transform"] = {"function": self.transform.function, "sha256": self.transform.sha256}
        if encoding := self.encoding:
            described |= {
                "tokenizer": encoding.tokenizer.definition.sha256,
                "prefix": encoding.prefix,
                "suffix": encoding.suffix,
            }
            described |= {"chat_template": encoding.chat} if encoding.chat else {}
        result: dict[str, Any] = msgspec.to_builtins(described)
        return result

    def fingerprint(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.describe(), order="sorted")).hexdigest()
