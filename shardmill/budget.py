"""How --worker-memory is shared out.

Some shares are held throughout a shard: the word cache and a batch being encoded. Others cap what a file may force
on a worker: a page, a zstd window, a whole file. One file forces only one of those, so they needn't add up.
"""

from dataclasses import dataclass

from shardmill.text import KIB, MIB

_BASE = 256 * MIB  # what a worker holds before it reads anything: Python, Dask, Arrow and a small tokenizer
_BUFFERS = 96 * MIB  # chunks fetched ahead, a batch of records, a row group, and its parts on their way to the store
_FLOW = 768 * MIB  # kept back from local workers, for the flow's process and an embedded Prefect server

PAGE_SHARE = 3
"""A page or record batch gets a third, since it is held as stored, as decoded, and in slices on their way out."""
WINDOW_SHARE = 4
"""A zstd window gets a quarter. It is held once, but throughout, beside the base and the tokenizer's shares."""
WHOLE_FILE_SHARE = 8
"""A file that must be held whole gets an eighth, since its buffer is copied as it grows, and its pages come on top."""


def tokenizer_memory(definition_size: int) -> int:
    """Both engines, loaded from a tokenizer.json of this size."""
    return 40 * definition_size


def least_memory(held_by_stages: int) -> int:
    return _BASE + _BUFFERS + held_by_stages


def document_memory(size: int, memory_per_byte: int) -> int:
    """A document is tokenized whole, so it may take all that is spare."""
    return _BASE + size * memory_per_byte


@dataclass(frozen=True)
class Budget:
    total: int
    deaths: int = 0  # Of the workers that have tried this unit. Each cuts the tokenizer's shares to a quarter.

    @property
    def read_scale(self) -> int:
        """Chunks, requests and their number in flight are doubled for speed, once that is a small part of the whole."""
        return 2 if self.total >= 768 * MIB else 1

    def fits(self, size: int, share: int) -> bool:
        return size <= self.total // share

    @property
    def word_cache(self) -> int:
        """A fifth of what is spare: the cache is a hash table, which takes three times its size while it doubles."""
        return self._spare // 5 >> 2 * self.deaths

    def encode_batch(self, memory_per_byte: int) -> int:
        """The text to encode in one call. It gets an eighth of what is spare, and over 4 MiB is no faster."""
        return max(min(self._spare // 8 // memory_per_byte, 4 * MIB) >> 2 * self.deaths, KIB)

    def workers_in(self, machine_memory: int) -> int:
        return max((machine_memory - _FLOW) // self.total, 1)

    def units_at_once(self, threads: int, worker_limit: int | None) -> int:
        return max(min(threads, worker_limit // self.total), 1) if worker_limit else threads

    @property
    def _spare(self) -> int:
        return max(self.total - _BASE, 0)
