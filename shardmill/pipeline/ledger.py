"""Where every record of a shard went, stage by stage."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from shardmill.common.watchdog import beat
from shardmill.errors import ShardmillError
from shardmill.format.funnel import Dropped, FunnelStage
from shardmill.format.receipt import Counts, Reject
from shardmill.records.batch import Batches, Records

LENGTH_BINS = 32


@dataclass
class Account:
    """One stage's records. The ledger counts those that go in and out, and the stage tells it of all others."""

    on_reject: Callable[[Reject], None] = field(repr=False)
    received: int = 0
    added: int = 0  # read from a file, or made from other records
    passed: int = 0
    replaced: int = 0  # given up for those that were made from them
    skipped: int = 0
    rejected: int = 0
    dropped: int = 0
    seconds: float = 0.0

    def skip(self, records: Records, empty: ArrayLike) -> Records:
        """The records that aren't empty."""
        self.skipped += int(np.count_nonzero(empty))
        return records.where(np.logical_not(empty))

    def drop(self, records: Records, unwanted: ArrayLike) -> Records:
        """The records that are wanted. The others are sound, and are left out because the user asked for that."""
        self.dropped += int(np.count_nonzero(unwanted))
        return records.where(np.logical_not(unwanted))

    def reject(self, records: Records, reasons: Mapping[int, str]) -> Records:
        """The records that have no reason against them. The others are stored, and count towards --max-rejected."""
        records, rejects = records.without(reasons)
        for reject in rejects:
            self.enter_reject(reject)
        return records

    def enter_reject(self, reject: Reject) -> None:
        self.rejected += 1
        self.on_reject(reject)


class Ledger:
    def __init__(self, on_reject: Callable[[Reject], None]) -> None:
        self.accounts: dict[str, Account] = {}
        self.tallies = Counts()  # what stages count beside records: bytes, tokens, truncations and the like
        self.lengths = np.zeros(LENGTH_BINS, np.int64)
        self.source_bytes = 0  # read so far, as they are stored
        self.lines = 0  # in the last range
        self.read_as: Counter[str] = Counter()  # files, by how they were read
        self.warning: str | None = None  # the first
        self.is_cut_short = False  # by a limit on tokens
        self.funnel: dict[str, FunnelStage] = {}
        self.examples: list[Dropped] = []
        self._on_reject = on_reject

    def track(
        self, name: str, stage: Callable[[Batches, Account], Batches], batches: Batches
    ) -> Generator[Records, None, None]:
        """A stage's output, counted and timed, with no empty batch."""
        account = self.accounts[name] = Account(self._reject)
        return _passed(stage(_received(batches, account), account), account)

    def check(self) -> None:
        for name, a in self.accounts.items():
            if a.received + a.added != a.passed + a.replaced + a.skipped + a.rejected + a.dropped:
                raise ShardmillError(
                    f"the records of the {name} stage don't add up: {a}. This is a bug in shardmill; please report it."
                )

    def counts(self) -> Counts:
        """The accounts as receipts store them: totals before the transform, and totals from it on."""
        counts, transform = copy.copy(self.tallies), self.accounts.get("transform")
        accounts = list(self.accounts.values())
        cut = list(self.accounts).index("transform") if transform else len(accounts)
        counts.read = accounts[0].added
        counts.skipped = sum(account.skipped for account in accounts[:cut])
        counts.rejected = sum(account.rejected for account in accounts[:cut])
        counts.transform_skipped = sum(account.skipped for account in accounts[cut:])
        counts.transform_rejected = sum(account.rejected for account in accounts[cut:])
        counts.accepted = counts.read - counts.skipped - counts.rejected
        counts.dropped = sum(account.dropped for account in accounts)
        if transform:
            counts.transform_in, counts.transform_out = transform.received, transform.passed
        return counts

    def _reject(self, reject: Reject) -> None:
        self.tallies.rejected_bytes += reject.size
        self._on_reject(reject)


def _timed(batches: Batches, account: Account, sign: int) -> Batches:
    while True:
        start = time.perf_counter()
        records = next(batches, None)
        account.seconds += sign * (time.perf_counter() - start)
        if records is None:
            return
        yield records


def _received(batches: Batches, account: Account) -> Batches:
    for records in _timed(batches, account, -1):  # waiting for the stages before is none of this one's time
        account.received += len(records)
        yield records


def _passed(batches: Batches, account: Account) -> Generator[Records, None, None]:
    for records in filter(len, _timed(batches, account, 1)):
        account.passed += len(records)
        beat()
        yield records
