"""The two shuffles that confirm near-duplicates, by bringing the sketches of each candidate and its original together.

Sketches are stored in the order of their documents. So the pairs are first sorted by their originals, to take up those
sketches, and then by the candidates, to be compared with theirs. In both, an entry starts with the number by which it
is sorted, moved to the highest bits, and then has the number of the other document.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill.dedup.drops import first_drop_of_each, pack_drops
from shardmill.dedup.sketches import are_alike
from shardmill.format.arrays import Array
from shardmill.format.receipt import SketchBlock
from shardmill.format.sidecar import SidecarWriter, read_entries
from shardmill.storage import Location
from shardmill.tasks.dedup.sort import Sorted, SortInput, SortWork
from shardmill.tasks.run.task import OnProgress

_PAIRS_AT_ONCE = 1 << 17


class _Block(NamedTuple):
    first: int  # the number of its first document, over all shards
    stored: SketchBlock


class StoredSketches:
    """Where the scans have put the sketches of a range of documents."""

    def __init__(self, blocks: list[_Block]) -> None:
        self._blocks = blocks
        self._firsts = [block.first for block in blocks]

    @classmethod
    def of_scans(cls, blocks_by_shard: list[list[SketchBlock]], first_documents: list[int]) -> "StoredSketches":
        shards = zip(blocks_by_shard, first_documents, strict=True)
        return cls([_Block(first + block.first, block) for blocks, first in shards for block in blocks])

    @property
    def words(self) -> int:
        """The uint64 in each document's sketch."""
        return self._blocks[0].stored.words

    def for_unit(self, given: SortInput) -> "StoredSketches":
        """Return the blocks that a unit may need. A large corpus has too many to send all to each."""
        start = bisect_right(self._firsts, given.span.start >> given.shift) - 1
        stop = bisect_left(self._firsts, (given.span.stop >> given.shift) + 1)
        return StoredSketches(self._blocks[max(start, 0) : stop])

    def read(self, root: Location, documents: Array) -> Array:
        """Return the sketch of each of these documents, whose numbers must be in order."""
        sketches = np.empty((len(documents), self.words), np.uint64)
        edges = [*documents.searchsorted(np.array(self._firsts, np.uint64)).tolist(), len(documents)]
        for block, start, stop in zip(self._blocks, edges, edges[1:], strict=False):
            if start == stop:
                continue
            rows = read_entries(root, block.stored.pieces, 1 + self.words)
            numbers_in_shard = documents[start:stop] - (block.first - block.stored.first)
            sketches[start:stop] = rows[rows[:, 0].searchsorted(numbers_in_shard), 1:]
        return sketches


@dataclass(frozen=True)
class AttachSketches(SortWork):
    """Takes pairs by their originals, and writes them by their candidates, each with its original's sketch."""

    sketches: StoredSketches

    def _sort(self, writer: SidecarWriter, on_progress: OnProgress) -> Sorted:
        shift = self.given.shift
        pairs = _distinct(self._read_sorted(on_progress))  # Two documents may share many bands.
        if self.given.next_depth:
            return self._pass_on(pairs, writer)
        runs = []
        for some in _in_parts(pairs):
            originals = some[:, 0] >> shift
            sketches = self.sketches.read(self.given.root, originals)
            runs.append(writer.write_run(np.column_stack([some[:, 1] << shift, originals, sketches]), depth=0))
        return Sorted(self.given.key, writer.commit(), candidates=runs)


@dataclass(frozen=True)
class CompareSketches(SortWork):
    """Writes a drop for each candidate whose sketch is like that of an original."""

    sketches: StoredSketches

    def _sort(self, writer: SidecarWriter, on_progress: OnProgress) -> Sorted:
        shift = self.given.shift
        pairs = self._read_sorted(on_progress, width=2 + self.sketches.words)
        if self.given.next_depth:
            return self._pass_on(pairs, writer)
        drops = []
        for some in _in_parts(pairs):
            documents = some[:, 0] >> shift
            is_alike = are_alike(self.sketches.read(self.given.root, documents), some[:, 2:])
            drops.append(pack_drops(documents[is_alike], 1, some[is_alike, 1], shift))
        run = writer.write_run(first_drop_of_each(np.concatenate(drops), shift), depth=0)
        return Sorted(self.given.key, writer.commit(), drops=run)


def _distinct(pairs: Array) -> Array:
    is_new = np.ones(len(pairs), np.bool_)
    is_new[1:] = (pairs[1:, 0] != pairs[:-1, 0]) | (pairs[1:, 1] != pairs[:-1, 1])
    distinct: Array = pairs[is_new]
    return distinct


def _in_parts(pairs: Array) -> list[Array]:
    return [pairs[start : start + _PAIRS_AT_ONCE] for start in range(0, len(pairs), _PAIRS_AT_ONCE)]
