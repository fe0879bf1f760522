"""Megatron's indexed dataset, with each document as one sequence."""

import shlex
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.export.format import ExportFormat, document_ends
from shardmill.format.arrays import Array

_FLAGS = {"train": "--train-data-path", "validation": "--valid-data-path", "test": "--test-data-path"}


class Megatron(ExportFormat):
    side_suffixes = (".idx",)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<u2" if self.tokenizer.vocab_size < 65_500 else "<i4")

    def name(self, split: str, number: int) -> str:
        return f"{split}-{number:05}"

    def side_file(self, suffix: str, lengths: Array) -> Iterator[bytes]:
        count, width = len(lengths), self.dtype.itemsize
        yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8 if width == 2 else 4, count, count + 1)
        yield from (block.astype("<i4").tobytes() for block, _ in document_ends(lengths))
        yield from (((ends - block) * width).astype("<i8").tobytes() for block, ends in document_ends(lengths))
        for at in range(0, count + 1, 1 << 16):
            yield np.arange(at, min(at + (1 << 16), count + 1), dtype="<i8").tobytes()

    def settings(self, parts: dict[str, list[str]]) -> str:
        lines = [["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", self.tokenizer.name]]
        known = [[flag, *parts[split]] for split, flag in _FLAGS.items() if split in parts]
        if len(known) > 1:
            lines += known
        else:
            lines += [["--data-path", *parts.get("train", next(iter(parts.values())))], ["--split", "100,0,0"]]
        return " \\\n".join(map(shlex.join, lines))
