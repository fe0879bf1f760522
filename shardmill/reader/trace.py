"""What one step of a stream held: the documents, or pieces of them, of each of its samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.arrays import offsets
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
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

    @property
    def row_in_split(self) -> int:
        return int(self.catalog.rows[: self.group].sum()) + self.row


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
