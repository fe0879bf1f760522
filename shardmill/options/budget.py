"""How --worker-memory is shared out.

Some shares are held throughout a shard: the word cache and a batch being encoded. Others are forced on a worker by
something in a file: a Parquet page, a zstd window, a long document. Those come one at a time, and each may take all
that is left. A `..._COPIES` constant says how many times its own size such a thing takes. A `..._SHARE` constant is
a divisor of the worker's memory.
"""

from dataclasses import dataclass

from shardmill.common.text import GIB, KIB, MIB

_BASE = 256 * MIB  # what a worker holds before it reads anything: Python, Dask, Arrow and a small tokenizer
_BUFFERS = 96 * MIB  # chunks fetched ahead, a batch of records, a row group, and uploads on their way to the store
_FLOW = 768 * MIB  # kept back from local workers, for the flow's process and an embedded Prefect server

PAGE_COPIES = 3
"""A Parquet page is held as stored, as decompressed, and as a dictionary or a batch of values."""
BATCH_COPIES = 2
"""An Arrow batch is still in use while the next is read."""
PARSED_COPIES = 8
"""JSON or a workbook that is parsed whole is held as bytes, as text of up to 4 bytes a character, and as values."""
CURATION_COPIES = 20
"""A document that is judged is held as characters, as words, and in the tables of its repeats."""
COMPILER_MEMORY = 160 * MIB
"""numba and LLVM take this much, once any stage has loaded them."""
BYTES_PER_VALUE = 100
"""A small value takes this much as a Python object, with its place in a list or a dict."""
WINDOW_SHARE = 4
"""A zstd window gets a quarter. It is held once, but throughout, beside the base and the tokenizer's shares."""
WHOLE_FILE_SHARE = 8
"""A file that must be held whole gets an eighth, since its buffer is copied as it grows, and its pages come on top."""


def tokenizer_memory(definition_size: int) -> int:
    """Return the memory that `tokenizers` and a fast engine take together, given the size of tokenizer.json."""
    return 40 * definition_size


@dataclass(frozen=True)
class Budget:
    """One worker's memory. Code that sizes a buffer, or meets something large, asks it how much there is room for."""

    total: int
    held: int = 0
    """What the stages hold throughout a shard, such as a tokenizer or a model."""
    deaths: int = 0
    """How many workers have died on this unit. Each death cuts `word_cache` and `encode_batch` to a quarter."""

    def needed(self, extra: int = 0) -> int:
        """Return the --worker-memory that leaves room for `extra` more bytes."""
        return _BASE + self.held + max(extra, _BUFFERS)

    def has_room(self, extra: int) -> bool:
        # Whatever fits in the ordinary buffers always has room, even on a worker that is too small for them.
        return self.needed(extra) <= max(self.total, self.needed())

    @property
    def room(self) -> int:
        """The most bytes that `has_room` allows."""
        return max(self._spare - self.held, _BUFFERS)

    def fits(self, size: int, share: int) -> bool:
        """Return whether `size` is at most one `share`th of the total."""
        return size <= self.total // share

    @property
    def read_scale(self) -> int:
        """The factor on the size and number of reads in flight. Doubling them is faster, where memory allows it."""
        return 2 if self.total >= 768 * MIB else 1

    @property
    def decoded_batch(self) -> int:
        """The most that a batch of Parquet rows may come to. It is copied as it grows, and again as it is cut up."""
        return self.total // 16

    @property
    def sort_size(self) -> int:
        """The bytes of duplicates' keys to sort at once. Where all are equal, sorting takes six times their size."""
        return min(self.room // 8, GIB)

    @property
    def word_cache(self) -> int:
        """The size of the tokenizer's cache of words. It is a hash table, and takes thrice that while it doubles."""
        return self._after_deaths(self._spare // 5)

    def encode_batch(self, memory_per_byte: int) -> int:
        """Return the bytes of text to encode in one call. The call gets an eighth of what is spare."""
        fitting = self._spare // 8 // memory_per_byte
        useful = min(fitting, 4 * MIB)  # A larger batch is no faster.
        return max(self._after_deaths(useful), KIB)

    def workers_in(self, machine_memory: int) -> int:
        """Return how many local workers fit on a machine, beside the flow."""
        return max((machine_memory - _FLOW) // self.total, 1)

    def units_at_once(self, threads: int, worker_limit: int | None) -> int:
        """Return how many units a Dask worker with these threads and this memory limit may run at a time."""
        if not worker_limit:
            return threads
        fitting = worker_limit // self.total
        return max(min(threads, fitting), 1)

    @property
    def _spare(self) -> int:
        return max(self.total - _BASE, 0)

    def _after_deaths(self, size: int) -> int:
        divisor: int = 4**self.deaths
        return size // divisor
