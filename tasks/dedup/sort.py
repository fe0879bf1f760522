"""What a worker does with one part of a shuffle: find the keys that repeat, or gather the drops by shard."""

import itertools
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
import numpy as np

from shardmill.common.threads import map_ahead
from shardmill.dedup.keys import match_entries, sort_entries
from shardmill.format.arrays import Array
from shardmill.format.paths import curation_path
from shardmill.format.receipt import Slice, StoredFile
from shardmill.format.sidecar import SidecarWriter, piece_sizes, read_slice
from shardmill.options.budget import Budget
from shardmill.storage import Location
from shardmill.tasks.run.executor import OnProgress, Outcome


class ShardDrops(msgspec.Struct, array_like=True):
    shard: int
    first: int  # document
    drops: Slice
    digest: int


class Sorted(msgspec.Struct):
    """A part's receipt."""

    key: str
    file: StoredFile
    rest: Slice | None = None  # a run for the next round, unless the part had all the entries of its range
    drops: Slice | None = None  # a run, from a part of keys
    by_shard: list[ShardDrops] = []  # from a last part of drops


@dataclass(frozen=True)
class SortPart:
    """Its output depends on its input alone, so one attempt's receipt may replace another's."""

    root: Location
    key: str
    slices: list[tuple[Slice, int]]  # each with what to add to its documents' numbers
    next_depth: int | None
    documents: int  # in all shards
    shard_starts: Array | None  # for a part of drops: each shard's first document

    def __call__(self, budget: Budget, on_progress: OnProgress) -> Outcome[Sorted]:
        entries = sort_entries(self._read(on_progress))
        with self._writer() as writer:
            drops, by_shard = None, []
            if self.shard_starts is None:
                is_first, losers, winners = match_entries(entries)
                found = np.stack([losers << self._shift | entries[~is_first, 0] & 1, winners], axis=1)
                entries = entries[is_first] if self.next_depth else entries[:0].copy()
                del losers, winners
                drops = writer.write_run(self._one_for_each(sort_entries(found)), depth=0)
            else:
                entries = self._one_for_each(entries)
                by_shard = [] if self.next_depth else list(self._write_by_shard(entries, self.shard_starts, writer))
            rest = writer.write_run(entries, self.next_depth) if self.next_depth else None
            receipt = Sorted(self.key, writer.commit(), rest, drops, by_shard)
        (self.root / curation_path(self.key, "json")).write(msgspec.json.encode(receipt))
        return Outcome(receipt)

    @property
    def _shift(self) -> int:
        """A drop is its document's number in the highest bits and its kind in the lowest, and then what it repeats."""
        return 64 - self.documents.bit_length()

    def _read(self, on_progress: OnProgress) -> Array:
        entries, count = np.empty((sum(int(piece_sizes(s).sum()) for s, _ in self.slices) // 16, 2), np.uint64), 0
        ahead = 2 if self.root.is_local else 32
        fetched = map_ahead(lambda item: read_slice(self.root, item[0], "<u8").reshape(-1, 2), self.slices, ahead)
        for (_, start), part in zip(self.slices, fetched, strict=True):
            part[:, 1] += start
            entries[count : count + len(part)] = part
            on_progress(16 * (count := count + len(part)), 0)
        return entries[:count]

    @contextmanager
    def _writer(self) -> Iterator[SidecarWriter]:
        writer = SidecarWriter(self.root, curation_path(f"{self.key}-{secrets.token_hex(6)}", "run"))
        try:
            yield writer
        except BaseException:
            writer.discard()
            raise

    def _one_for_each(self, drops: Array) -> Array:
        """Of a document's drops, an exact one comes first, and then the one that names the earliest document."""
        is_first = np.ones(len(drops), np.bool_)
        is_first[1:] = (drops[1:, 0] ^ drops[:-1, 0]) >> self._shift > 0
        return drops[is_first]

    def _write_by_shard(self, drops: Array, starts: Array, writer: SidecarWriter) -> Iterator[ShardDrops]:
        numbers = drops[:, 0] >> self._shift
        for shard, (low, high) in enumerate(itertools.pairwise([*numbers.searchsorted(starts).tolist(), len(drops)])):
            if low < high:
                own = numbers[low:high] - starts[shard] << 1 | drops[low:high, 0] & 1
                written = writer.write([np.stack([own, drops[low:high, 1]], axis=1)])
                yield ShardDrops(shard, int(numbers[low]), written, _digest(own))


def _digest(values: Array) -> int:
    """A sum of hashes, so that those of a shard's pieces add up to the same wherever the parts divide them."""
    values = values + np.uint64(1)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values *= np.uint64(factor)
        values ^= values >> 32
    return int(values.sum())
