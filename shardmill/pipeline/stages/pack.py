"""Pack documents into rows of at most --pack tokens, by best fit.

Documents wait in a *pool* of bounded size. Each time it is full, it is packed into rows.
"""

from bisect import bisect_left, insort

import numpy as np

from shardmill.format.arrays import Array, running_total
from shardmill.format.columns import DOC_LENGTHS
from shardmill.format.manifest import StoredColumn
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import Origins, Records
from shardmill.records.tokens import Tokens

POOL_TOKENS = 1 << 22
_POOL_DOCUMENTS = 1 << 17
_LEAST_ROWS_IN_POOL = 8
_SMALLER_WITH_SPLIT_BY = 8  # There is then a pool for each of many splits.
_FULL_ENOUGH = 0.995  # A row with this share of its tokens doesn't wait for more documents.

Row = list[int]
"""The numbers of a row's documents."""


class Pack(StreamingStage):
    """The stage that packs each split's documents. One that is longer than a row is first cut into pieces."""

    def applies(self) -> bool:
        return self.recipe.encode.pack is not None

    def adds(self) -> list[StoredColumn]:
        return [StoredColumn(DOC_LENGTHS, "list<int32>")]

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        row_length = self.recipe.encode.pack
        assert row_length
        tallies = context.ledger.tallies
        divisor = _SMALLER_WITH_SPLIT_BY if self.recipe.read.split_by else 1
        packers: dict[str, _Packer] = {}
        for records in batches:
            assert records.tokens is not None
            pieces, piece_counts = cut_to_fit(records.tokens, row_length)
            tallies.documents += len(records)
            tallies.divided += int(np.count_nonzero(piece_counts > 1))
            account.added += len(pieces) - len(records)
            if records.split not in packers:
                packers[records.split] = _Packer(row_length, records.split, divisor)
            record_of_piece = np.repeat(np.arange(len(records)), piece_counts)
            yield from packers[records.split].add(pieces, records.origins[record_of_piece])
        for packer in packers.values():
            yield from packer.finish()


def cut_to_fit(tokens: Tokens, row_length: int) -> tuple[Tokens, Array]:
    """Cut each document into full rows and a remainder. Return the pieces, and how many each document has."""
    counts = (tokens.lengths + row_length - 1) // row_length
    first_piece_of_document = np.repeat(running_total(counts)[:-1], counts)
    number_in_document = np.arange(counts.sum()) - first_piece_of_document
    starts = np.repeat(tokens.edges[:-1], counts) + number_in_document * row_length
    return Tokens(tokens.ids, np.append(starts, tokens.edges[-1]), tokens.mask), counts


def best_fit(lengths: Array, capacity: int) -> list[Row]:
    """Pack documents of these lengths into rows. Longest first, each goes where it leaves the fewest tokens free."""
    rows: list[Row] = []
    rows_by_room: dict[int, list[int]] = {}  # the rows that aren't full, by the tokens that they have free
    rooms: list[int] = []  # the keys of `rows_by_room`, sorted
    longest_first = np.argsort(-lengths, kind="stable")
    for document, length in zip(longest_first.tolist(), lengths[longest_first].tolist(), strict=True):
        place = bisect_left(rooms, length)
        if place == len(rooms):  # No row has room.
            row = len(rows)
            room = capacity
            rows.append([])
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room]
                del rooms[place]
        rows[row].append(document)
        room -= length
        if room:
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(row)
    return sorted(sorted(row) for row in rows)


class _Packer:
    """Packs the documents of one split, each of which fits a row.

    Where a pool ends depends on the documents alone, and not on the batches that they come in. `divisor` makes the
    pool that many times smaller.
    """

    def __init__(self, row_length: int, split: str, divisor: int) -> None:
        self._row_length = row_length
        self._split = split
        self._most_tokens = max(POOL_TOKENS // divisor, _LEAST_ROWS_IN_POOL * row_length)
        self._most_documents = _POOL_DOCUMENTS // divisor
        self._pool: list[tuple[Tokens, Origins]] = []
        self._pooled_tokens = 0
        self._pooled_documents = 0

    def add(self, tokens: Tokens, origins: Origins) -> Batches:
        start = 0
        while start < len(tokens):
            token_room = self._most_tokens - self._pooled_tokens
            document_room = self._most_documents - self._pooled_documents
            full_at = int(np.searchsorted(tokens.edges, tokens.edges[start] + token_room))
            stop = min(full_at, start + document_room, len(tokens))
            self._put_in_pool(tokens[start:stop], origins[start:stop])
            if self._pooled_tokens >= self._most_tokens or self._pooled_documents >= self._most_documents:
                yield self._pack(is_last=False)
            start = stop

    def finish(self) -> Batches:
        if self._pooled_documents:
            yield self._pack(is_last=True)

    def _put_in_pool(self, tokens: Tokens, origins: Origins) -> None:
        self._pool.append((tokens, origins))
        self._pooled_tokens += len(tokens.ids)
        self._pooled_documents += len(tokens)

    def _empty_pool(self) -> tuple[Tokens, Origins]:
        all_tokens, all_origins = zip(*self._pool, strict=True)
        self._pool = []
        self._pooled_tokens = 0
        self._pooled_documents = 0
        return Tokens.join(all_tokens), Origins.join(all_origins)

    def _pack(self, *, is_last: bool) -> Records:
        tokens, origins = self._empty_pool()
        rows = best_fit(tokens.lengths, self._row_length)
        if not is_last:
            # The emptiest rows go back into the pool, since the next documents may fill them.
            unfinished = self._emptiest(rows, tokens.lengths)
            waiting = np.array(sorted(document for number in unfinished for document in rows[number]), np.int64)
            if len(waiting) <= self._most_documents // 2:  # More would leave too little room for new ones.
                self._put_in_pool(tokens[waiting], origins[waiting])
                rows = [row for number, row in enumerate(rows) if number not in unfinished]
        order = np.array([document for row in rows for document in row])
        row_edges = running_total(np.array([len(row) for row in rows]))
        return Records(origins[order], columns={}, tokens=tokens[order], split=self._split, row_edges=row_edges)

    def _emptiest(self, rows: list[Row], lengths: Array) -> set[int]:
        """Return the numbers of the rows that aren't full enough, among the emptiest quarter."""
        fills = [int(lengths[row].sum()) for row in rows]
        emptiest_first = sorted(range(len(rows)), key=lambda number: fills[number])
        quarter = emptiest_first[: len(rows) // 4]
        return {number for number in quarter if fills[number] < _FULL_ENOUGH * self._row_length}
