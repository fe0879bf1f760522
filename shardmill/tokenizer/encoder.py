"""Encode texts with the fastest engine that is right, within a memory budget.

The *reference* engine is the package `tokenizers`, whose ids are right by definition. A *fast* engine must give the
same ids, but for the texts that it calls *doubtful*, which go to the reference.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import psutil
import pyarrow as pa

from shardmill.common.cache import Slot, worker_cache
from shardmill.common.memory import return_freed_memory
from shardmill.common.text import KIB, MIB
from shardmill.format.arrays import Array, byte_values, from_numpy, offsets, string_array
from shardmill.format.tokenizer import LEGACY
from shardmill.options.budget import Budget
from shardmill.records.tokens import NO_WRAPPING, Tokens, Wrapping
from shardmill.tokenizer.fast import FastEngine, fast_engine
from shardmill.tokenizer.reference import Reference
from shardmill.tokenizer.resolve import TokenizerSpec

_CACHE_SLOT = Slot("encode", "engines")

# Samples of what a fast engine encodes are encoded by `tokenizers` too, and the ids are compared.
_SAMPLE_BYTES = 4 * KIB
_BYTES_BETWEEN_SAMPLES = 8 * MIB if LEGACY else 2 * MIB  # LEGACY means that `tokenizers` is 0.x.
_SAMPLES_OF_FIRST_BATCH = 4

_WORD_SEARCH_BLOCK = 64 * KIB


class EnginesDiffer(Exception):
    """A fast engine failed, or its ids aren't those of `tokenizers`. The shard must be redone without it."""


@dataclass
class Engines:
    """The loaded engines of one tokenizer. They serve one shard at a time, and are kept for the next."""

    reference: Reference
    fast: FastEngine | None = None  # The first `Encoder` that wants it loads it.
    word_cache_bytes: int = 0  # An estimate of what the fast engine's cache of words has grown to.
    rss_with_empty_cache: int = 0  # The process's memory when that cache was empty, or 0 if it is yet to be measured.


def borrow_engines(
    spec: TokenizerSpec, read_definition: Callable[[], bytes], loaded: Reference | None = None
) -> AbstractContextManager[Engines]:
    """Lend out idle engines of this tokenizer, for a `with` block.

    If there are none, new ones are made from `loaded`, or else from the tokenizer.json that `read_definition` returns.
    """

    def load() -> Engines:
        return Engines(loaded or Reference(read_definition(), parse_special=spec.parse_special))

    return worker_cache.borrowed(_CACHE_SLOT, version=(spec.info.hash, spec.parse_special), load=load)


