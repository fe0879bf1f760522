"""How a shard learns which of its documents are duplicates: a scan notes their keys, and a build reads the outcome.

A scan also stores a *mark* for each document that came to curation. Its low half is the verdict of the stages before
deduplication, so that the build need not judge the document again. Its high half is from the hash of the text, so that
the build notices if it reads other texts than the scan did. Where those stages edit texts, the scan stores the sizes
after each edit too, so that the build can fill in its funnel without editing the documents that it drops.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np

from shardmill.common.text import inert
from shardmill.curate.documents import Documents
from shardmill.dedup.drops import SHIFT_IN_SHARD, dropped_documents
from shardmill.dedup.keys import document_numbers, is_near, make_keys
from shardmill.dedup.sketches import are_alike
from shardmill.errors import ShardmillError
from shardmill.format.arrays import Array
from shardmill.format.receipt import Scan, SketchBlock, Slice
from shardmill.format.sidecar import SidecarWriter, read_entries, read_slice
from shardmill.records.batch import Records
from shardmill.storage import Location

_RUN_ENTRIES = 1 << 20
_VERDICT_BITS = 16


class Verdicts(msgspec.Struct, frozen=True, gc=False):
    """What building a shard needs to know of its scan, and of the comparison of all scans."""

    scan_key: str
    marks: list[Slice]
    sizes: list[Slice]
    drops: list[Slice]
    has_held_out: bool  # whether the scan read any record of a held-out split


@dataclass(frozen=True)
class Candidates:
    """The documents of one batch that the earlier stages of curation kept."""

    documents: Documents
    records: Records
    ranks: Array
    first: int  # the number within the shard of the batch's first document, kept or not
    verdicts: Array  # the earlier stages' verdict on every document of the batch, kept or not
    edited_sizes: Array  # a row for each of those, with the bytes of its text after each stage that edits


@dataclass(frozen=True)
class Recalled:
    """What is stored of the documents of one batch. Each array has an item for each, as in `Candidates`."""

    verdicts: Array
    edited_sizes: Array
    duplicates: Array  # as `Matcher.match` gives them


class Matcher(ABC):
    """It is shown each batch twice: whole, in `recall`, and then without what earlier stages dropped, in `match`."""

    def recall(self, documents: Documents, *, edits: int) -> Recalled | None:
        """Return what a scan has stored of a new batch, if anything. So many of the earlier stages edit texts."""
        return None

    @abstractmethod
    def match(self, candidates: Candidates) -> Array:
        """Return 1 for each exact duplicate, 2 for each near one, and 0 for any other candidate."""

    def finish(self) -> None:
        """Take note that the shard has been read to its end."""
        return


class SampleMatcher(Matcher):
    """Finds the duplicates within a preview. It holds every key in memory, and lets the first document win."""

    def __init__(self, *, near: bool) -> None:
        self._near = near
        self._texts: set[int] = set()
        self._last_with_band: dict[int, Array] = {}  # the sketch of the latest document that has each band

    def match(self, candidates: Candidates) -> Array:
        entries, sketches = make_keys(candidates.documents, candidates.ranks, first=0, near=self._near)
        sketch_of_row = {} if sketches is None else {int(row[0]): row[None, 1:] for row in sketches}
        reasons = np.zeros(len(candidates.verdicts), np.uint16)
        columns = (entries[:, 0].tolist(), document_numbers(entries).tolist(), is_near(entries).tolist())
        for key, row, is_band in zip(*columns, strict=True):
            if is_band:
                earlier = self._last_with_band.get(key)
                is_repeat = not reasons[row] and earlier is not None and are_alike(earlier, sketch_of_row[row])[0]
                self._last_with_band[key] = sketch_of_row[row]
            else:
                is_repeat = key in self._texts
                self._texts.add(key)
            if is_repeat:
                reasons[row] = 1 + is_band
        return reasons[candidates.documents.rows]


class Scanner(Matcher):
    """Writes a shard's marks and keys to a sidecar. It drops nothing, since it knows nothing of the other shards."""

    def __init__(self, sidecar: SidecarWriter, write_origins: Callable[[Records, Array], None], *, near: bool) -> None:
        self._sidecar = sidecar
        self._write_origins = write_origins
        self._near = near
        self._checks = np.zeros(0, np.uint32)  # of the batch in hand
        self._waiting = _Waiting()
        self._documents = 0
        self._marks: list[Slice] = []
        self._sizes: list[Slice] = []
        self._runs: list[Slice] = []
        self._sketches: list[SketchBlock] = []

    def recall(self, documents: Documents, *, edits: int) -> None:
        self._checks = _checks(documents)

    def match(self, candidates: Candidates) -> Array:
        documents = candidates.documents
        entries, sketches = make_keys(documents, candidates.ranks, candidates.first, near=self._near)
        waiting = self._waiting
        waiting.entries.append(entries)
        waiting.marks.append((self._checks << _VERDICT_BITS) | candidates.verdicts)
        if candidates.edited_sizes.size:
            waiting.sizes.append(candidates.edited_sizes)
        if sketches is not None and len(sketches):
            waiting.sketches.append(sketches)
        waiting.count += max(len(entries), len(candidates.verdicts))
        self._documents += len(candidates.verdicts)
        if waiting.count >= _RUN_ENTRIES:
            self._write_waiting()
        if len(documents):
            self._write_origins(candidates.records, candidates.first + documents.rows)
        return np.zeros(len(documents), np.uint16)

    def commit(self) -> Scan:
        self._write_waiting()
        return Scan(
            file=self._sidecar.commit(),
            documents=self._documents,
            marks=self._marks,
            runs=self._runs,
            sketches=self._sketches,
            sizes=self._sizes,
        )

    def _write_waiting(self) -> None:
        waiting = self._waiting
        if not waiting.count:
            return
        self._marks.append(self._sidecar.write([np.concatenate(waiting.marks)]))
        self._runs.append(self._sidecar.write_run(np.concatenate(waiting.entries), depth=0))
        if waiting.sizes:
            self._sizes.append(self._sidecar.write([np.concatenate(waiting.sizes)]))
        if waiting.sketches:
            rows = np.concatenate(waiting.sketches)
            pieces = self._sidecar.write([rows])
            self._sketches.append(SketchBlock(first=int(rows[0, 0]), words=rows.shape[1] - 1, pieces=pieces))
        self._waiting = _Waiting()


