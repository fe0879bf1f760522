"""Find the documents that one side of a comparison has and the other lacks, in flat memory.

An *entry* is three uint64: the hash of a document's identity, the hash of all its columns, and its address. Entries go
into temporary files by their identity, and each pair of files is compared alone.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardmill.errors import StorageError
from shardmill.format.arrays import Array

OLD, NEW = 0, 1
_IDENTITY, _WHOLE, _ADDRESS = range(3)
_ENTRY_BYTES = 24
_ENTRIES_HELD = 1 << 20


class Surplus(NamedTuple):
    documents: int
    examples: list[dict[int, int]]  # For a few, chosen by their hashes, the address on each side that has the document.


class SurplusFinder:
    """`add` all entries, call `finish`, and then `close`. `documents` is about how many entries there will be."""

    def __init__(self, examples: int, documents: int) -> None:
        self._examples = examples
        self._buckets = documents // _ENTRIES_HELD + 1
        self._folder = tempfile.TemporaryDirectory(prefix="shardmill-diff-")
        self._held: dict[int, list[Array]] = {OLD: [], NEW: []}
        self._held_count = 0

    def add(self, side: int, entries: Array) -> None:
        self._held[side].append(entries)
        self._held_count += len(entries)
        if self._held_count >= _ENTRIES_HELD:
            self._spill()

    def finish(self) -> tuple[Surplus, Surplus, Surplus]:
        """Return the documents that were added, removed, and changed in another column than their identity."""
        self._spill()
        counts = [0, 0, 0]
        examples: list[list[dict[int, int]]] = [[], [], []]
        for bucket in range(self._buckets):
            for kind, addresses in enumerate(_compare(self._load(OLD, bucket), self._load(NEW, bucket))):
                count = len(next(iter(addresses.values())))
                counts[kind] += count
                for index in range(min(count, self._examples - len(examples[kind]))):
                    examples[kind].append({side: int(of_side[index]) for side, of_side in addresses.items()})
        in_row_order = (sorted(some, key=lambda addresses: list(addresses.values())) for some in examples)
        added, removed, changed = map(Surplus, counts, in_row_order)
        return added, removed, changed

    def close(self) -> None:
        self._folder.cleanup()

    def _path(self, side: int, bucket: int) -> Path:
        return Path(self._folder.name, f"{side}-{bucket}")

    def _spill(self) -> None:
        for side, batches in self._held.items():
            if not batches:
                continue
            entries = np.concatenate(batches)
            buckets = (entries[:, _IDENTITY] % np.uint64(self._buckets)).astype(np.int64)
            ends = np.bincount(buckets, minlength=self._buckets).cumsum()
            for bucket, of_bucket in enumerate(np.split(entries[np.argsort(buckets, kind="stable")], ends[:-1])):
                try:
                    with self._path(side, bucket).open("ab") as file:
                        file.write(of_bucket.tobytes())
                except OSError as error:
                    raise StorageError(
                        f"can't write to {self._folder.name}: {error.strerror}. Comparing takes {_ENTRY_BYTES} bytes "
                        "for each document. Set TMPDIR to a folder that has the room."
                    ) from None
            batches.clear()
        self._held_count = 0

    def _load(self, side: int, bucket: int) -> Array:
        path = self._path(side, bucket)
        return (np.fromfile(path, np.uint64) if path.exists() else np.zeros(0, np.uint64)).reshape(-1, 3)


def _compare(old: Array, new: Array) -> list[dict[int, Array]]:
    """Return the addresses of the added, the removed and the changed documents, on each side that has them."""
    # Documents that are equal in every column are paired off first. Of the rest, those with one identity are changed.
    old, new = old[_is_surplus(old, new, _WHOLE)], new[_is_surplus(new, old, _WHOLE)]
    old, new = (entries[np.argsort(entries[:, _IDENTITY], kind="stable")] for entries in (old, new))
    is_added = _is_surplus(new, old, _IDENTITY)
    is_removed = _is_surplus(old, new, _IDENTITY)
    old, new = old[:, _ADDRESS], new[:, _ADDRESS]
    return [{NEW: new[is_added]}, {OLD: old[is_removed]}, {NEW: new[~is_added], OLD: old[~is_removed]}]


def _is_surplus(ours: Array, theirs: Array, column: int) -> Array:
    """Return which of our entries are left over when each of theirs has cancelled one with the same hash."""
    order = np.argsort(ours[:, column], kind="stable")
    hashes = ours[order, column]
    their_hashes = np.sort(theirs[:, column])
    earlier_copies = np.arange(len(hashes)) - hashes.searchsorted(hashes)
    their_copies = their_hashes.searchsorted(hashes, "right") - their_hashes.searchsorted(hashes)
    is_surplus = np.empty(len(ours), np.bool_)
    is_surplus[order] = earlier_copies >= their_copies
    return is_surplus
