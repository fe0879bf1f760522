"""How a shard learns which of its documents are duplicates: a scan notes their keys, and a build reads the outcome.

A scan also stores a *mark* for each document that came to curation. Its low half is the verdict of the stages before
deduplication, so that the build need not judge the document again. Its high half is from the hash of the text, so that
the build notices if it reads other texts than the scan did.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from shardmill.common.text import inert
from shardmill.curate.documents import Documents
from shardmill.dedup.drops import SHIFT_IN_SHARD, dropped_documents
from shardmill.dedup.keys import document_numbers, is_near, make_entries
from shardmill.errors import ShardmillError
from shardmill.format.arrays import Array
from shardmill.format.receipt import Scan, Slice
from shardmill.format.sidecar import SidecarWriter, read_entries, read_slice
from shardmill.records.batch import Records
from shardmill.storage import Location

_RUN_ENTRIES = 1 << 20
_VERDICT_BITS = 16


class Verdicts(msgspec.Struct, frozen=True, gc=False):
    """What building a shard needs to know of its scan, and of the comparison of all scans."""

    scan_key: str
    marks: list[Slice]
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


class Matcher(ABC):
    """It is shown each batch twice: whole, in `recall`, and then without what earlier stages dropped, in `match`."""

    def recall(self, documents: Documents) -> Array | None:
        """Return the earlier stages' verdicts on a new batch, if a scan has stored them."""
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
        self._seen: set[int] = set()

    def match(self, candidates: Candidates) -> Array:
        entries = make_entries(candidates.documents, candidates.ranks, first=0, near=self._near)
        reasons = np.zeros(len(candidates.verdicts), np.uint16)
        columns = (entries[:, 0].tolist(), document_numbers(entries).tolist(), is_near(entries).tolist())
        for key, row, near in zip(*columns, strict=True):
            if key in self._seen and not reasons[row]:
                reasons[row] = 1 + near
            self._seen.add(key)
        return reasons[candidates.documents.rows]


class Scanner(Matcher):
    """Writes a shard's marks and keys to a sidecar. It drops nothing, since it knows nothing of the other shards."""

    def __init__(self, sidecar: SidecarWriter, write_origins: Callable[[Records, Array], None], *, near: bool) -> None:
        self._sidecar = sidecar
        self._write_origins = write_origins
        self._near = near
        self._checks = np.zeros(0, np.uint32)  # of the batch in hand
        self._waiting_marks: list[Array] = []
        self._waiting_entries: list[Array] = []
        self._waiting = 0
        self._documents = 0
        self._marks: list[Slice] = []
        self._runs: list[Slice] = []

    def recall(self, documents: Documents) -> None:
        self._checks = _checks(documents)

    def match(self, candidates: Candidates) -> Array:
        documents = candidates.documents
        entries = make_entries(documents, candidates.ranks, candidates.first, near=self._near)
        self._waiting_entries.append(entries)
        self._waiting_marks.append((self._checks << _VERDICT_BITS) | candidates.verdicts)
        self._documents += len(candidates.verdicts)
        self._waiting += max(len(entries), len(candidates.verdicts))
        if self._waiting >= _RUN_ENTRIES:
            self._write_waiting()
        if len(documents):
            self._write_origins(candidates.records, candidates.first + documents.rows)
        return np.zeros(len(documents), np.uint16)

    def commit(self) -> Scan:
        self._write_waiting()
        return Scan(file=self._sidecar.commit(), documents=self._documents, marks=self._marks, runs=self._runs)

    def _write_waiting(self) -> None:
        if not self._waiting:
            return
        self._marks.append(self._sidecar.write([np.concatenate(self._waiting_marks)]))
        self._runs.append(self._sidecar.write_run(np.concatenate(self._waiting_entries), depth=0))
        self._waiting_marks = []
        self._waiting_entries = []
        self._waiting = 0


class Replayer(Matcher):
    """Gives a shard that is being built the marks and the drops that were stored for it, a batch at a time."""

    def __init__(self, root: Location, verdicts: Verdicts, shard_label: str) -> None:
        self._shard_label = shard_label
        self._unread_marks = (read_slice(root, pieces, "<u4") for pieces in verdicts.marks)
        self._unread_drops = (read_entries(root, pieces) for pieces in verdicts.drops)
        # These hold what has been fetched and not yet used.
        self._marks = np.zeros(0, np.uint32)
        self._drops = np.zeros((0, 2), np.uint64)
        self._dropped = np.zeros(0, np.uint64)  # the document of each of `_drops`

    def recall(self, documents: Documents) -> Array:
        marks = self._take_marks(len(documents))
        if not np.array_equal(marks >> _VERDICT_BITS, _checks(documents)):
            raise self._texts_differ()
        return marks.astype(np.uint16)

    def match(self, candidates: Candidates) -> Array:
        drops = self._take_drops_before(candidates.first + len(candidates.verdicts))
        rows = dropped_documents(drops, SHIFT_IN_SHARD) - candidates.first
        reasons = np.zeros(len(candidates.verdicts), np.uint16)
        reasons[rows] = 1 + is_near(drops)
        return reasons[candidates.documents.rows]

    def finish(self) -> None:
        if len(self._take_marks(1)):
            raise self._texts_differ()

    def _take_marks(self, count: int) -> Array:
        """Return the next marks, or fewer than `count` if they run out."""
        while len(self._marks) < count:
            more = next(self._unread_marks, None)
            if more is None:
                break
            self._marks = np.concatenate([self._marks, more])
        taken, self._marks = np.split(self._marks, [count])
        return taken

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
