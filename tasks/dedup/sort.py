"""What a worker does with one unit of a shuffle: find the keys that repeat, or gather the drops by shard."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from shardmill.common.threads import map_ahead
from shardmill.dedup.drops import (
    SHIFT_IN_SHARD,
    digest_drops,
    dropped_documents,
    first_drop_of_each,
    originals_of,
    pack_drops,
    shift_for_sorting,
)
from shardmill.dedup.keys import find_repeats, is_near, sort_entries
from shardmill.format.arrays import Array
from shardmill.format.paths import curation_path
from shardmill.format.receipt import Slice, StoredFile
from shardmill.format.sidecar import ENTRY_BYTES, SidecarWriter, piece_sizes, read_entries
from shardmill.options.budget import Budget
from shardmill.storage import Location
from shardmill.tasks.run.task import OnProgress, Outcome


class Run(NamedTuple):
    """Stored entries, or some of their pieces."""

    pieces: Slice
    first_document: int = 0
    """What to add to its documents' numbers. A scan counts them from the start of its own shard."""


class ShardDrops(msgspec.Struct, array_like=True):
    """The drops that one unit has found for one shard."""

    shard: int
    first: int  # the number of the first document that is dropped
    drops: Slice
    digest: int


class Sorted(msgspec.Struct):
    """The receipt of a unit of a shuffle."""

    key: str
    file: StoredFile
    rest: Slice | None = None  # a run for the next round, unless the unit had all the entries with its digits
    drops: Slice | None = None  # from a unit of keys, a run of drops
    by_shard: list[ShardDrops] = []  # from a unit of drops that needs no further round


@dataclass(frozen=True, kw_only=True)
class _SortWork(ABC):
    """Its output depends on its input alone, so one attempt's receipt may replace another's."""

    root: Location
    key: str
    runs: list[Run]
    next_depth: int | None  # the digit that divides what is left, if there is a further round
    documents: int  # in all shards

    def __call__(self, budget: Budget, on_progress: OnProgress) -> Outcome[Sorted]:
        writer = SidecarWriter(self.root, curation_path(f"{self.key}-{secrets.token_hex(6)}", "run"))
        try:
            receipt = self._sort(writer, on_progress)
        except BaseException:
            writer.discard()
            raise
        (self.root / curation_path(self.key, "json")).write(msgspec.json.encode(receipt))
        return Outcome(receipt)

    @abstractmethod
    def _sort(self, writer: SidecarWriter, on_progress: OnProgress) -> Sorted:
        """Read the runs, write the outcome, and commit the writer."""

    def _read_sorted(self, on_progress: OnProgress) -> Array:
        stored_bytes = sum(int(piece_sizes(run.pieces).sum()) for run in self.runs)
        entries = np.empty((stored_bytes // ENTRY_BYTES, 2), np.uint64)  # The checksums make this a little too large.
        count = 0
        ahead = 2 if self.root.is_local else 32
        fetched = map_ahead(lambda run: read_entries(self.root, run.pieces), self.runs, ahead)
        for run, run_entries in zip(self.runs, fetched, strict=True):
            run_entries[:, 1] += run.first_document
            entries[count : count + len(run_entries)] = run_entries
            count += len(run_entries)
            on_progress(ENTRY_BYTES * count, 0)
        return sort_entries(entries[:count])


@dataclass(frozen=True, kw_only=True)
class SortKeys(_SortWork):
    """Writes a drop for each document that isn't the first with one of its keys."""

    def _sort(self, writer: SidecarWriter, on_progress: OnProgress) -> Sorted:
        shift = shift_for_sorting(self.documents)
        entries = self._read_sorted(on_progress)
        repeats = find_repeats(entries)
        drops = pack_drops(repeats.documents, repeats.is_near, repeats.originals, shift)
        # The first entry with each key goes on to the next round, where it may meet an earlier one.
        firsts = entries[repeats.is_first] if self.next_depth else None
        del entries, repeats  # Sorting the drops needs their memory.

        drop_run = writer.write_run(first_drop_of_each(sort_entries(drops), shift), depth=0)
        rest = writer.write_run(firsts, self.next_depth) if firsts is not None and self.next_depth else None
        return Sorted(self.key, writer.commit(), rest=rest, drops=drop_run)


@dataclass(frozen=True, kw_only=True)
class SortDrops(_SortWork):
    """Keeps one drop for each document, and writes each shard's drops apart."""

    first_documents: Array  # the number of each shard's first document

    def _sort(self, writer: SidecarWriter, on_progress: OnProgress) -> Sorted:
        shift = shift_for_sorting(self.documents)
        drops = first_drop_of_each(self._read_sorted(on_progress), shift)
        if self.next_depth:
            rest = writer.write_run(drops, self.next_depth)
            return Sorted(self.key, writer.commit(), rest=rest)
        by_shard = list(self._write_by_shard(drops, shift, writer))
        return Sorted(self.key, writer.commit(), by_shard=by_shard)

    def _write_by_shard(self, drops: Array, shift: int, writer: SidecarWriter) -> Iterator[ShardDrops]:
        documents = dropped_documents(drops, shift)
        edges = [*documents.searchsorted(self.first_documents).tolist(), len(drops)]
        for shard, (start, stop) in enumerate(pairwise(edges)):
            if start == stop:
                continue
            own = drops[start:stop]
            numbers_in_shard = documents[start:stop] - self.first_documents[shard]
            packed = pack_drops(numbers_in_shard, is_near(own), originals_of(own), SHIFT_IN_SHARD)
            yield ShardDrops(shard, int(documents[start]), writer.write([packed]), digest_drops(packed))
