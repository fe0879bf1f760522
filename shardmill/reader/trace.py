"""What one step of a stream held, and where each piece of it was read."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.arrays import offsets
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.index import read_receipts
from shardmill.format.origins import LINE_IN_RANGE, read_origins
from shardmill.format.paths import inside
from shardmill.format.receipt import Receipt
from shardmill.reader.batcher import Batcher, RankSettings
from shardmill.reader.catalog import Catalog
from shardmill.reader.groups import GroupReader
from shardmill.reader.state import State


@dataclass
class Piece:
    """A document, or as much of one as a sample has."""

    catalog: Catalog
    group: int
    row: int  # within the group
    document: int  # within the row, which is not 0 only if that is packed
    values: dict[str, Any]
    files: list[str] = field(default_factory=list)  # several only where a shard has no origins
    place: str = ""


def trace(datasets: list[Catalog], state: State, step: int) -> list[list[Piece]]:
    """The samples of a global batch, in order. Filling has no pieces."""
    if step < state.continuation.step:
        raise UsageError(f"this state was continued at step {state.continuation.step:,}. Use one from before that.")
    catalogs = [_find(datasets, part.digest, number, len(state.data)) for number, part in enumerate(state.data, 1)]
    size = state.settings.global_batch_size
    local = RankSettings(0, 1, size, None, None, 0)
    weights, since = [part.weight for part in state.data], state.continuation
    schedule = Batcher(catalogs, weights, state.settings, since, local, step, state).schedule
    read = lru_cache(16)(lambda catalog, group: GroupReader(catalog).read(group, catalog.columns))
    cut = _cut_tokens if state.settings.seq_len else _cut_row
    samples: list[list[Piece]] = [[] for _ in range(size)]
    for sample, ranges in zip(samples, schedule.ranges(step - since.step), strict=True):
        for part, group, start, stop in ranges:
            sample += cut(part.catalog, group, read(part.catalog, group), start, stop)
    for catalog in catalogs:
        _add_origins(catalog, [piece for sample in samples for piece in sample if piece.catalog is catalog])
    return samples


def _find(datasets: list[Catalog], digest: str, number: int, parts: int) -> Catalog:
    if found := next(filter(None, (catalog.with_content(digest) for catalog in datasets)), None):
        return found
    what = (
        f"part {number} of this state's mix. Name all {parts} datasets"
        if parts > 1
        else "this state's data. Name its dataset"
    )
    raise UsageError(
        f"no version of {listed(dict.fromkeys(str(catalog.root) for catalog in datasets))} holds {what}, "
        "or restore the version if gc removed it."
    )


def _cut_tokens(catalog: Catalog, group: int, arrays: dict[str, Any], start: int, stop: int) -> Iterator[Piece]:
    edges = offsets(arrays[INPUT_IDS]) - offsets(arrays[INPUT_IDS])[0]
    for row in range(int(edges.searchsorted(start, side="right")) - 1, int(edges.searchsorted(stop))):
        span = slice(max(start - int(edges[row]), 0), stop - int(edges[row]))
        yield Piece(catalog, group, row, 0, _tokens(catalog.row(group, arrays, row), span))


def _cut_row(catalog: Catalog, group: int, arrays: dict[str, Any], row: int, _: int) -> Iterator[Piece]:
    values = catalog.row(group, arrays, row)
    if not catalog.pack:
        yield Piece(catalog, group, row, 0, values)
        return
    for document, span in enumerate(pairwise(accumulate(values.pop(DOC_LENGTHS), initial=0))):
        yield Piece(catalog, group, row, document, _tokens(values, slice(*span)))


def _tokens(values: dict[str, Any], span: slice) -> dict[str, Any]:
    return values | {name: values[name][span] for name in (INPUT_IDS, LOSS_MASK) if name in values}


def _add_origins(catalog: Catalog, pieces: list[Piece]) -> None:
    assert catalog.manifest
    by_file = defaultdict(list)
    for piece in pieces:
        by_file[catalog.locate(piece.group)[0].location.url].append(piece)
    lines: int | None = 0  # of the file that the next shard may go on with
    for receipt in read_receipts(catalog.root, catalog.manifest) if pieces else ():
        lines = lines if receipt.sources[0].start else 0
        by_row, first = defaultdict(list), 0
        for file in (file for file in receipt.files if file.split == catalog.split):
            for piece in by_file.get(inside(catalog.root, file.path).url, ()):
                by_row[first + sum(file.group_rows[: catalog.locate(piece.group)[1]]) + piece.row].append(piece)
            first += sum(file.group_rows)
        if by_row:
            _place(catalog, receipt, by_row, lines)
        lines = None if lines is None or receipt.lines is None else lines + receipt.lines


def _place(catalog: Catalog, receipt: Receipt, by_row: dict[int, list[Piece]], lines_before: int | None) -> None:
    first = receipt.sources[0]
    if receipt.origins is None:
        for piece in (piece for pieces in by_row.values() for piece in pieces):
            piece.files = [source.url for source in receipt.sources]
            piece.place = f"bytes {first.start} to {first.end}" if len(piece.files) == 1 else "one of these"
        return
    documents: Counter[int] = Counter()
    for row, within, number in read_origins(catalog.root, receipt.origins, catalog.split, np.array(list(by_row))):
        unit = within.unit.replace(LINE_IN_RANGE, "line")
        if unit == within.unit:
            place = f"{unit} {number}"
        elif lines_before is None:
            place = f"{unit} {number} of those from byte {first.start} on"
        else:
            place = f"{unit} {lines_before + number}"
        for piece in (piece for piece in by_row[row] if piece.document == documents[row]):
            piece.files, piece.place = [receipt.sources[within.source].url + within.member], place
        documents[row] += 1
