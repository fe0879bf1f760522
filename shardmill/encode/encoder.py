"""Encode texts with the fastest engine that is right, within a memory budget."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import psutil
import pyarrow as pa

from shardmill.encode.engines import LEGACY, Gigatoken, Reference, string_array
from shardmill.encode.resolve import Encoding
from shardmill.encode.tokens import Tokens
from shardmill.format.arrays import offsets
from shardmill.text import KIB, MIB

BASE_MEMORY = 256 * MIB
"""What a worker holds before it reads anything: Python, Dask, Arrow and a tokenizer."""
_SAMPLE_BYTES = 4 * KIB
_SAMPLE_EVERY = MIB * (8 if LEGACY else 1)
_FIRST_SAMPLES = 4


def least_memory(definition_size: int) -> int:
    """The smallest budget that works with a tokenizer.json of this size."""
    return BASE_MEMORY + 96 * MIB + 40 * definition_size


class EnginesDiffer(Exception):
    """gigatoken failed, or its ids aren't those of `tokenizers`. The shard must be redone without it."""


@dataclass
class Engines:
    """A tokenizer, loaded. It serves one shard at a time, and then the next."""

    key: tuple[str, bool]
    definition: bytes
    reference: Reference
    fast: Gigatoken | None = None
    cache_size: int = 0
    added_tokens: list[dict[str, object]] = field(default_factory=list)
    whole_text_bpe: bool = False


_idle: list[Engines] = []
_lock = threading.Lock()


def borrow_engines(encoding: Encoding, read_definition: Callable[[], bytes]) -> Engines:
    key = (encoding.tokenizer.hash, encoding.parse_special)
    with _lock:
        _idle[:] = [engines for engines in _idle if engines.key == key]
        if _idle:
            return _idle.pop()
    definition = read_definition()
    reference = Reference(definition, encoding.parse_special)
    fields = json.loads(definition)
    added, unsplit = fields.get("added_tokens") or [], bool(fields["model"].get("byte_fallback"))
    return Engines(key, definition, reference, added_tokens=added, whole_text_bpe=unsplit)


def return_engines(engines: Engines) -> None:
    with _lock:
        _idle.append(engines)


class Encoder:
    def __init__(self, engines: Engines, *, fast: bool, memory: int, shrink: int = 1) -> None:
        """`shrink` divides the batch size and the cache's allowance, after a worker has died."""
        if fast and engines.fast is None:
            engines.fast = Gigatoken(engines.definition, engines.key[1])
        self.engines = engines
        self._fast = engines.fast if fast else None
        self.engine_name = (self._fast or engines.reference).name
        spare = max(memory - BASE_MEMORY, 0)
        self._cache_limit = spare // 5 // shrink
        self._batch_bytes = max(min(spare // 8 // self.memory_per_byte, 2 * MIB) // shrink, KIB)
        self._unchecked = _FIRST_SAMPLES * _SAMPLE_EVERY
        self._process = psutil.Process()

    @property
    def memory_per_byte(self) -> int:
        """The most memory that encoding takes for each byte of one document."""
        if self._fast:
            return 20
        return 150 if LEGACY else 48 if self.engines.whole_text_bpe else 24

    def encode(self, texts: pa.Array) -> Tokens:
        edges, parts, start = offsets(texts), [], 0
        while start < len(texts):
            fitting = int(np.searchsorted(edges, int(edges[start]) + self._batch_bytes, side="right")) - 1
            stop = max(fitting, start + 1)
            batch = texts[start:stop]
            parts.append(self._encode_fast(self._fast, batch) if self._fast else self.engines.reference.encode(batch))
            start = stop
        return Tokens.join(parts) if parts else Tokens.of([])

    def _encode_fast(self, fast: Gigatoken, texts: pa.Array) -> Tokens:
        before = self._process.memory_info().rss
        try:
            tokens = fast.encode(texts)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # a Rust panic is no Exception
            self.engines.fast = None
            raise EnginesDiffer(f"gigatoken failed: {error}") from None
        # Nothing reports the cache's size, so it is taken to be what the process grew by during the calls.
        self.engines.cache_size += self._process.memory_info().rss - before
        self._check_sample(fast, texts, tokens)
        if self.engines.cache_size > self._cache_limit:
            fast.reload()
            self.engines.cache_size = 0
        return tokens

    def _check_sample(self, fast: Gigatoken, texts: pa.Array, tokens: Tokens) -> None:
        edges = offsets(texts)
        self._unchecked += int(edges[-1] - edges[0])
        samples, self._unchecked = divmod(self._unchecked, _SAMPLE_EVERY)
        for start in sorted({len(texts) * number // samples for number in range(samples)}):
            stop = int(np.searchsorted(edges, int(edges[start]) + _SAMPLE_BYTES, side="right")) - 1
            if stop > start:
                sample, ours = texts[start:stop], tokens.slice(start, stop)
            else:  # of a long document, both engines take the same opening
                opening = texts[start].as_buffer()[:_SAMPLE_BYTES].to_pybytes().decode(errors="ignore")
                sample = string_array([opening])
                ours = fast.encode(sample)
            expected = self.engines.reference.encode(sample)
            if not (np.array_equal(ours.edges, expected.edges) and np.array_equal(ours.ids, expected.ids)):
                raise EnginesDiffer("gigatoken gave other ids than tokenizers for a sample")