class Encoder:
    """Turns one shard's texts into ids, with no special tokens but those of the `wrapping`.

    With `fast`, a fast engine gets every text that it can be trusted with, and `tokenizers` gets the others.
    `encode` raises `EnginesDiffer` if the two disagree on a sample.
    """

    def __init__(self, engines: Engines, budget: Budget, *, fast: bool, wrapping: Wrapping = NO_WRAPPING) -> None:
        self.engines = engines
        self._wrapping = wrapping
        self._model = engines.reference.outline.model
        self._fast = _load_fast_engine(engines) if fast else None
        self._word_cache_limit = budget.word_cache
        self._batch_bytes = budget.encode_batch(self.memory_per_byte)
        # This starts high, so that several samples are due at once.
        self._unsampled_bytes = _SAMPLES_OF_FIRST_BATCH * _BYTES_BETWEEN_SAMPLES
        self._process = psutil.Process()

    @property
    def memory_per_byte(self) -> int:
        """The most memory that encoding takes for each byte of ordinary text."""
        return self._fast.memory_per_byte if self._fast else self._reference_memory_per_byte

    @property
    def _reference_memory_per_byte(self) -> int:
        """The bytes of memory that `tokenizers` takes for each byte of ordinary text."""
        if LEGACY:
            return 150
        return 48 if self._model.byte_fallback else 24

    def memory_for(self, text: pa.Array) -> int:
        """Return the bytes of memory that it takes to encode `text`, an array that holds one long document."""
        data = byte_values(text)
        if self._fast and self._model.is_bpe and len(self._fast.doubtful(text)) == 0:
            return len(data) * self.memory_per_byte
        # `tokenizers` needs far more for each byte of the word in hand.
        memory_per_word_byte = 24 if self._model.is_bpe else 64
        return len(data) * self._reference_memory_per_byte + _longest_word_bytes(data) * memory_per_word_byte

    def encode(self, texts: pa.Array) -> Tokens:
        """Return the ids of the texts. They are encoded in batches that fit the budget, of one text at least."""
        edges = offsets(texts)
        batches = []
        start = 0
        while start < len(texts):
            stop = max(_stop_within(edges, start, self._batch_bytes), start + 1)
            batches.append(self._encode_batch(texts[start:stop]))
            start = stop
        return Tokens.join(batches) if batches else Tokens.of([])

    def _encode_batch(self, texts: pa.Array) -> Tokens:
        if self._fast is None:
            return self._encode_with_reference(texts)
        doubtful_rows = self._fast.doubtful(texts)
        if len(doubtful_rows) == 0:
            return self._encode_fast(self._fast, texts)

        sure_rows = np.setdiff1d(np.arange(len(texts)), doubtful_rows)
        groups = []
        if len(sure_rows) > 0:
            groups.append(self._encode_fast(self._fast, texts.take(from_numpy(sure_rows))))
        groups.append(self._encode_with_reference(texts.take(from_numpy(doubtful_rows))))
        original_order = np.argsort(np.concatenate([sure_rows, doubtful_rows]))
        return Tokens.join(groups)[original_order]

    def _encode_with_reference(self, texts: pa.Array) -> Tokens:
        return self.engines.reference.encode(texts).wrapped(*self._wrapping)

    def _encode_fast(self, fast: FastEngine, texts: pa.Array) -> Tokens:
        rss_before = self._process.memory_info().rss
        try:
            tokens = fast.encode(texts, self._wrapping)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # A Rust panic is no Exception.
            self.engines.fast = None
            raise EnginesDiffer(f"{fast.name} failed: {error}") from None
        self._estimate_word_cache(rss_before, rss_after=self._process.memory_info().rss)
        self._check_samples(fast, texts, tokens)
        if self.engines.word_cache_bytes > self._word_cache_limit:
            self._empty_word_cache(fast)
        return tokens

    def _estimate_word_cache(self, rss_before: int, rss_after: int) -> None:
        """Update the estimate after a call of the fast engine. No engine reports its cache's size.

        The size is at most what the process grew by during such calls, and at most what it has grown by since the
        cache was empty.
        """
        engines = self.engines
        engines.rss_with_empty_cache = min(engines.rss_with_empty_cache or rss_before, rss_before)
        growth_during_calls = engines.word_cache_bytes + rss_after - rss_before
        growth_since_empty = rss_after - engines.rss_with_empty_cache
        engines.word_cache_bytes = min(growth_during_calls, growth_since_empty)

    def _empty_word_cache(self, fast: FastEngine) -> None:
        fast.reload()
        return_freed_memory()
        self.engines.word_cache_bytes = 0
        self.engines.rss_with_empty_cache = 0

    def _check_samples(self, fast: FastEngine, texts: pa.Array, tokens: Tokens) -> None:
        """Take the samples that are due, spread evenly over this batch. `tokens` are the fast engine's."""
        edges = offsets(texts)
        self._unsampled_bytes += int(edges[-1] - edges[0])
        samples, self._unsampled_bytes = divmod(self._unsampled_bytes, _BYTES_BETWEEN_SAMPLES)
        starts = {len(texts) * number // samples for number in range(samples)}
        for start in sorted(starts):
            stop = _stop_within(edges, start, _SAMPLE_BYTES)
            if stop > start:
                expected = self._encode_with_reference(texts[start:stop])
                actual = tokens[start:stop]
            else:  # The text is longer than a sample, so both engines encode its opening.
                opening_bytes = texts[start].as_buffer()[:_SAMPLE_BYTES].to_pybytes()
                opening = string_array([opening_bytes.decode(errors="ignore")])
                expected = self._encode_with_reference(opening)
                actual = fast.encode(opening, self._wrapping)
            if not actual.equals(expected):
                raise EnginesDiffer(f"{fast.name} gave other ids than tokenizers for a sample")


def _load_fast_engine(engines: Engines) -> FastEngine | None:
    if engines.fast is None:
        engine_class = fast_engine(engines.reference.outline)
        engines.fast = engine_class(engines.reference) if engine_class else None
    return engines.fast


def _stop_within(edges: Array, start: int, most_bytes: int) -> int:
    """Return the largest `stop` for which the texts from `start` to before `stop` take `most_bytes` at most."""
    return int(np.searchsorted(edges, int(edges[start]) + most_bytes, side="right")) - 1


def _longest_word_bytes(data: Array) -> int:
    """Return the length of the longest stretch of UTF-8 without a space, counted in whole blocks."""
    longest = 0
    current = 0
    for start in range(0, len(data), _WORD_SEARCH_BLOCK):
        has_space = ord(" ") in data[start : start + _WORD_SEARCH_BLOCK]
        current = 0 if has_space else current + _WORD_SEARCH_BLOCK
        longest = max(longest, current)
    return longest
