"""Index the runs of words in test sets, and find them in documents.

The index is an array of uint64: a Bloom filter of the runs' opening words, and then the sorted hashes of the runs. Each
hash carries the number of its test file. Importing `compiled/` loads numba, so that waits until it is needed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, from_numpy, running_total

RUN_WORDS = 13
"""A document is contaminated if it shares this many words in a row with a test item, or all of a shorter item."""
LEAST_WORDS = 8
"""An item with fewer words is not indexed, since it would match by chance."""
_MOST_WORDS = 40
"""A run has at most this many words, however many of them weigh little or nothing. See `word_weights.py`."""

_BYTES_PER_RUN = 12


class EvalIndexBuilder:
    """Takes the texts of test sets, a batch at a time, and makes their index."""

    def __init__(self) -> None:
        self._openings: list[Array] = []
        self._runs: list[Array] = []
        self.size = 0
        """About how many bytes the index has so far."""

    def add(self, texts: pa.Array, test_file: int, *, only_from_start: bool = False) -> tuple[int, int]:
        """Index texts of the test file with this number, from 1. Return how many were used, and were too short."""
        from shardmill.curate.compiled.overlap import hash_runs
        from shardmill.curate.compiled.shingles import PUNCTUATIONS, hash_words
        from shardmill.curate.word_weights import WHOLE, weigh

        least_weight = LEAST_WORDS * WHOLE
        usual = hash_words(texts)
        text_weights = np.diff(running_total(weigh(usual))[usual.edges])
        is_used = text_weights >= least_weight
        used = texts.filter(from_numpy(is_used))

        # Each way with punctuation is indexed, so that a copy is found however it was stripped.
        rules = (LEAST_WORDS, _MOST_WORDS, least_weight, RUN_WORDS * WHOLE)
        variants = [hash_words(used, punctuation) for punctuation in PUNCTUATIONS]
        hashed = [hash_runs(one.hashes, weigh(one), one.edges, rules, only_from_start, test_file) for one in variants]
        self._openings.append(_distinct([openings for openings, _ in hashed]))
        self._runs.append(_distinct([runs for _, runs in hashed]))
        self.size += _BYTES_PER_RUN * len(self._runs[-1])
        return len(used), int(np.count_nonzero(text_weights[~is_used]))

    def finish(self) -> "EvalIndex":
        from shardmill.curate.compiled.overlap import make_bloom

        return EvalIndex(bloom=make_bloom(_distinct(self._openings)), runs=_distinct(self._runs))


class Matches(NamedTuple):
    """What a search of the index found in a batch of texts."""

    test_files: Array  # for each text, the number of the test file that it matches, or 0
    starts: Array  # for each text that matches, the byte at which the shared run starts


@dataclass(frozen=True)
class EvalIndex:
    """The runs of words in the test sets."""

    bloom: Array
    runs: Array

    @classmethod
    def from_bytes(cls, data: bytes, bloom_size: int) -> "EvalIndex":
        numbers = np.frombuffer(data, "<u8")
        return cls(bloom=numbers[:bloom_size], runs=numbers[bloom_size:])

    def to_bytes(self) -> bytes:
        return self.bloom.tobytes() + self.runs.tobytes()

    def find(self, texts: pa.Array) -> Matches:
        from shardmill.curate.compiled.overlap import find_runs
        from shardmill.curate.compiled.shingles import hash_words

        words = hash_words(texts)
        test_files, first_words = find_runs(words.hashes, words.edges, LEAST_WORDS, _MOST_WORDS, self.bloom, self.runs)
        return Matches(test_files, starts=words.places[first_words[test_files > 0]])


def _distinct(arrays: list[Array]) -> Array:
    """Return the values of all the arrays, sorted and without repeats."""
    values = np.concatenate(arrays)
    if not len(values):
        return values
    values.sort()
    is_last_of_its_kind = np.append(values[1:] != values[:-1], True)
    distinct: Array = values[is_last_of_its_kind]
    return distinct
