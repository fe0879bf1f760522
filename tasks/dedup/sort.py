"""What a worker does with one unit of a shuffle. Here are the first and the last: of the keys, and of the drops."""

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
from shardmill.dedup.keys import find_matches, is_near, sort_entries
from shardmill.format.arrays import Array
from shardmill.format.paths import curation_path
from shardmill.format.receipt import Slice, StoredFile
from shardmill.format.sidecar import SidecarWriter, piece_sizes, read_entries
from shardmill.options.budget import Budget
from shardmill.storage import Location
from shardmill.tasks.run.task import OnProgress, Outcome

_NUMBER_BYTES = 8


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
    drops: Slice | None = None  # a run of the drops that it has found
    candidates: list[Slice] = []  # runs of the pairs that are yet to be compared
    by_shard: list[ShardDrops] = []  # from a unit of drops that needs no further round


@dataclass(frozen=True, kw_only=True)
class SortInput:
    """What a shuffle gives one of its units."""

    root: Location
    key: str
    runs: list[Run]
    span: range  # The first number of each of its entries lies within this.
    next_depth: int | None  # the digit that divides what is left, if there is a further round
    documents: int  # in all shards

    @property
    def shift(self) -> int:
        """How far a document's number is moved to the left, where entries are sorted by it."""
        return shift_for_sorting(self.documents)


@dataclass(frozen=True)
class SortWork(ABC):
    """Its output depends on its input alone, so one attempt's receipt may replace another's."""

    given: SortInput

    def __call__(self, budget: Budget, on_progress: OnProgress) -> Outcome[Sorted]:
        root, key = self.given.root, self.given.key
        writer = SidecarWriter(root, curation_path(f"{key}-{secrets.token_hex(6)}", "run"))
        try:
            receipt = self._sort(writer, on_progress)
        except BaseException:
            writer.discard()
            raise
        (root / curation_path(key, "json")).write(msgspec.json.encode(receipt))
        return Outcome(receipt)

    @abstractmethod
    def _sort(self, writer: SidecarWriter, on_progress: OnProgress) -> Sorted:
        """Read the runs, write the outcome, and commit the writer."""

    def _read_sorted(self, on_progress: OnProgress, width: int = 2, *, only_tied: bool = False) -> Array:
        root, runs = self.given.root, self.given.runs
        entry_bytes = width * _NUMBER_BYTES
        stored_bytes = sum(int(piece_sizes(run.pieces).sum()) for run in runs)
        entries = np.empty((stored_bytes // entry_bytes, width), np.uint64)  # The checksums make it a little too large.
        count = 0
        ahead = 2 if root.is_local else 32
        fetched = map_ahead(lambda run: read_entries(root, run.pieces, width), runs, ahead)
        for run, run_entries in zip(runs, fetched, strict=True):
            run_entries[:, 1] += run.first_document
            entries[count : count + len(run_entries)] = run_entries
            count += len(run_entries)
            on_progress(entry_bytes * count, 0)
        return sort_entries(entries[:count], only_tied=only_tied)

    def _pass_on(self, entries: Array, writer: SidecarWriter) -> Sorted:
        """Leave entries to the next round, which will have all that share their digits."""
        assert self.given.next_depth
        rest = writer.write_run(entries, self.given.next_depth)
        return Sorted(self.given.key, writer.commit(), rest=rest)


class SortKeys(SortWork):
    """Writes a drop for each exact duplicate, and a pair for each document that shares a band with an earlier one."""

    def _sort(self, writer: SidecarWriter, on_progress: OnProgress) -> Sorted:
        shift, next_depth = self.given.shift, self.given.next_depth
        exact, candidates, rest = find_matches(
            self._read_sorted(on_progress, only_tied=not next_depth), is_complete=not next_depth
        )
        drops = pack_drops(exact.documents, 0, exact.originals, shift)
        pairs = np.column_stack([candidates.originals << shift, candidates.documents])
        return Sorted(
            self.given.key,
            drops=writer.write_run(drops, depth=0),
            candidates=[writer.write_run(pairs, depth=0)],
            rest=writer.write_run(rest, next_depth) if next_depth and rest is not None else None,
            file=writer.commit(),
        )


@dataclass(frozen=True)
class SortDrops(SortWork):
    """Keeps one drop for each document, and writes each shard's drops apart."""

    first_documents: Array  # the number of each shard's first document

    def _sort(self, writer: SidecarWriter, on_progress: OnProgress) -> Sorted:
        drops = first_drop_of_each(self._read_sorted(on_progress), self.given.shift)
        if self.given.next_depth:
            return self._pass_on(drops, writer)
        by_shard = list(self._write_by_shard(drops, writer))
        return Sorted(self.given.key, writer.commit(), by_shard=by_shard)

    def _write_by_shard(self, drops: Array, writer: SidecarWriter) -> Iterator[ShardDrops]:
        documents = dropped_documents(drops, self.given.shift)
        edges = [*documents.searchsorted(self.first_documents).tolist(), len(drops)]
        for shard, (start, stop) in enumerate(pairwise(edges)):
            if start == stop:
                continue
            own = drops[start:stop]
            numbers_in_shard = documents[start:stop] - self.first_documents[shard]
            packed = pack_drops(numbers_in_shard, is_near(own), originals_of(own), SHIFT_IN_SHARD)
            yield ShardDrops(shard, int(documents[start]), writer.write([packed]), digest_drops(packed))
