"""How --worker-memory is shared out.

Some shares are held throughout a shard: the word cache and a batch being encoded. Others are what one part of a file
forces on a worker: a page, a zstd window, a long document. Those come one at a time, and may take all that is left.
"""

from dataclasses import dataclass

from shardmill.common.text import KIB, MIB

_BASE = 256 * MIB  # what a worker holds before it reads anything: Python, Dask, Arrow and a small tokenizer
_BUFFERS = 96 * MIB  # chunks fetched ahead, a batch of records, a row group, and its parts on their way to the store
_FLOW = 768 * MIB  # kept back from local workers, for the flow's process and an embedded Prefect server

PAGE_COPIES = 3  # a Parquet page is held as stored, as decompressed, and as a dictionary or a batch of values
BATCH_COPIES = 2  # an Arrow batch is still in use while the next is read
PARSED_COPIES = 8  # JSON or a workbook that is parsed whole: its bytes, text of up to 4 bytes a character, and values
COMPILER_MEMORY = 160 * MIB  # numba and LLVM
CURATION_COPIES = 20  # of a document that is judged: its characters, its words, and the tables of its repeats
BYTES_PER_VALUE = 100  # of a small value as a Python object, with its place in a list or dict
WINDOW_SHARE = 4
"""A zstd window gets a quarter. It is held once, but throughout, beside the base and the tokenizer's shares."""
WHOLE_FILE_SHARE = 8
"""A file that must be held whole gets an eighth, since its buffer is copied as it grows, and its pages come on top."""


def tokenizer_memory(definition_size: int) -> int:
    """Both engines, loaded from a tokenizer.json of this size."""
    return 40 * definition_size


@dataclass(frozen=True)
class Budget:
    total: int
    held: int = 0  # by the stages throughout, such as a tokenizer
    deaths: int = 0  # Of the workers that have tried this unit. Each cuts the tokenizer's shares to a quarter.

    @property
    def read_scale(self) -> int:
        """Chunks, requests and their number in flight are doubled for speed, once that is a small part of the whole."""
        return 2 if self.total >= 768 * MIB else 1

    def needed(self, extra: int = 0) -> int:
        """The --worker-memory that leaves room for so many bytes more."""
        return _BASE + self.held + max(extra, _BUFFERS)

    def has_room(self, extra: int) -> bool:
        return self.needed(extra) <= max(self.total, self.needed())

    @property
    def decoded_batch(self) -> int:
        """The most that a batch of Parquet rows may come to. It is copied as it grows, and again as it is cut up."""
        return self.total // 16

    @property
    def sort_size(self) -> int:
        """The keys of duplicates to sort at once. Where all are equal, that takes six times their size."""
        return min(max(self._spare - self.held, _BUFFERS) // 8, 1024 * MIB)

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
