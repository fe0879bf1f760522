"""The base classes of the export formats.

An export writes each split as one or more *export parts*. An export part is a file of token ids, end to end, with any
*side files* that its trainer needs, such as an index of the documents.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardmill.export.splits import ChosenSplits, ExportedSplit
from shardmill.format.arrays import Array
from shardmill.format.manifest import TokenizerInfo

DOCUMENTS_PER_BLOCK = 1 << 16  # A side file is made a block at a time, so that it takes little memory.
_UINT16_VOCABULARY = 1 << 16


class SideFile(NamedTuple):
    size: int
    read: Callable[[int, int], bytes]  # It returns the bytes from one offset up to another.


@dataclass(frozen=True)
class ExportFormat(ABC):
    """The names of an export's files, and the settings that read them. A format opens no file."""

    suffix: ClassVar[str] = ".bin"  # That of the files of data.
    is_read_in_order: ClassVar[bool] = False  # Whether the trainer doesn't shuffle, so that the export does.
    one_file_per_split: ClassVar[bool] = False
    reads_folders: ClassVar[bool] = False  # Whether the trainer takes every file of data in a split's folder.

    @abstractmethod
    def prefix(self, split: str, number: int) -> str:
        """Return the path of an export part within the output, without a suffix."""

    def shared_files(self) -> dict[str, bytes]:
        """Return the small files that belong to the export as a whole, by their paths."""
        return {}

    def warning(self) -> str | None:
        """Return what the user must change in the trainer, if its settings aren't enough."""
        return None

    @abstractmethod
    def settings(self, splits: dict[str, ExportedSplit], chosen: ChosenSplits) -> str:
        """Return the text to paste into the trainer's settings. It must train on `chosen.training` alone."""


@dataclass(frozen=True)
class TokenFormat(ExportFormat):
    """One trainer's way of storing tokens. To add one, subclass this and list the subclass in `TOKEN_FORMATS`."""

    tokenizer: TokenizerInfo

    side_suffixes: ClassVar[tuple[str, ...]] = ()

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that token ids are written as."""
        return np.dtype("<u2" if self.tokenizer.vocab_size <= _UINT16_VOCABULARY else "<u4")

    def side_file(self, suffix: str, lengths: Array) -> Iterator[bytes]:
        """Yield the content of the side file with this suffix, given the length of each document."""
        raise NotImplementedError

    def is_whole(self, suffix: str, file: SideFile, tokens: int) -> bool:
        """Return whether a stored side file is all there, for an export part with so many tokens."""
        raise NotImplementedError


class DocumentBlock(NamedTuple):
    """Consecutive documents of an export part, measured in tokens."""

    lengths: Array
    ends: Array  # They are counted from the start of the export part.


def document_blocks(lengths: Array) -> Iterator[DocumentBlock]:
    tokens_before = 0
    for first in range(0, len(lengths), DOCUMENTS_PER_BLOCK):
        block_lengths = lengths[first : first + DOCUMENTS_PER_BLOCK]
        ends = tokens_before + np.cumsum(block_lengths, dtype=np.int64)
        tokens_before = int(ends[-1])
        yield DocumentBlock(block_lengths, ends)
