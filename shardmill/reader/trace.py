"""What one step of a stream held, and where in the sources each of its documents was read."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.arrays import offsets
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.index import read_receipts
from shardmill.format.origins import LINE_IN_RANGE, read_origins
from shardmill.format.paths import inside
from shardmill.format.receipt import Receipt
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.io.groups import GroupReader
from shardmill.reader.order.legs import Leg
from shardmill.reader.order.schedule import PartSpan
from shardmill.reader.state import LegState, Settings, State

_GROUPS_KEPT = 16


@dataclass
class Piece:
    """A document, or as much of one as a sample has."""

    catalog: Catalog
    group: int
    row: int  # Its number within the row group.
    document: int  # Its number within the row. It is 0 unless the row is packed.
    values: dict[str, Any]
    files: list[str] = field(default_factory=list)  # Its source. If its shard stored no origins, all that it may be.
    place: str = ""  # Where it is in that source, such as "line 12".


def trace(datasets: list[Catalog], state: State, step: int) -> list[list[Piece]]:
    """Return the pieces of each sample of a global batch. The samples that fill up a last batch have none.

    `datasets` are searched, through all their versions, for the data that the state names.
    """
    begun = [leg for leg in state.all_legs if leg.since.step <= step]
    if not begun:
        first_step = state.all_legs[0].since.step
        raise UsageError(f"this state was continued at step {first_step:,}. Use one from before that.")
    leg = begun[-1]
    catalogs = [_find_part(datasets, leg, index) for index in range(len(leg.data))]

    @lru_cache(_GROUPS_KEPT)
    def read(catalog: Catalog, group: int) -> dict[str, pa.Array]:
        return GroupReader(catalog).read(group, catalog.columns)

    cut = _pieces_of_tokens if state.settings.seq_len else _pieces_of_row
    samples = []
    for spans in _spans_by_sample(catalogs, leg, state.settings, step):
        samples.append([piece for span in spans for piece in cut(span, read(span.part.catalog, span.group))])
    for catalog in catalogs:
        pieces = [piece for sample in samples for piece in sample if piece.catalog is catalog]
        if pieces:
            _add_origins(catalog, pieces)
    return samples


def _find_part(datasets: list[Catalog], leg: LegState, index: int) -> Catalog:
    for catalog in datasets:
        if found := catalog.with_content(leg.data[index].digest):
            return found
    if len(leg.data) > 1:
        what = f"part {index + 1} of this state's mix. Name all {len(leg.data)} datasets"
    else:
        what = "this state's data. Name its dataset"
    roots = dict.fromkeys(str(catalog.root) for catalog in datasets)
    raise UsageError(f"no version of {listed(roots)} holds {what}, or restore the version if gc removed it.")


def _spans_by_sample(catalogs: list[Catalog], saved: LegState, settings: Settings, step: int) -> list[list[PartSpan]]:
    leg = Leg(catalogs, [part.weight for part in saved.data], settings, saved.since, saved)
    return leg.schedule(range(settings.global_batch_size)).spans(step - leg.begin)


def _pieces_of_tokens(span: PartSpan, arrays: dict[str, pa.Array]) -> Iterator[Piece]:
    """Yield a piece for each row that a span of tokens reaches into."""
    catalog = span.part.catalog
    edges = offsets(arrays[INPUT_IDS])
    edges = edges - edges[0]
    first_row = int(edges.searchsorted(span.start, side="right")) - 1
    stop_row = int(edges.searchsorted(span.stop))
    for row in range(first_row, stop_row):
        row_start = int(edges[row])
        values = catalog.row(span.group, arrays, row)
        values = _cut(values, start=max(span.start - row_start, 0), stop=span.stop - row_start)
        yield Piece(catalog, span.group, row, document=0, values=values)


def _pieces_of_row(span: PartSpan, arrays: dict[str, pa.Array]) -> Iterator[Piece]:
    """Yield a piece for each document of a row."""
    catalog = span.part.catalog
    row = span.start
    values = catalog.row(span.group, arrays, row)
    if not catalog.pack:
        yield Piece(catalog, span.group, row, document=0, values=values)
        return
    edges = accumulate(values.pop(DOC_LENGTHS), initial=0)
    for document, (start, stop) in enumerate(pairwise(edges)):
        yield Piece(catalog, span.group, row, document=document, values=_cut(values, start, stop))


def _cut(values: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
    """Return a row with only these of its tokens."""
    return values | {name: values[name][start:stop] for name in (INPUT_IDS, LOSS_MASK) if name in values}


def _add_origins(catalog: Catalog, pieces: list[Piece]) -> None:
    """Set the `files` and `place` of each piece, from the receipt of the shard that wrote it."""
    assert catalog.manifest
    by_file = defaultdict(list)
    for piece in pieces:
        by_file[catalog.location_of(piece.group).url].append(piece)

    # A large source is read by several shards in turn, and each counts lines from its own start.
    # This counts the lines of the earlier ones. It is None if one of them didn't record its lines.
    lines_before: int | None = 0
    for receipt in read_receipts(catalog.root, catalog.manifest):
        if not receipt.sources[0].start:
            lines_before = 0
        by_row = _pieces_by_shard_row(catalog, receipt, by_file)
        if by_row:
            _add_shard_origins(catalog, receipt, by_row, lines_before)
        if lines_before is not None:
            lines_before = None if receipt.lines is None else lines_before + receipt.lines


def _pieces_by_shard_row(catalog: Catalog, receipt: Receipt, by_file: dict[str, list[Piece]]) -> dict[int, list[Piece]]:
    """Return the pieces that one shard wrote, by their row among all that it wrote to the split."""
    by_row = defaultdict(list)
    first_of_file = 0
    for file in receipt.files:
        if file.split != catalog.split:
            continue
        for piece in by_file.get(inside(catalog.root, file.path).url, ()):
            _, group_in_file = catalog.locate(piece.group)
            first_of_group = first_of_file + sum(file.group_rows[:group_in_file])
            by_row[first_of_group + piece.row].append(piece)
        first_of_file += sum(file.group_rows)
    return by_row


def _add_shard_origins(
    catalog: Catalog, receipt: Receipt, by_row: dict[int, list[Piece]], lines_before: int | None
) -> None:
    first_source = receipt.sources[0]
    if receipt.origins is None:
        place = f"bytes {first_source.start} to {first_source.end}" if len(receipt.sources) == 1 else "one of these"
        for pieces in by_row.values():
            for piece in pieces:
                piece.files = [source.url for source in receipt.sources]
                piece.place = place
        return

    documents_seen: Counter[int] = Counter()  # A packed row has an origin for each of its documents.
    for row, within, number in read_origins(catalog.root, receipt.origins, catalog.split, np.array(list(by_row))):
        if within.unit != LINE_IN_RANGE:
            place = f"{within.unit} {number}"
        elif lines_before is None:
            place = f"line {number} of those from byte {first_source.start} on"
        else:
            place = f"line {lines_before + number}"
        for piece in by_row[row]:
            if piece.document == documents_seen[row]:
                piece.files = [receipt.sources[within.source].url + within.member]
                piece.place = place
        documents_seen[row] += 1
