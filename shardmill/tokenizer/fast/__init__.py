"""Engines that are faster than `tokenizers`. Each says which texts it can't be trusted with."""

from typing import Protocol

import pyarrow as pa

from shardmill.format.arrays import Array
from shardmill.records.tokens import Tokens
from shardmill.tokenizer.fast.bpe import Gigatoken
from shardmill.tokenizer.fast.pieces import Tokie, is_known_to_tokie
from shardmill.tokenizer.reference import Outline


class FastEngine(Protocol):
    name: str
    memory_per_byte: int  # of the text that is being encoded, at most

    def doubtful(self, texts: pa.Array) -> Array:
        """The numbers of the texts that must go to `tokenizers`."""

    def encode(self, texts: pa.Array) -> Tokens: ...

    def reload(self) -> None:
        """Empty its word cache."""


def fast_engine(outline: Outline) -> type[Gigatoken | Tokie] | None:
    return Gigatoken if outline.model.merges else Tokie if is_known_to_tokie(outline) else None
