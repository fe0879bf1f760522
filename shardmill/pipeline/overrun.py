"""Keep what is read past --max-tokens from deciding whether a build fails.

Records are read and parsed a block at a time, so some that lie past the limit have been judged before the limit is
reached. How many depends on where the shard began. So a bad one among them is no reject, and none of them counts
towards the share of rejects.
"""

from collections import deque

from shardmill.format.receipt import Reject
from shardmill.format.splits import is_training
from shardmill.pipeline.ledger import Account, Ledger, ReadWatcher
from shardmill.records.batch import Origins, Records

_MOST_HELD = 100_000  # rejects. That is more than one block can hold, unless its lines average under ten bytes.


class Overrun(ReadWatcher):
    """Holds back a shard's latest rejects until it is known on which side of the limit they lie.

    Call `reach` with the record that reaches the limit, if one does, and `finish` at the end.
    """

    def __init__(self, ledger: Ledger, *, is_reached: bool) -> None:
        super().__init__(ledger)
        self.is_reached = is_reached
        self._held: deque[tuple[Account, Reject]] = deque()
        self._last_batch: Origins | None = None
        self._is_training_in_hand = True

    def note_read(self, item: Records | Reject, split: str) -> None:
        self._is_training_in_hand = is_training(split)
        if isinstance(item, Records):
            self._last_batch = item.origins
            if self._is_past_limit:
                self._count_as_past(len(item), int(item.origins.sizes.sum()))

    def take_reject(self, account: Account, reject: Reject) -> None:
        if self._is_past_limit:
            self._withdraw(account, reject)
            return
        self._held.append((account, reject))
        if len(self._held) > _MOST_HELD:
            _, oldest = self._held.popleft()
            self.ledger.store_reject(oldest)

    def reach(self, origins: Origins, row: int) -> None:
        """Note that the record in this row reaches or passes the limit. It was made of the last batch that was read."""
        batch = self._last_batch
        assert batch is not None
        self.is_reached = True
        # The records of a transform that changes their number can be traced only to their batch as a whole.
        last_position = batch.positions[-1] if origins.files[row].is_transformed else origins.positions[row]
        is_past = batch.positions > last_position
        self._count_as_past(int(is_past.sum()), int(batch.sizes[is_past].sum()))
        while self._held:
            account, reject = self._held.popleft()
            if reject.file == origins.url(row) and reject.number > last_position:
                self._withdraw(account, reject)
            else:
                self.ledger.store_reject(reject)

    def finish(self) -> None:
        for _, reject in self._held:
            self.ledger.store_reject(reject)

    @property
    def _is_past_limit(self) -> bool:
        return self.is_reached and self._is_training_in_hand

    def _withdraw(self, account: Account, reject: Reject) -> None:
        account.rejected -= 1
        if account is self.ledger.accounts["read"]:  # It was never a record, and so is as good as unread.
            account.added -= 1
            self.ledger.tallies.read_bytes -= reject.size
        else:
            account.dropped += 1

    def _count_as_past(self, records: int, size: int) -> None:
        self.ledger.tallies.past_limit += records
        self.ledger.tallies.past_limit_bytes += size
