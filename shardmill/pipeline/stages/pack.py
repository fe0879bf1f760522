"""Pack documents into rows of at most N tokens by best fit, a bounded window at a time."""

from bisect import bisect_left, insort

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.format.columns import DOC_LENGTHS
from shardmill.format.manifest import StoredColumn
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.records.batch import Origins, Records
from shardmill.records.tokens import Tokens

WINDOW_TOKENS = 1 << 22
_WINDOW_DOCUMENTS = 1 << 17
_FULL_ENOUGH = 0.995


class Pack(Stage):
    def applies(self) -> bool:
        return self.recipe.encode.pack is not None

    def adds(self) -> list[StoredColumn]:
        return [StoredColumn(DOC_LENGTHS, "list<int32>")]

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        length, packers = self.recipe.encode.pack, {}
        assert length
        for records in batches:
            assert records.tokens is not None
            tokens, parts = _divide(records.tokens, length)
            context.ledger.tallies.documents += len(records)
            account.added += len(tokens) - len(records)
            context.ledger.tallies.divided += int(np.count_nonzero(parts > 1))
            if records.split not in packers:
                packers[records.split] = _Packer(length, records.split)
            yield from packers[records.split].add(tokens, records.origins[np.repeat(np.arange(len(records)), parts)])
        for packer in packers.values():
            yield from packer.finish()


def _divide(tokens: Tokens, length: int) -> tuple[Tokens, Array]:
    """Each document cut into parts of `length` tokens and a remainder, and how many parts each has."""
    parts = -(-tokens.lengths // length)
    within = np.arange(parts.sum()) - np.repeat(running_total(parts)[:-1], parts)
    starts = np.repeat(tokens.edges[:-1], parts) + within * length
    return Tokens(tokens.ids, np.append(starts, tokens.edges[-1]), tokens.mask), parts


def best_fit(lengths: Array, capacity: int) -> list[list[int]]:
    """Rows of document numbers. Longest first, each document goes where it leaves the fewest tokens free."""
    rows: list[list[int]] = []
    open_rows: dict[int, list[int]] = {}  # by the tokens that they have free
    free_sizes: list[int] = []
    order = np.argsort(-lengths, kind="stable")
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(free_sizes, length)
        if place == len(free_sizes):
            row, free = len(rows), capacity
            rows.append([])
        else:
            free = free_sizes[place]
            row = open_rows[free].pop()
            if not open_rows[free]:
                del open_rows[free], free_sizes[place]
        rows[row].append(document)
        if free := free - length:
            if free not in open_rows:
                insort(free_sizes, free)
            open_rows.setdefault(free, []).append(row)
    return sorted(sorted(row) for row in rows)


class _Packer:
    """Takes documents of 1 to `length` tokens. Windows depend on the documents alone."""

    def __init__(self, length: int, split: str) -> None:
        self._length, self._split = length, split
        self._window = max(WINDOW_TOKENS, 8 * length)
        self._waiting: list[tuple[Tokens, Origins]] = []
        self._tokens = self._documents = 0

    def add(self, tokens: Tokens, origins: Origins) -> Batches:
        start = 0
        while start < len(tokens):
            full_at = int(np.searchsorted(tokens.edges, tokens.edges[start] + self._window - self._tokens))
            stop = min(full_at, start + _WINDOW_DOCUMENTS - self._documents, len(tokens))
            self._hold(tokens[start:stop], origins[start:stop])
            if self._tokens >= self._window or self._documents >= _WINDOW_DOCUMENTS:
                yield self._pack(carry=True)
            start = stop

    def finish(self) -> Batches:
        if self._documents:
            yield self._pack(carry=False)

    def _hold(self, tokens: Tokens, origins: Origins) -> None:
        self._waiting.append((tokens, origins))
        self._tokens += len(tokens.ids)
        self._documents += len(tokens)

    def _pack(self, carry: bool) -> Records:
        tokens, origins = Tokens.join([t for t, _ in self._waiting]), Origins.join([o for _, o in self._waiting])
        self._waiting, self._tokens, self._documents = [], 0, 0
        lengths = tokens.lengths
        rows = best_fit(lengths, self._length)
        if carry:
            # The emptiest rows wait for the next window, whose documents may fill them.
            fills = [int(lengths[row].sum()) for row in rows]
            emptiest = sorted(range(len(rows)), key=fills.__getitem__)[: len(rows) // 4]
            waiting = {number for number in emptiest if fills[number] < _FULL_ENOUGH * self._length}
            held = np.array(sorted(document for number in waiting for document in rows[number]), np.int64)
            if len(held) <= _WINDOW_DOCUMENTS // 2:
                self._hold(tokens[held], origins[held])
                rows = [row for number, row in enumerate(rows) if number not in waiting]
        order = np.array([document for row in rows for document in row])
        row_edges = running_total(np.array([len(row) for row in rows]))
        return Records(origins[order], {}, tokens=tokens[order], split=self._split, row_edges=row_edges)
