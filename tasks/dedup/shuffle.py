"""Bring equal keys together, in bounded memory and with few requests.

A run has a piece for each value of one digit of its entries. A part reads the same pieces of all runs. Where those of a
single digit are too much for that, several parts each take some of the runs, and write what is left after sorting as a
run by the next digit. So no run is read in more than 64 requests, and each round copes with 64 times the entries.
"""

import hashlib
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import numpy as np

from shardmill.common.text import size_flag
from shardmill.common.threads import map_ahead
from shardmill.errors import MissingError, ShardmillError, WorkerDied
from shardmill.format.arrays import Array
from shardmill.format.paths import curation_path
from shardmill.format.receipt import Slice
from shardmill.format.sidecar import DIGIT_BITS, narrowed, piece_sizes
from shardmill.storage import Location
from shardmill.tasks.dedup.sort import Sorted, SortPart
from shardmill.tasks.run.executor import Executor, Requirements, Work
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, Step, run_step

_LAST_DEPTH = 64 // DIGIT_BITS - 1


@dataclass
class Pile:
    """The runs that hold all entries of one range."""

    runs: list[tuple[Slice, int]] = field(default_factory=list)  # each with what to add to its documents' numbers
    depth: int = 0


@dataclass(frozen=True)
class _Part:
    key: str
    label: str
    size: int
    pile: Pile
    runs: slice
    digits: tuple[int, int]
    deeper: Pile | None  # where what is left goes


@dataclass(frozen=True)
class Shuffle:
    root: Location
    key: str  # of all that goes in
    part_size: int
    documents: int
    requirements: Requirements
    repair: bool
    executor: Executor
    reporter: Reporter
    stats: Stats

    def sort(self, name: str, pile: Pile, shard_starts: Array | None = None) -> Iterator[Sorted]:
        """The receipts of all rounds' parts."""
        piles = [pile] if pile.runs else []
        while piles:
            parts: list[_Part] = []
            for pile in piles:
                for size, runs, digits, deeper in _divide(pile, self.part_size):
                    place = f"{pile.depth + 1}.{len(parts) + 1}"
                    key = hashlib.sha256(f"{self.key} {self.part_size} {name} {place}".encode()).hexdigest()[:32]
                    parts.append(_Part(key, f"{name} {place}", size, pile, runs, digits, deeper))
            run_step(step := _SortParts(self, name, parts, shard_starts), self.executor, self.stats)
            for part in parts:
                yield (receipt := step.receipts[part.key])
                if part.deeper and receipt.rest:
                    part.deeper.runs.append((receipt.rest, 0))
            piles = list({id(part.deeper): part.deeper for part in parts if part.deeper}.values())


def _divide(pile: Pile, most: int) -> Iterator[tuple[int, slice, tuple[int, int], Pile | None]]:
    sizes = np.stack([piece_sizes(run) for run, _ in pile.runs])
    for start, stop, size in _stretches(sizes.sum(axis=0), most):
        groups = list(_stretches(sizes[:, start], most)) if size > most else []
        if len(groups) < 2 or pile.depth == _LAST_DEPTH:
            yield size, slice(None), (start, stop), None
            continue
        deeper = Pile(depth=pile.depth + 1)
        yield from ((size, slice(first, end), (start, stop), deeper) for first, end, size in groups)


def _stretches(sizes: Array, most: int) -> Iterator[tuple[int, int, int]]:
    """The start, stop and total of neighbours that fit together, or of one that doesn't fit. None is empty."""
    start = total = 0
    for at, size in enumerate(sizes.tolist()):
        if total and total + size > most:
            yield start, at, total
            total = 0
        start, total = start if total else at, total + size
    if total:
        yield start, len(sizes), total


class _SortParts(Step[_Part, Sorted]):
    def __init__(self, shuffle: Shuffle, name: str, parts: list[_Part], shard_starts: Array | None) -> None:
        super().__init__(parts, shuffle.requirements, shuffle.reporter)
        self.name, self.progress_name = f"sort-{name}", f"Duplicates' {name} sorted, round {parts[0].pile.depth + 1}"
        self._shuffle, self._shard_starts = shuffle, shard_starts

    def find_receipts(self) -> MutableMapping[str, Sorted]:
        root = self._shuffle.root
        present = {} if self._shuffle.repair else (root / "curation").walk()

        def read(key: str) -> Sorted | None:
            with suppress(MissingError, msgspec.DecodeError):
                receipt = msgspec.json.decode((root / curation_path(key, "json")).read(), type=Sorted)
                entry = present.get(receipt.file.path.rpartition("/")[2])
                return receipt if entry and entry.size == receipt.file.size else None
            return None

        keys = [part.key for part in self.units if f"{part.key}.json" in present]
        return {key: receipt for key, receipt in zip(keys, map_ahead(read, keys), strict=True) if receipt}

    def work(self, unit: _Part) -> Work:
        slices = [(narrowed(run, *unit.digits), start) for run, start in unit.pile.runs[unit.runs]]
        return SortPart(
            self._shuffle.root,
            unit.key,
            [(part, start) for part, start in slices if any(part.sizes)],
            unit.deeper.depth if unit.deeper else None,
            self._shuffle.documents,
            self._shard_starts,
        )

    def explain(self, failures: list[tuple[_Part, BaseException]]) -> BaseException:
        if isinstance(error := failures[0][1], WorkerDied):
            return ShardmillError(
                "workers kept dying as they looked for duplicates. If they needed more memory, pass --worker-memory "
                f"{size_flag(2 * self._shuffle.executor.budget.total)}. Finished scans are kept for the next run."
            )
        return error
