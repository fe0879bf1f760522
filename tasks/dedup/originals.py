"""Find examples of what a version dropped, and for a duplicate the document that it repeats."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np

from shardmill.curate.documents import read_documents
from shardmill.format.columns import DOC_LENGTHS
from shardmill.format.funnel import EXAMPLES, Dropped
from shardmill.format.index import read_checked, read_receipts
from shardmill.format.manifest import Manifest, id_columns
from shardmill.format.origins import LINE_IN_RANGE, Within, find_origin, read_origins
from shardmill.format.receipt import Receipt
from shardmill.format.sidecar import ScannedShard, read_duplicates, read_slice
from shardmill.reader.dataset import Dataset
from shardmill.records.batch import SHOWN_CONTENT
from shardmill.sources.columns import match_name
from shardmill.storage import Location


@dataclass(frozen=True)
class Original:
    file: str
    position: str
    split: str | None = None  # These three are None unless the dataset has the document.
    row: int | None = None
    content: str | None = None


def find_examples(root: Location, manifest: Manifest) -> list[tuple[Dropped, Original | None]]:
    """The first few of each reason, in the funnel's order."""
    order = [(stage.stage, loss.reason) for stage in manifest.funnel for loss in stage.dropped]
    receipts, shown, found = list(read_receipts(root, manifest)), Counter[tuple[str, str]](), []
    originals = _Originals(root, manifest, receipts)
    for receipt in receipts:
        reasons = [(stage.stage, loss.reason) for stage in receipt.funnel for loss in stage.dropped]
        if receipt.dropped and any(shown[reason] < EXAMPLES for reason in reasons):
            for example in msgspec.json.Decoder(Dropped).decode_lines(read_checked(root, receipt.dropped)):
                shown[example.stage, example.reason] += 1
                if shown[example.stage, example.reason] <= EXAMPLES:
                    found.append((example, originals.of(receipt, example) if example.stage == "dedup" else None))
    return sorted(found, key=lambda pair: order.index((pair[0].stage, pair[0].reason)))


class _Originals:
    """A kept shard's duplicate may repeat another document than when it was built, so this is looked up afresh."""

    def __init__(self, root: Location, manifest: Manifest, receipts: list[Receipt]) -> None:
        self._root, self._manifest, self._receipts = root, manifest, receipts

    @cached_property
    def _shards(self) -> list[ScannedShard]:
        assert self._manifest.duplicates
        return read_duplicates(self._root, self._manifest.duplicates).shards

    def of(self, receipt: Receipt, example: Dropped) -> Original:
        own = next(shard for shard in self._shards if shard.key == receipt.scan_key)
        pieces = (read_slice(self._root, part, "<u8").reshape(-1, 2) for part in own.drops)
        number = next(int(drop[1]) for drops in pieces for drop in drops[drops[:, 0] >> 1 == example.document])
        starts = list(accumulate((shard.documents for shard in self._shards), initial=0))
        shard = self._shards[place := bisect_right(starts, number) - 1]
        assert shard.origins
        _, within, position = next(read_origins(self._root, shard.origins, "", np.array([number - starts[place]])))
        held = next((other for other in self._receipts if other.scan_key == shard.key), None)
        if held is None:
            return Original("the sources", "the part that --max-tokens left out")
        file = held.sources[within.source].url + within.member
        return Original(file, self._position(held, within, position), *self._stored(held, within, position))

    def _position(self, receipt: Receipt, within: Within, number: int) -> str:
        if within.unit != LINE_IN_RANGE:
            return f"{within.unit} {number}"
        first = receipt.sources[0]
        before = (r for r in self._receipts if r.sources[-1].url == first.url and r.sources[-1].end <= first.start)
        return f"line {number + sum(other.lines or 0 for other in before)}"

    def _stored(self, receipt: Receipt, within: Within, number: int) -> tuple[str, int, str] | tuple[None, None, None]:
        """It may have been dropped in its turn. Nor can one be told among the records that a transform made."""
        origins = None if within.unit.startswith("transformed") else receipt.origins
        if not (origins and (found := find_origin(self._root, origins, within, number))):
            return None, None, None
        split, row, document = found
        earlier = self._receipts[: self._receipts.index(receipt)]
        row += sum(sum(file.group_rows) for other in earlier for file in other.files if file.split == split)
        dataset = Dataset(self._root.url, split, self._manifest.version, self._root.options)
        values = dataset[row]
        if not self._manifest.tokenizer:
            return split, row, _judged_text(values, self._manifest.recipe)[:SHOWN_CONTENT]
        ids = values[id_columns(self._manifest.schema)[0]]
        start, end = list(pairwise(accumulate(values.get(DOC_LENGTHS, [len(ids)]), initial=0)))[document]
        return split, row, dataset.decode(ids[start:end][:SHOWN_CONTENT])[:SHOWN_CONTENT]


def _judged_text(row: dict[str, Any], recipe: dict[str, Any]) -> str:
    """As curation saw it, or else the whole row, if those columns were not all kept."""
    names = {key.removesuffix("_column"): name for key, name in recipe.items() if key.endswith("_column") and name}
    if names.keys() & {"messages", "prompt", "chosen"}:
        names.pop("text", None)
    else:
        names.setdefault("text", "text")
    found = {part: [row[column]] for part, name in names.items() if (column := match_name(name, row))}
    if set(found) == {"text"}:
        return str(found["text"][0])
    documents = read_documents(found, is_chat="messages" in found or bool(recipe.get("chat")))[0]
    return (documents.bodies[0].as_py() if len(documents) else "") or str(row)
