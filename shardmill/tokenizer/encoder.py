"""Encode texts with the fastest engine that is right, within a memory budget."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import psutil
import pyarrow as pa

from shardmill.common.memory import return_freed_memory
from shardmill.common.text import KIB, MIB
from shardmill.format.arrays import byte_values, from_numpy, offsets, string_array
from shardmill.format.tokenizer import LEGACY
from shardmill.options.budget import Budget
from shardmill.records.tokens import Tokens
from shardmill.tokenizer.fast import FastEngine, fast_engine
from shardmill.tokenizer.reference import Reference
from shardmill.tokenizer.resolve import TokenizerSpec

_SAMPLE_BYTES = 4 * KIB
_SAMPLE_EVERY = MIB * (8 if LEGACY else 2)
_FIRST_SAMPLES = 4


class EnginesDiffer(Exception):
    """A fast engine failed, or its ids aren't those of `tokenizers`. The shard must be redone without it."""


@dataclass
class Engines:
    """A tokenizer, loaded. It serves one shard at a time, and then the next."""

    key: tuple[str, bool]
    reference: Reference
    fast: FastEngine | None = None
    cache_size: int = 0
    memory_when_empty: int = 0


_idle: list[Engines] = []
_lock = threading.Lock()


@contextmanager
def borrow_engines(
    spec: TokenizerSpec, read_definition: Callable[[], bytes], loaded: Reference | None = None
) -> Iterator[Engines]:
    """Idle engines for this tokenizer, or else new ones, which use `loaded` if it is given."""
    key = (spec.info.hash, spec.parse_special)
    with _lock:
        _idle[:] = [engines for engines in _idle if engines.key == key]
        engines = _idle.pop() if _idle else None
    if engines is None:
        engines = Engines(key, loaded or Reference(read_definition(), spec.parse_special))
    try:
        yield engines
    finally:
        with _lock:
            _idle.append(engines)


class Encoder:
    def __init__(self, engines: Engines, budget: Budget, *, fast: bool) -> None:
        self._model = engines.reference.outline.model
        if fast and engines.fast is None and (engine := fast_engine(engines.reference.outline)):
            engines.fast = engine(engines.reference)
        self.engines = engines
        self._fast = engines.fast if fast else None
        self._cache_limit, self._batch_bytes = budget.word_cache, budget.encode_batch(self.memory_per_byte)
        self._unchecked = _FIRST_SAMPLES * _SAMPLE_EVERY
        self._process = psutil.Process()

    @property
    def memory_per_byte(self) -> int:
        """The most memory that encoding takes for each byte of ordinary text."""
        return self._fast.memory_per_byte if self._fast else self._reference_per_byte

    @property
    def _reference_per_byte(self) -> int:
        return 150 if LEGACY else 48 if self._model.byte_fallback else 24

    def memory_for(self, text: pa.Array) -> int:
        """What it takes to encode an array of one long document. `tokenizers` needs far more within a word."""
        data = byte_values(text)
        if self._fast and self._model.merges and not len(self._fast.doubtful(text)):
            return len(data) * self.memory_per_byte
        has_space = np.array([32 in data[at : at + 64 * KIB] for at in range(0, len(data), 64 * KIB)])
        longest_word = (np.diff(np.flatnonzero([True, *has_space, True])).max() - 1) * 64 * KIB
        return int(len(data) * self._reference_per_byte + longest_word * (24 if self._model.merges else 64))

    def encode(self, texts: pa.Array) -> Tokens:
        edges, parts, start = offsets(texts), [], 0
        while start < len(texts):
            fitting = int(np.searchsorted(edges, int(edges[start]) + self._batch_bytes, side="right")) - 1
            stop = max(fitting, start + 1)
            parts.append(self._encode_batch(texts[start:stop]))
            start = stop
        return Tokens.join(parts) if parts else Tokens.of([])

    def _encode_batch(self, texts: pa.Array) -> Tokens:
        if self._fast is None:
            return self.engines.reference.encode(texts)
        if not len(doubtful := self._fast.doubtful(texts)):
            return self._encode_fast(self._fast, texts)
        sure = np.setdiff1d(np.arange(len(texts)), doubtful)
        parts = [self._encode_fast(self._fast, texts.take(from_numpy(sure)))] if len(sure) else []
        parts.append(self.engines.reference.encode(texts.take(from_numpy(doubtful))))
        return Tokens.join(parts)[np.argsort(np.concatenate([sure, doubtful]))]

    def _encode_fast(self, fast: FastEngine, texts: pa.Array) -> Tokens:
        before = self._process.memory_info().rss
        try:
            tokens = fast.encode(texts)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # a Rust panic is no Exception
            self.engines.fast = None
            raise EnginesDiffer(f"{fast.name} failed: {error}") from None
        # Nothing reports the cache's size. It is at most what the process grew by during these calls, and
        # at most what it has grown by since the cache was empty.
        engines, after = self.engines, self._process.memory_info().rss
        engines.memory_when_empty = min(engines.memory_when_empty or before, before)
        engines.cache_size = min(engines.cache_size + after - before, after - engines.memory_when_empty)
        self._check_sample(fast, texts, tokens)
        if engines.cache_size > self._cache_limit:
            fast.reload()
            return_freed_memory()
            engines.cache_size = engines.memory_when_empty = 0
        return tokens

    def _check_sample(self, fast: FastEngine, texts: pa.Array, tokens: Tokens) -> None:
        edges, reference = offsets(texts), self.engines.reference
        self._unchecked += int(edges[-1] - edges[0])
        samples, self._unchecked = divmod(self._unchecked, _SAMPLE_EVERY)
        for start in sorted({len(texts) * number // samples for number in range(samples)}):
            stop = int(np.searchsorted(edges, int(edges[start]) + _SAMPLE_BYTES, side="right")) - 1
            if stop > start:
                expected, ours = reference.encode(texts[start:stop]), tokens[start:stop]
            else:  # of a long document, both engines take the same opening
                opening = texts[start].as_buffer()[:_SAMPLE_BYTES].to_pybytes().decode(errors="ignore")
                expected, ours = reference.encode(string_array([opening])), fast.encode(string_array([opening]))
            if not ours.equals(expected):
                raise EnginesDiffer(f"{fast.name} gave other ids than tokenizers for a sample")
