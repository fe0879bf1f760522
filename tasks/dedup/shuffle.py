"""Sort entries over many workers, in bounded memory and with few requests.

Entries are stored in *runs*. A run has 64 pieces, one for each value of a digit of its entries. A unit of work reads
the pieces of some digits from all runs, and so has all entries with those digits.

The pieces of a single digit may be too much for one unit. Then several units each take some of the runs, and write what
is left after sorting as a new run, divided by the next digit. Those runs are sorted in a further round. So no run is
read in more than 64 requests, and each round copes with 64 times the entries.
"""

import hashlib
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from shardmill.common.text import size_flag
from shardmill.common.threads import map_ahead
from shardmill.errors import MissingError, ShardmillError, WorkerDied
from shardmill.format.arrays import Array
from shardmill.format.inventory import FolderListing
from shardmill.format.paths import curation_path
from shardmill.format.sidecar import DIGIT_BITS, narrowed, piece_sizes
from shardmill.storage import Location
from shardmill.tasks.dedup.sort import Run, Sorted, SortInput
from shardmill.tasks.run.executor import Executor, Requirements
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, Step, run_step
from shardmill.tasks.run.task import Work

_LAST_DEPTH = 64 // DIGIT_BITS - 1

MakeWork = Callable[[SortInput], Work]


@dataclass(eq=False)
class _Partition:
    """The runs that hold all entries with certain leading digits. `depth` is the digit that divides those runs."""

    runs: list[Run] = field(default_factory=list)
    depth: int = 0
    start: int = 0  # the least first number that has those leading digits

    def start_of(self, digit: int) -> int:
        """Return the least first number of the entries that have this value of the dividing digit."""
        return self.start + (digit << (64 - DIGIT_BITS * (self.depth + 1)))


@dataclass(frozen=True, kw_only=True)
class _Share:
    """What one unit reads of a partition."""

    partition: _Partition
    runs: slice
    digits: range
    size: int
    deeper: _Partition | None = None  # where what is left goes, if the share lacks some of the runs


@dataclass(frozen=True)
class _SortUnit:
    key: str
    label: str
    share: _Share

    @property
    def size(self) -> int:
        return self.share.size


@dataclass(frozen=True, kw_only=True)
class Shuffle:
    """Runs the sorts of one comparison of scans."""

    root: Location
    key: str  # a hash of the scans
    unit_size: int  # the most bytes that one unit should read
    documents: int  # in all shards
    repair: bool
    requirements: Requirements
    executor: Executor
    reporter: Reporter
    stats: Stats

    def sort(self, name: str, runs: list[Run], make_work: MakeWork) -> list[Sorted]:
        """Return the receipts of a sort's units, of all rounds. Runs that are in order stay so in each round."""
        receipts = []
        runs = [run for run in runs if any(run.pieces.sizes)]
        partitions = [_Partition(runs)] if runs else []
        while partitions:
            units = self._units(name, partitions)
            step = _SortRound(self, name, units, make_work)
            run_step(step, self.executor, self.stats)
            partitions = []
            for unit in units:
                receipt = step.receipts[unit.key]
                receipts.append(receipt)
                deeper = unit.share.deeper
                if deeper and receipt.rest:
                    if not deeper.runs:
                        partitions.append(deeper)
                    deeper.runs.append(Run(receipt.rest))
        return receipts

    def _units(self, name: str, partitions: list[_Partition]) -> list[_SortUnit]:
        shares = [share for partition in partitions for share in _divide(partition, self.unit_size)]
        units = []
        for number, share in enumerate(shares, start=1):
            label = f"{name} {share.partition.depth + 1}.{number}"
            key = hashlib.sha256(f"{self.key} {self.unit_size} {label}".encode()).hexdigest()[:32]
            units.append(_SortUnit(key, label, share))
        return units


def _divide(partition: _Partition, unit_size: int) -> Iterator[_Share]:
    sizes = np.stack([piece_sizes(run.pieces) for run in partition.runs])  # a row for each run, a column for each digit
    for digits in _group(sizes.sum(axis=0), unit_size):
        digit_range = range(digits.start, digits.stop)
        is_too_large = digits.size > unit_size  # Then it is a single digit.
        run_groups = list(_group(sizes[:, digits.start], unit_size)) if is_too_large else []
        if len(run_groups) < 2 or partition.depth == _LAST_DEPTH:
            yield _Share(partition=partition, runs=slice(None), digits=digit_range, size=digits.size)
            continue
        deeper = _Partition(depth=partition.depth + 1, start=partition.start_of(digits.start))
        for runs in run_groups:
            run_slice = slice(runs.start, runs.stop)
            yield _Share(partition=partition, runs=run_slice, digits=digit_range, size=runs.size, deeper=deeper)


class _Group(NamedTuple):
    start: int
    stop: int
    size: int


def _group(sizes: Array, limit: int) -> Iterator[_Group]:
    """Yield groups of neighbours that fit the limit together. One that is over it stands alone. No group is empty."""
    start = 0
    total = 0
    for number, size in enumerate(sizes.tolist()):
        if total and total + size > limit:
            yield _Group(start, number, total)
            total = 0
        if not total:
            start = number
        total += size
    if total:
        yield _Group(start, len(sizes), total)


class _SortRound(Step[_SortUnit, Sorted]):
    """One round of a sort."""

    def __init__(self, shuffle: Shuffle, name: str, units: list[_SortUnit], make_work: MakeWork) -> None:
        super().__init__(units, shuffle.requirements, shuffle.reporter)
        self.name = f"sort-{name}"
        self.progress_name = f"Duplicates' {name} sorted, round {units[0].share.partition.depth + 1}"
        self._shuffle = shuffle
        self._make_work = make_work

    def find_receipts(self) -> MutableMapping[str, Sorted]:
        if self._shuffle.repair:
            return {}
        stored = FolderListing(self._shuffle.root, ["curation"])
        keys = [unit.key for unit in self.units if stored.size_of(curation_path(unit.key, "json")) is not None]
        receipts = map_ahead(self._read_receipt, keys)
        return {receipt.key: receipt for receipt in receipts if receipt and stored.has_all([receipt.file])}

    def work(self, unit: _SortUnit) -> Work:
        share = unit.share
        runs = []
        for run in share.partition.runs[share.runs]:
            pieces = narrowed(run.pieces, share.digits.start, share.digits.stop)
            if any(pieces.sizes):
                runs.append(Run(pieces, run.first_document))
        given = SortInput(
            root=self._shuffle.root,
            key=unit.key,
            runs=runs,
            span=range(share.partition.start_of(share.digits.start), share.partition.start_of(share.digits.stop)),
            next_depth=share.deeper.depth if share.deeper else None,
            documents=self._shuffle.documents,
        )
        return self._make_work(given)

    def explain(self, failures: list[tuple[_SortUnit, BaseException]]) -> BaseException:
        error = super().explain(failures)
        if not isinstance(error, WorkerDied):
            return error
        return ShardmillError(
            "workers kept dying as they looked for duplicates. If they needed more memory, pass --worker-memory "
            f"{size_flag(2 * self._shuffle.executor.budget.total)}. Finished scans are kept for the next run."
        )

    def _read_receipt(self, key: str) -> Sorted | None:
        try:
            return msgspec.json.decode((self._shuffle.root / curation_path(key, "json")).read(), type=Sorted)
        except (MissingError, msgspec.DecodeError):
            return None
