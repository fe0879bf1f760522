"""The rule of --decontaminate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from shardmill.curate.documents import Documents
from shardmill.curate.rule import Rule
from shardmill.format.arrays import Array, byte_values
from shardmill.format.receipt import StoredFile

LEAST_WORDS, RUN_WORDS = 8, 13


@dataclass(frozen=True)
class EvalIndex:
    """The runs of words in the files of --decontaminate. It is stored with the dataset, where workers find it."""

    file: StoredFile
    bloom_size: int
    names: tuple[str, ...]  # of each --decontaminate
    own_files: tuple[str, ...]  # those that are also the sources of a held-out split, and are not dropped from that


_loaded: dict[str, Array] = {}  # the last that this process used


class Contamination(Rule):
    def __init__(self, index: EvalIndex, read: Callable[[], bytes]) -> None:
        super().__init__("decontaminate", index.names)
        self._index, self._read = index, read

    @cached_property
    def _numbers(self) -> Array:
        if (numbers := _loaded.get(self._index.file.sha256)) is None:
            _loaded.clear()
            numbers = _loaded[self._index.file.sha256] = np.frombuffer(self._read(), "<u8")
        return numbers

    def judge(self, documents: Documents) -> tuple[Array, Documents]:
        return self._find(documents.wholes)[0], documents

    def excerpt(self, documents: Documents, place: int) -> str:
        start = self._find(text := documents.wholes[place : place + 1])[1][0]
        return "…" * bool(start) + byte_values(text)[start:].tobytes().decode()

    def _find(self, texts: pa.Array) -> tuple[Array, Array]:
        """The reasons, and for each text that has one the byte at which its run starts."""
        from shardmill.curate.compiled.overlap import find_runs
        from shardmill.curate.compiled.shingles import hash_words

        words, (bloom, runs) = hash_words(texts), np.split(self._numbers, [self._index.bloom_size])
        reasons, firsts = find_runs(words.hashes, words.edges, LEAST_WORDS, RUN_WORDS, bloom, runs)
        return reasons, words.places[firsts[reasons > 0]]
