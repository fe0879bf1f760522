"""Find the document that a dropped duplicate repeats.

A kept shard's duplicate may repeat another document than when the shard was built. So the original is not stored with
the example, and is looked up in the version's drops.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from shardmill.curate.documents import read_documents
from shardmill.dedup.drops import SHIFT_IN_SHARD, dropped_documents, originals_of
from shardmill.format.columns import DOC_LENGTHS
from shardmill.format.funnel import Dropped
from shardmill.format.manifest import Manifest, id_columns
from shardmill.format.origins import LINE_IN_RANGE, Within, find_origin, read_origins
from shardmill.format.receipt import Receipt
from shardmill.format.sidecar import ScannedShard, read_duplicates, read_entries
from shardmill.options import EncodeOptions
from shardmill.options.shape import ColumnRole, shape_of
from shardmill.reader.dataset import Dataset
from shardmill.records.batch import SHOWN_CONTENT, TRANSFORMED
from shardmill.sources.columns import match_name
from shardmill.storage import Location
from shardmill.tasks.dedup.scan import SCANNED_SPLIT

_STAGE = "dedup"


@dataclass(frozen=True)
class Original:
    """Where a document was read. The last three fields are None unless the dataset has the document."""

    file: str
    position: str
    split: str | None = None
    row: int | None = None
    content: str | None = None


class OriginalFinder:
    """Looks up originals in one version. `receipts` are the rows of its index."""

    def __init__(self, root: Location, manifest: Manifest, receipts: list[Receipt]) -> None:
        self._root = root
        self._manifest = manifest
        self._receipts = receipts

    def find(self, receipt: Receipt, dropped: Dropped) -> Original | None:
        """Return the original of an example from this receipt's shard, or None if it wasn't dropped as a duplicate."""
        if dropped.stage != _STAGE:
            return None
        scanned, document = self._locate(self._number_of_original(receipt, dropped))
        holder = next((other for other in self._receipts if other.scan_key == scanned.key), None)
        if holder is None:
            return Original("the sources", "the part that --max-tokens left out")
        assert scanned.origins
        _, within, number = next(read_origins(self._root, scanned.origins, SCANNED_SPLIT, np.array([document])))
        original = Original(
            file=holder.sources[within.source].url + within.member,
            position=self._describe_position(holder, within, number),
        )
        return self._with_stored_row(original, holder, within, number)

    @cached_property
    def _scanned(self) -> list[ScannedShard]:
        assert self._manifest.duplicates
        return read_duplicates(self._root, self._manifest.duplicates).shards

    def _number_of_original(self, receipt: Receipt, dropped: Dropped) -> int:
        """Return the original's number among the documents of all shards."""
        scanned = next(shard for shard in self._scanned if shard.key == receipt.scan_key)
        for pieces in scanned.drops:
            drops = read_entries(self._root, pieces)
            for number in originals_of(drops[dropped_documents(drops, SHIFT_IN_SHARD) == dropped.document]):
                return int(number)
        raise AssertionError("a shard's key covers its drops, so each example is among them")

    def _locate(self, number: int) -> tuple[ScannedShard, int]:
        """Return the shard that has the document with this number, and the document's number within it."""
        first_documents = list(accumulate((shard.documents for shard in self._scanned), initial=0))
        place = bisect_right(first_documents, number) - 1
        return self._scanned[place], number - first_documents[place]

    def _describe_position(self, receipt: Receipt, within: Within, number: int) -> str:
        if within.unit != LINE_IN_RANGE:
            return f"{within.unit} {number}"
        own_range = receipt.sources[0]
        lines_before = 0
        for other in self._receipts:
            other_range = other.sources[-1]
            if other_range.url == own_range.url and other_range.end <= own_range.start:
                lines_before += other.lines or 0
        return f"line {lines_before + number}"

    def _with_stored_row(self, original: Original, receipt: Receipt, within: Within, number: int) -> Original:
        # The records that a transform made of one batch share a position, so they can't be told apart.
        if receipt.origins is None or within.unit.startswith(TRANSFORMED):
            return original
        found = find_origin(self._root, receipt.origins, within, number)
        if found is None:  # The original was dropped in its turn.
            return original
        split, row_in_shard, document_in_row = found
        earlier = self._receipts[: self._receipts.index(receipt)]
        rows_before = sum(sum(file.group_rows) for other in earlier for file in other.files if file.split == split)
        row = rows_before + row_in_shard
        content = self._stored_text(split, row, document_in_row)
        return replace(original, split=split, row=row, content=content[:SHOWN_CONTENT])

    def _stored_text(self, split: str, row: int, document_in_row: int) -> str:
        dataset = Dataset(self._root.url, split, self._manifest.version, self._root.options)
        values = dataset[row]
        if not self._manifest.tokenizer:
            return _judged_text(values, self._manifest.recipe)
        ids = values[id_columns(self._manifest.schema)[0]]
        edges = list(accumulate(values.get(DOC_LENGTHS, [len(ids)]), initial=0))
        document = ids[edges[document_in_row] : edges[document_in_row + 1]]
        return dataset.decode(document[:SHOWN_CONTENT])


def _judged_text(row: dict[str, Any], recipe: dict[str, Any]) -> str:
    """Return a stored row's text as curation saw it, or else the whole row if none of those columns was kept."""
    options = {name: value for name, value in recipe.items() if name in EncodeOptions.model_fields}
    shape = shape_of(EncodeOptions.model_construct(**options), recipe.get("text_column", "text"))
    columns = {}
    for role, name in shape.columns.items():
        if stored_name := match_name(name, row):
            columns[role] = [row[stored_name]]
    if set(columns) == {ColumnRole.TEXT}:
        return str(columns[ColumnRole.TEXT][0])
    documents, _ = read_documents(columns, is_chat=shape.is_chat)
    text = documents.bodies[0].as_py() if len(documents) else ""
    return text or str(row)