@dataclass
class _Waiting:
    """What a scanner has yet to write. Each list has an array for each batch."""

    marks: list[Array] = field(default_factory=list)
    sizes: list[Array] = field(default_factory=list)
    entries: list[Array] = field(default_factory=list)
    sketches: list[Array] = field(default_factory=list)
    count: int = 0  # of the entries, or of the documents where those are more


class _StoredNumbers:
    """Hands out the uint32 of some slices of a sidecar, in order, and fetches each slice when it is needed."""

    def __init__(self, root: Location, slices: list[Slice]) -> None:
        self._unread: Iterator[Array] = (read_slice(root, pieces, "<u4") for pieces in slices)
        self._fetched = np.zeros(0, np.uint32)

    def take(self, count: int) -> Array:
        """Return the next numbers, or fewer than `count` if they run out."""
        while len(self._fetched) < count:
            more = next(self._unread, None)
            if more is None:
                break
            self._fetched = np.concatenate([self._fetched, more])
        taken, self._fetched = np.split(self._fetched, [count])
        return taken


class Replayer(Matcher):
    """Gives a shard that is being built the marks and the drops that were stored for it, a batch at a time."""

    def __init__(self, root: Location, verdicts: Verdicts, shard_label: str) -> None:
        self._shard_label = shard_label
        self._marks = _StoredNumbers(root, verdicts.marks)
        self._sizes = _StoredNumbers(root, verdicts.sizes)
        self._unread_drops = (read_entries(root, pieces) for pieces in verdicts.drops)
        self._drops = np.zeros((0, 2), np.uint64)  # those that have been fetched and not yet used
        self._dropped = np.zeros(0, np.uint64)  # the document of each of `_drops`
        self._documents = 0  # how many have been recalled
        self._duplicates = np.zeros(0, np.uint16)  # of the batch in hand

    def recall(self, documents: Documents, *, edits: int) -> Recalled:
        count = len(documents)
        marks = self._marks.take(count)
        if not np.array_equal(marks >> _VERDICT_BITS, _checks(documents)):
            raise self._texts_differ()
        drops = self._take_drops_before(self._documents + count)
        self._duplicates = np.zeros(count, np.uint16)
        self._duplicates[dropped_documents(drops, SHIFT_IN_SHARD) - self._documents] = 1 + is_near(drops)
        self._documents += count
        return Recalled(
            verdicts=marks.astype(np.uint16),
            edited_sizes=self._sizes.take(count * edits).reshape(count, edits),
            duplicates=self._duplicates,
        )

    def match(self, candidates: Candidates) -> Array:
        duplicates: Array = self._duplicates[candidates.documents.rows]
        return duplicates

    def finish(self) -> None:
        if len(self._marks.take(1)):
            raise self._texts_differ()

    def _take_drops_before(self, document: int) -> Array:
        while not len(self._dropped) or self._dropped[-1] < document:
            more = next(self._unread_drops, None)
            if more is None:
                break
            self._drops = np.concatenate([self._drops, more])
            self._dropped = dropped_documents(self._drops, SHIFT_IN_SHARD)
        count = int(self._dropped.searchsorted(np.uint64(document)))
        taken, self._drops = np.split(self._drops, [count])
        self._dropped = self._dropped[count:]
        return taken

    def _texts_differ(self) -> ShardmillError:
        return ShardmillError(
            f"{inert(self._shard_label)} gave other texts than when it was scanned for duplicates. --dedup reads the "
            "sources twice, so they must be at rest, and a transform must give the same result each time. If you mend "
            "that in a module that it imports, pass a new --transform-version."
        )


def _checks(documents: Documents) -> Array:
    """Return 16 bits of each document's hash."""
    checks: Array = documents.hashes[:, 0].astype(np.uint32) >> _VERDICT_BITS
    return checks
