"""The ledger: where every record of a shard went, stage by stage. A shard fails unless its numbers add up."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from shardmill.common.watchdog import beat
from shardmill.errors import ShardmillError
from shardmill.format.arrays import Array
from shardmill.format.funnel import FunnelStage
from shardmill.format.receipt import Counts, Reject
from shardmill.records.batch import Batches, Records

LENGTH_BINS = 32


@dataclass
class Account:
    """One stage's records. The ledger counts those that go in and out, and the stage tells it of all others."""

    on_reject: Callable[["Account", Reject], None] = field(repr=False)
    received: int = 0
    added: int = 0  # read from a file, or made from other records
    passed: int = 0
    replaced: int = 0  # given up for those that were made from them
    skipped: int = 0
    rejected: int = 0
    dropped: int = 0
    seconds: float = 0.0

    @property
    def is_balanced(self) -> bool:
        came_in = self.received + self.added
        went_out = self.passed + self.replaced + self.skipped + self.rejected + self.dropped
        return came_in == went_out

    def skip(self, records: Records, empty: ArrayLike) -> Records:
        """Count the empty records, and return the others."""
        self.skipped += int(np.count_nonzero(empty))
        return records.where(np.logical_not(empty))

    def drop(self, records: Records, unwanted: ArrayLike) -> Records:
        """Count the records that are sound, but that the user asked to leave out. Return the others."""
        self.dropped += int(np.count_nonzero(unwanted))
        return records.where(np.logical_not(unwanted))

    def reject(self, records: Records, reasons: Mapping[int, str]) -> Records:
        """Store the bad records, whose reasons are given by row, and return the others.

        Rejects count towards --max-rejected.
        """
        records, rejects = records.without(reasons)
        for reject in rejects:
            self.enter_reject(reject)
        return records

    def enter_reject(self, reject: Reject) -> None:
        self.rejected += 1
        self.on_reject(self, reject)


class Ledger:
    """The accounts of one run of the stages, and all else that they note for the shard's receipt."""

    def __init__(self, on_reject: Callable[[Reject], None]) -> None:
        self._on_reject = on_reject
        self.accounts: dict[str, Account] = {}
        self.tallies = Counts()  # what stages count beside records: bytes, tokens, truncations and the like
        self.lengths = np.zeros(LENGTH_BINS, np.int64)  # Entry i counts the documents of 2**i to 2**(i+1) - 1 tokens.

        # Reading
        self.source_bytes = 0  # read so far, as they are stored
        self.lines = 0  # in the last range
        self.read_as: Counter[str] = Counter()  # the number of files that were read in each way
        self.warning: str | None = None  # the first that a file gave
        self.member_splits: set[str] = set()  # the splits that archives hold
        self.has_held_out = False  # whether any record that was read is of a held-out split

        # Curation
        self.funnel: dict[str, FunnelStage] = {}
        self.scores: dict[str, list[Array]] = {}  # by the name of each --score, those of each batch
        self.redact: Callable[[str], str] = str  # It is applied to what is stored of rejected records.

        # --max-tokens
        self.is_cut_short = False
        self.held_out_tokens = 0
        self.watcher = ReadWatcher(self)

    def track(
        self, name: str, stage: Callable[[Batches, Account], Batches], batches: Batches
    ) -> Generator[Records, None, None]:
        """Open an account for a stage. Return its output, which is counted and timed, and has no empty batch."""
        account = Account(lambda account, reject: self.watcher.take_reject(account, reject))
        self.accounts[name] = account
        return _count_output(stage(_count_input(batches, account), account), account)

    def check(self) -> None:
        for name, account in self.accounts.items():
            if not account.is_balanced:
                raise ShardmillError(
                    f"the records of the {name} stage don't add up: {account}. This is a bug in shardmill; please "
                    "report it."
                )

    def counts(self) -> Counts:
        """Return the accounts as receipts store them: totals before the transform, and totals from it on."""
        accounts = list(self.accounts.values())
        transform = self.accounts.get("transform")
        boundary = list(self.accounts).index("transform") if transform else len(accounts)
        before, after = accounts[:boundary], accounts[boundary:]

        counts = copy.copy(self.tallies)
        counts.read = accounts[0].added
        counts.skipped = sum(account.skipped for account in before)
        counts.rejected = sum(account.rejected for account in before)
        counts.accepted = counts.read - counts.skipped - counts.rejected
        counts.transform_skipped = sum(account.skipped for account in after)
        counts.transform_rejected = sum(account.rejected for account in after)
        counts.dropped = sum(account.dropped for account in accounts)
        if transform:
            counts.transform_in = transform.received
            counts.transform_out = transform.passed
        return counts

    def store_reject(self, reject: Reject) -> None:
        self.tallies.rejected_bytes += reject.size
        self._on_reject(msgspec.structs.replace(reject, content=self.redact(reject.content)))


class ReadWatcher:
    """The ledger's listener for all that is read or rejected. It stores a reject at once, where `Overrun` waits."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def note_read(self, item: Records | Reject, split: str) -> None:
        """Take note of what a reader gave, before any stage has seen it."""

    def take_reject(self, account: Account, reject: Reject) -> None:
        self.ledger.store_reject(reject)


def length_histogram(lengths: Array) -> Array:
    """Return how many documents have 2**i to 2**(i+1) - 1 tokens, for each i."""
    _, bit_lengths = np.frexp(lengths[lengths > 0])  # The exponent is what `int.bit_length` gives.
    return np.bincount(bit_lengths - 1, minlength=LENGTH_BINS)


def _count_input(batches: Batches, account: Account) -> Batches:
    while True:
        records, seconds = _next_and_time(batches)
        account.seconds -= seconds  # Waiting for the stages before is none of this one's time.
        if records is None:
            return
        account.received += len(records)
        yield records


def _count_output(batches: Batches, account: Account) -> Generator[Records, None, None]:
    while True:
        records, seconds = _next_and_time(batches)
        account.seconds += seconds
        if records is None:
            return
        if len(records):
            account.passed += len(records)
            beat()
            yield records


def _next_and_time(batches: Batches) -> tuple[Records | None, float]:
    start = time.perf_counter()
    records = next(batches, None)
    return records, time.perf_counter() - start
