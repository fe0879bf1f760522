"""How a shard learns which of its documents are duplicates: a scan notes their keys, and a build reads the outcome."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from shardmill.common.text import inert
from shardmill.curate.documents import Documents
from shardmill.dedup.keys import make_entries
from shardmill.errors import ShardmillError
from shardmill.format.arrays import Array
from shardmill.format.receipt import Scan, Slice
from shardmill.format.sidecar import SidecarWriter, Verdicts, read_slice
from shardmill.records.batch import Records
from shardmill.storage import Location

_RUN_ENTRIES = 1 << 20
_CHECK_SHIFT = 16  # a mark has a document's verdict in its low half, and bits of its text's hash in the other


class Matcher(ABC):
    """It is shown each batch twice: all its documents before the rules, and those that are left after them."""

    def __init__(self, *, near: bool = False) -> None:
        self.first = 0  # the number of the batch's first document
        self._near = near

    def recall(self, documents: Documents) -> Array | None:
        """The rules' verdicts, if they are known."""
        return None

    @abstractmethod
    def match(self, left: Documents, records: Records, ranks: Array, verdicts: Array) -> Array:
        """1 for an exact duplicate, 2 for a near one, and 0 for any other. `verdicts` are of the whole batch."""

    def finish(self) -> None:
        """The shard has been read to its end."""
        return


class SampleMatcher(Matcher):
    """Holds every key in memory, and so is for previews."""

    def __init__(self, *, near: bool) -> None:
        super().__init__(near=near)
        self._seen: set[int] = set()

    def match(self, left: Documents, records: Records, ranks: Array, verdicts: Array) -> Array:
        reasons = np.zeros(len(verdicts), np.uint16)
        for key, order in make_entries(left, ranks, 0, near=self._near).tolist():
            if key in self._seen:
                reasons[order & 0xFFFFFFFF] = reasons[order & 0xFFFFFFFF] or 1 + key % 2
            self._seen.add(key)
        return reasons[left.rows]


class Scanner(Matcher):
    def __init__(self, sidecar: SidecarWriter, write_origins: Callable[[Records, Array], None], *, near: bool) -> None:
        super().__init__(near=near)
        self._sidecar, self._write_origins, self.discard = sidecar, write_origins, sidecar.discard
        self._waiting_marks: list[Array] = []
        self._waiting_entries: list[Array] = []
        self._waiting = self._documents = 0
        self._marks: list[Slice] = []
        self._runs: list[Slice] = []

    def recall(self, documents: Documents) -> None:
        self._checks = _checks(documents)

    def match(self, left: Documents, records: Records, ranks: Array, verdicts: Array) -> Array:
        self._waiting_marks.append(self._checks << _CHECK_SHIFT | verdicts)
        self._waiting_entries.append(entries := make_entries(left, ranks, self.first, near=self._near))
        self._documents += len(verdicts)
        self._waiting += max(len(entries), len(verdicts))
        if self._waiting >= _RUN_ENTRIES:
            self.finish()
        if len(left):
            self._write_origins(records, self.first + left.rows)
        return np.zeros(len(left), np.uint16)

    def finish(self) -> None:
        if self._waiting:
            self._marks.append(self._sidecar.write([np.concatenate(self._waiting_marks)]))
            self._runs.append(self._sidecar.write_run(np.concatenate(self._waiting_entries), depth=0))
            self._waiting_marks, self._waiting_entries, self._waiting = [], [], 0

    def commit(self) -> Scan:
        return Scan(self._sidecar.commit(), self._documents, self._marks, self._runs)


class Replayer(Matcher):
    """Takes the rules' verdicts from the scan as well, so that no document is judged twice."""

    def __init__(self, root: Location, verdicts: Verdicts, label: str) -> None:
        super().__init__()
        self._label = label
        self._mark_slices = (read_slice(root, part, "<u4") for part in verdicts.marks)
        self._drop_slices = (read_slice(root, part, "<u8")[::2] for part in verdicts.drops)
        self._marks, self._drops = np.zeros(0, np.uint32), np.zeros(0, np.uint64)

    def recall(self, documents: Documents) -> Array:
        while len(self._marks) < len(documents) and (more := next(self._mark_slices, None)) is not None:
            self._marks = np.concatenate([self._marks, more])
        marks, self._marks = np.split(self._marks, [len(documents)])
        if not np.array_equal(marks >> _CHECK_SHIFT, _checks(documents)):
            raise self._differs()
        return marks.astype(np.uint16)

    def match(self, left: Documents, records: Records, ranks: Array, verdicts: Array) -> Array:
        end = np.uint64(self.first + len(verdicts) << 1)
        while not (self._drops[-1:] >= end).any() and (more := next(self._drop_slices, None)) is not None:
            self._drops = np.concatenate([self._drops, more])
        drops, self._drops = np.split(self._drops, [self._drops.searchsorted(end)])
        reasons = np.zeros(len(verdicts), np.uint16)
        reasons[(drops >> 1) - self.first] = 1 + (drops & 1)
        return reasons[left.rows]

    def finish(self) -> None:
        if len(self._marks) or next(self._mark_slices, None) is not None:
            raise self._differs()

    def _differs(self) -> ShardmillError:
        return ShardmillError(
            f"{inert(self._label)} gave other texts than when it was scanned for duplicates. --dedup reads the sources "
            "twice, so they must be at rest, and a transform must give the same result each time. If you mend that in "
            "a module that it imports, pass a new --transform-version."
        )


def _checks(documents: Documents) -> Array:
    checks: Array = documents.hashes[:, 0].astype(np.uint32) >> _CHECK_SHIFT
    return checks
