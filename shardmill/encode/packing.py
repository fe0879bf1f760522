"""Pack documents into rows of at most N tokens by best fit, a bounded window at a time."""

from bisect import bisect_left, insort
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.encode.tokens import Tokens
from shardmill.format.arrays import Array, list_array, running_total
from shardmill.format.layout import DOC_LENGTHS, INPUT_IDS, LOSS_MASK

WINDOW_TOKENS = 1 << 22
_WINDOW_DOCUMENTS = 1 << 17
_FULL_ENOUGH = 0.995


def token_columns(tokens: Tokens, edges: Array | None = None) -> dict[str, pa.Array]:
    edges = tokens.edges if edges is None else edges
    columns = {INPUT_IDS: list_array(edges, tokens.ids)}
    if tokens.mask is not None:
        columns[LOSS_MASK] = list_array(edges, tokens.mask)
    return columns


def divide(tokens: Tokens, length: int) -> Tokens:
    """With each longer document cut into parts of `length` tokens and a remainder."""
    parts = -(-tokens.lengths // length)
    within = np.arange(parts.sum()) - np.repeat(running_total(parts)[:-1], parts)
    starts = np.repeat(tokens.edges[:-1], parts) + within * length
    return Tokens(tokens.ids, np.append(starts, tokens.edges[-1]), tokens.mask)


def best_fit(lengths: Array, capacity: int) -> list[list[int]]:
    """Rows of document numbers. Longest first, each document goes where it leaves the least room."""
    rows: list[list[int]] = []
    open_rows: dict[int, list[int]] = {}  # by the room that they have left
    rooms: list[int] = []
    order = np.argsort(-lengths, kind="stable")
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row, room = len(rows), capacity
            rows.append([])
        else:
            room = rooms[place]
            row = open_rows[room].pop()
            if not open_rows[room]:
                del open_rows[room], rooms[place]
        rows[row].append(document)
        if room := room - length:
            if room not in open_rows:
                insort(rooms, room)
            open_rows.setdefault(room, []).append(row)
    return sorted(sorted(row) for row in rows)


class Packer:
    """Takes documents of 1 to `length` tokens. Windows depend on the documents alone."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._window = max(WINDOW_TOKENS, 8 * length)
        self._waiting: list[Tokens] = []
        self._tokens = self._documents = 0

    def add(self, tokens: Tokens) -> Iterator[pa.RecordBatch]:
        start = 0
        while start < len(tokens):
            full_at = int(np.searchsorted(tokens.edges, tokens.edges[start] + self._window - self._tokens))
            stop = min(full_at, start + _WINDOW_DOCUMENTS - self._documents, len(tokens))
            self._hold(tokens.slice(start, stop))
            if self._tokens >= self._window or self._documents >= _WINDOW_DOCUMENTS:
                yield self._pack(carry=True)
            start = stop

    def finish(self) -> Iterator[pa.RecordBatch]:
        if self._documents:
            yield self._pack(carry=False)

    def _hold(self, tokens: Tokens) -> None:
        self._waiting.append(tokens)
        self._tokens += len(tokens.ids)
        self._documents += len(tokens)

    def _pack(self, carry: bool) -> pa.RecordBatch:
        tokens = Tokens.join(self._waiting)
        self._waiting, self._tokens, self._documents = [], 0, 0
        lengths = tokens.lengths
        rows = best_fit(lengths, self._length)
        if carry:
            # The emptiest rows wait for the next window, whose documents may fill them.
            fills = [int(lengths[row].sum()) for row in rows]
            emptiest = sorted(range(len(rows)), key=fills.__getitem__)[: len(rows) // 4]
            waiting = {number for number in emptiest if fills[number] < _FULL_ENOUGH * self._length}
            documents = sorted(document for number in waiting for document in rows[number])
            if len(documents) <= _WINDOW_DOCUMENTS // 2:
                self._hold(_gather(tokens, documents))
                rows = [row for number, row in enumerate(rows) if number not in waiting]
        packed = _gather(tokens, [document for row in rows for document in row])
        row_edges = running_total(np.array([len(row) for row in rows]))
        columns = token_columns(packed, packed.edges[row_edges])
        return pa.record_batch(columns | {DOC_LENGTHS: list_array(row_edges, packed.lengths.astype(np.int32))})


def _gather(tokens: Tokens, documents: list[int]) -> Tokens:
    edges = tokens.edges.tolist()
    spans = [slice(edges[document], edges[document + 1]) for document in documents]
    masks = None if tokens.mask is None else [tokens.mask[span] for span in spans]
    return Tokens.of([tokens.ids[span] for span in spans], masks)
