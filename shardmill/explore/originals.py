"""Find the document that a dropped duplicate repeats, and where the two differ.

A kept shard's duplicate may repeat another document than when the shard was built. So the original is not stored with
the example, and is looked up in the version's drops.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

from shardmill.dedup.drops import SHIFT_IN_SHARD, dropped_documents, originals_of
from shardmill.dedup.keys import NEAR
from shardmill.explore.texts import Texts
from shardmill.explore.upstream import Upstreams
from shardmill.explore.version import Address, Place, StoredShard, Version
from shardmill.format.dropped import SHOWN_OF_NEAR_DUPLICATE, Dropped
from shardmill.format.origins import SCANNED_SPLIT
from shardmill.format.sidecar import ScannedShard, read_duplicates, read_entries
from shardmill.records.batch import SHOWN_CONTENT

_STAGE = "dedup"
_DROP_LISTS_HELD = 64
_WORDS_COMPARED = 2000
_WORDS_AROUND = 5
_WORDS_SHOWN = 30
_DIFFERENCES_SHOWN = 5


class Difference(NamedTuple):
    """One place where two texts differ, with the words that both have before and after it."""

    before: str
    in_duplicate: str
    in_original: str
    after: str


@dataclass(frozen=True)
class Original:
    """Where a document was read. The other fields are set only if the dataset has the document."""

    place: Place
    address: Address | None = None
    content: str | None = None
    differences: list[Difference] = field(default_factory=list)  # the first few, from a near-duplicate

    def as_json(self) -> dict[str, Any]:
        split, row, _ = self.address or (None, None, None)
        fields = {"file": self.place.file, "position": self.place.position, "split": split, "row": row}
        differences = {"differences": [one._asdict() for one in self.differences]} if self.differences else {}
        return {**fields, "content": self.content, **differences}


class OriginalFinder:
    """Looks up originals in one version."""

    def __init__(self, version: Version, upstreams: Upstreams) -> None:
        self._upstreams = upstreams
        self._drops_of = lru_cache(_DROP_LISTS_HELD)(partial(read_entries, version.root))
        self._version = version
        self._texts = Texts(version)

    def find(self, shard: StoredShard, dropped: Dropped) -> Original | None:
        """Return the original of an example from this shard, or None if it wasn't dropped as a duplicate."""
        if dropped.stage != _STAGE:
            return None
        scanned, document = self._locate(self._number_of_original(shard, dropped))
        holder = next((other for other in self._version.shards if other.receipt.scan_key == scanned.key), None)
        if holder is None:
            return Original(Place(("the sources",), "the part that --max-tokens left out"))
        assert scanned.origins
        within, number = self._version.origins(scanned.origins).of_row(SCANNED_SPLIT, document)[0]
        place = holder.place(within, number)
        # The records that a transform made of one batch share a position, so they can't be told apart.
        addresses = self._version.addresses_of(holder, within, number) if place.number is not None else []
        place = self._upstreams.raw_place(self._version, place)
        if not addresses:  # The original may have been dropped in its turn.
            return Original(place)
        text = self._texts.of_document(self._texts.document(addresses[0]))
        differences = differences_between(dropped.content, text) if dropped.reason == NEAR else []
        return Original(place, addresses[0], text[:SHOWN_CONTENT], differences)

    @cached_property
    def _scanned(self) -> list[ScannedShard]:
        assert self._version.manifest.duplicates
        return read_duplicates(self._version.root, self._version.manifest.duplicates).shards

    def _number_of_original(self, shard: StoredShard, dropped: Dropped) -> int:
        """Return the original's number among the documents of all shards."""
        scanned = next(one for one in self._scanned if one.key == shard.receipt.scan_key)
        for pieces in scanned.drops:
            drops = self._drops_of(pieces)
            for number in originals_of(drops[dropped_documents(drops, SHIFT_IN_SHARD) == dropped.document]):
                return int(number)
        raise AssertionError("a shard's key covers its drops, so each example is among them")

    def _locate(self, number: int) -> tuple[ScannedShard, int]:
        """Return the shard that has the document with this number, and the document's number within it."""
        first_documents = list(accumulate((shard.documents for shard in self._scanned), initial=0))
        place = bisect_right(first_documents, number) - 1
        return self._scanned[place], number - first_documents[place]


def differences_between(duplicate: str, original: str) -> list[Difference]:
    """Return the first places where the words of two texts differ. The duplicate's text may have been cut short."""
    ours, theirs = duplicate.split()[:_WORDS_COMPARED], original.split()[:_WORDS_COMPARED]
    is_cut = len(duplicate) in (SHOWN_CONTENT, SHOWN_OF_NEAR_DUPLICATE) or _WORDS_COMPARED in (len(ours), len(theirs))
    differences = []
    for kind, start, end, their_start, their_end in SequenceMatcher(None, ours, theirs).get_opcodes():
        if kind != "equal" and not (is_cut and end == len(ours)):
            difference = Difference(
                before=" ".join(ours[max(start - _WORDS_AROUND, 0) : start]),
                in_duplicate=_some_of(ours[start:end]),
                in_original=_some_of(theirs[their_start:their_end]),
                after=" ".join(ours[end : end + _WORDS_AROUND]),
            )
            differences.append(difference)
    return differences[:_DIFFERENCES_SHOWN]


def _some_of(words: list[str]) -> str:
    return " ".join(words[:_WORDS_SHOWN]) + (" …" if len(words) > _WORDS_SHOWN else "")
