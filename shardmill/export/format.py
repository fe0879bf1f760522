"""What an export format is. A part is a file of ids end to end, with any files beside it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from shardmill.format.arrays import Array
from shardmill.format.manifest import TokenizerInfo


@dataclass(frozen=True)
class ExportFormat(ABC):
    tokenizer: TokenizerInfo

    ids_suffix: ClassVar[str] = ".bin"
    side_suffixes: ClassVar[tuple[str, ...]] = ()
    mask_suffix: ClassVar[str | None] = None
    in_parts: ClassVar[bool] = True  # or else a split is one file
    reads_folders: ClassVar[bool] = False  # whether its trainer takes every such file in a split's folder

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<u2" if self.tokenizer.vocab_size <= 65_536 else "<u4")

    @abstractmethod
    def name(self, split: str, number: int) -> str:
        """A part's path, without a suffix."""

    def side_file(self, suffix: str, lengths: Array) -> Iterator[bytes]:
        """Its content, from the length of each document."""
        raise NotImplementedError

    @abstractmethod
    def settings(self, parts: dict[str, list[str]]) -> str:
        """What to paste into the trainer's settings, given each split's parts as URLs without a suffix."""


def document_ends(lengths: Array) -> Iterator[tuple[Array, Array]]:
    """The lengths a block at a time, and where each of those documents ends."""
    total = 0
    for at in range(0, len(lengths), 1 << 16):
        block = lengths[at : at + (1 << 16)]
        ends = total + np.cumsum(block, dtype=np.int64)
        total = int(ends[-1])
        yield block, ends
