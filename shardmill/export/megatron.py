"""Megatron's indexed dataset: a .bin file of ids, and an .idx file that lists each document as one sequence."""

import shlex
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.export.format import DOCUMENTS_PER_BLOCK, SideFile, TokenFormat, document_blocks
from shardmill.export.splits import ChosenSplits, ExportedSplit, no_training_comment, store_comments
from shardmill.format.arrays import Array

_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_VERSION = 1
_HEADER = struct.Struct("<QBQQ")  # The version, the type of the ids, the sequences, and the edges of the documents.
_DTYPE_CODES = {"uint16": 8, "int32": 4}
_INT32_VOCABULARY = 65_500  # Megatron's own tools store int32 from this size of vocabulary on.


class Megatron(TokenFormat):
    """The format of `--to megatron`. It makes the .idx file, and the flags that point Megatron at the export."""

    side_suffixes = (".idx",)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<u2" if self.tokenizer.vocab_size < _INT32_VOCABULARY else "<i4")

    def prefix(self, split: str, number: int) -> str:
        return f"{split}-{number:05}"

    def side_file(self, suffix: str, lengths: Array) -> Iterator[bytes]:
        """Yield a header, each sequence's length, each one's offset in bytes, and each document's first sequence."""
        sequences = len(lengths)
        document_edges = sequences + 1  # The last edge is where the last document ends.
        yield _INDEX_MAGIC
        yield _HEADER.pack(_INDEX_VERSION, _DTYPE_CODES[self.dtype.name], sequences, document_edges)
        for block in document_blocks(lengths):
            yield block.lengths.astype("<i4").tobytes()
        for block in document_blocks(lengths):
            starts = block.ends - block.lengths
            yield (starts * self.dtype.itemsize).astype("<i8").tobytes()
        for first in range(0, document_edges, DOCUMENTS_PER_BLOCK):
            stop = min(first + DOCUMENTS_PER_BLOCK, document_edges)
            yield np.arange(first, stop, dtype="<i8").tobytes()

    def is_whole(self, suffix: str, file: SideFile, tokens: int) -> bool:
        header_end = len(_INDEX_MAGIC) + _HEADER.size
        if file.size < header_end:
            return False
        _, _, sequences, document_edges = _HEADER.unpack(file.read(len(_INDEX_MAGIC), header_end))
        return bool(file.size == header_end + (4 + 8) * sequences + 8 * document_edges)

    def settings(self, splits: dict[str, ExportedSplit], chosen: ChosenSplits) -> str:
        """Return Megatron's flags for the tokenizer and the data, as lines of a shell command."""
        lines = [["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", self.tokenizer.name]]
        if chosen.validation or chosen.test:
            names_by_flag = {
                "--train-data-path": chosen.training,
                "--valid-data-path": chosen.validation,
                "--test-data-path": chosen.test,
            }
            lines += [[flag, *_blend(splits, names)] for flag, names in names_by_flag.items() if names]
        elif chosen.training:
            lines.append(["--data-path", *_blend(splits, chosen.training)])
            lines.append(["--split", "100,0,0"])  # Megatron is to train on all of it.
        if any(split.store == "s3" for split in splits.values()):
            lines.append(["--object-storage-cache-path", "megatron-cache", "--no-mmap-bin-files"])

        comments = store_comments(splits, "Megatron", readable=["s3"])
        if not chosen.training:
            comments.append(no_training_comment(splits))
        return "\n".join([" \\\n".join(map(shlex.join, lines)), *comments])


def _blend(splits: dict[str, ExportedSplit], names: list[str]) -> list[str]:
    """Return the prefixes of some splits. Several get weights, without which Megatron builds one epoch at most."""
    tokens_by_prefix = {prefix: tokens for name in names for prefix, tokens in splits[name].tokens_by_prefix.items()}
    if len(tokens_by_prefix) == 1:
        return list(tokens_by_prefix)
    return [word for prefix, tokens in tokens_by_prefix.items() for word in (str(tokens), prefix)]
