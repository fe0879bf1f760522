"""Engines that are faster than `tokenizers`. Each says which texts it can't be trusted with."""

from typing import Protocol

import pyarrow as pa

from shardmill.format.arrays import Array
from shardmill.records.tokens import NO_WRAPPING, Tokens, Wrapping
from shardmill.tokenizer.fast.bpe import Gigatoken
from shardmill.tokenizer.fast.pieces import Tokie, is_known_to_tokie
from shardmill.tokenizer.reference import Outline


class FastEngine(Protocol):
    """A library that gives the ids of `tokenizers` in less time, for every text that it doesn't call doubtful."""

    name: str
    memory_per_byte: int  # The most memory that it takes for each byte of the text that it is encoding.

    def doubtful(self, texts: pa.Array) -> Array:
        """Return the row numbers, in order, of the texts that must go to `tokenizers`."""

    def encode(self, texts: pa.Array, wrapping: Wrapping = NO_WRAPPING) -> Tokens:
        """Return the ids of the texts, with no special tokens but those of the `wrapping`."""

    def reload(self) -> None:
        """Empty the engine's cache of words."""


def fast_engine(outline: Outline) -> type[Gigatoken | Tokie] | None:
    """Return the class of the engine for this kind of tokenizer, if there is one."""
    if outline.model.is_bpe:
        return Gigatoken
    if is_known_to_tokie(outline):
        return Tokie
    return None
