"""`Version`: one version of a dataset, opened to be looked into."""

import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from shardmill.common.text import listed
from shardmill.common.threads import map_ahead
from shardmill.errors import UsageError
from shardmill.explore import OnProgress
from shardmill.format.index import read_index, read_receipts
from shardmill.format.manifest import Manifest
from shardmill.format.origins import LINE_IN_RANGE, ShardOrigins, Within
from shardmill.format.receipt import Receipt, Reject, StoredFile
from shardmill.format.rejects import read_rejects
from shardmill.format.splits import default_split
from shardmill.format.versions import open_version
from shardmill.reader.dataset import Dataset, dataset_of
from shardmill.reader.io.catalog import Catalog, catalog_of_version
from shardmill.storage import Location

T = TypeVar("T")

_SHARDS_AT_ONCE = 4
_ORIGINS_HELD = 2  # shards
_RECEIPTS_HELD = 16
_FILES_SHOWN = 5


class Place(NamedTuple):
    """Where in a source a document was read."""

    files: tuple[str, ...]  # Its file. If its shard stored no origins, all that it may be.
    position: str  # such as "line 12"
    number: int | None = None  # the number in that, if it is the document's own

    @property
    def file(self) -> str:
        return self.files[0] if len(self.files) == 1 else listed(self.files, _FILES_SHOWN)

    def __str__(self) -> str:
        return f"{self.position} of {self.file}"


class Address(NamedTuple):
    """Where a version stores a document."""

    split: str
    row: int
    document: int = 0  # its number within the row, which is 0 unless the row is packed


@dataclass(frozen=True, eq=False)
class StoredShard:
    """A shard's receipt, with what follows from the shards before it."""

    encoded_receipt: bytes  # As objects, the receipts of a large dataset would take several times the memory.
    first_rows: dict[str, int]  # for each split, how many rows the earlier shards have
    # A large file is read by several shards in turn, and each counts lines from its own start. This counts the lines
    # of the earlier ones. It is None if one of them didn't record its lines.
    lines_before: int | None

    @property
    def receipt(self) -> Receipt:
        return _decoded_receipt(self)

    def place(self, within: Within, number: int) -> Place:
        """Return the place that a stored origin stands for."""
        source = self.receipt.sources[within.source]
        files = (source.url + within.member,)
        unit = within.unit.replace(LINE_IN_RANGE, "line")
        if unit != within.unit:
            if self.lines_before is None:
                return Place(files, f"{unit} {number} of those from byte {source.start} on")
            number += self.lines_before
        is_own = " " not in unit  # That of a transformed batch is where the batch starts.
        return Place(files, f"{unit} {number}", number if is_own else None)

    @property
    def whole_place(self) -> Place:
        """All that can be said of a document's origin if the shard stored none."""
        sources = self.receipt.sources
        position = f"bytes {sources[0].start} to {sources[0].end}" if len(sources) == 1 else "one of these"
        return Place(tuple(source.url for source in sources), position)


@lru_cache(_RECEIPTS_HELD)
def _decoded_receipt(shard: StoredShard) -> Receipt:
    return msgspec.msgpack.decode(shard.encoded_receipt, type=Receipt)


class ListedFile(NamedTuple):
    """One data file of a version."""

    split: str
    rows: range  # within the split
    groups: range  # the same
    digest: str


class Version:
    """One version of a dataset, with its shards, files and origins. Threads may share it.

    It reads the index when that is first needed, unless it is given the receipts.
    """

    def __init__(self, root: Location, manifest: Manifest, receipts: Iterable[Receipt] | None = None) -> None:
        self.root = root
        self.manifest = manifest
        self._receipts = receipts
        self._catalogs: dict[str, Catalog] = {}
        self._of_thread = threading.local()
        self._read_origins = lru_cache(_ORIGINS_HELD)(self._read_origins_anew)

    @classmethod
    def open(cls, url: str, options: dict[str, Any], number: int | None = None) -> Self:
        return cls(*open_version(url, options, number))

    def __str__(self) -> str:
        return f"{self.root}@{self.manifest.version}"

    @cached_property
    def shards(self) -> list[StoredShard]:
        shards = []
        rows = Counter[str]()
        lines_before: int | None = 0
        for receipt in self._receipts or read_receipts(self.root, self.manifest):
            if not receipt.sources[0].start:
                lines_before = 0
            first_rows = {split: rows[split] for split in self.manifest.splits}
            shards.append(StoredShard(msgspec.msgpack.encode(receipt), first_rows, lines_before))
            for file in receipt.files:
                rows[file.split] += sum(file.group_rows)
            if lines_before is not None:
                lines_before = None if receipt.lines is None else lines_before + receipt.lines
        return shards

    def map_shards(self, function: Callable[[StoredShard], T], on_progress: OnProgress) -> Iterator[T]:
        """Yield a function's result for each shard, in order. Progress is counted in the bytes of their sources."""
        done = 0
        for shard, result in zip(self.shards, map_ahead(function, self.shards, _SHARDS_AT_ONCE), strict=True):
            yield result
            done += sum(source.end - source.start for source in shard.receipt.sources)
            on_progress(done, self.manifest.source_bytes)

    def choose_split(self, split: str | None) -> str:
        """Return the split that a user has named, or else the training split."""
        if split and split not in self.manifest.splits:
            raise UsageError(f'{self.root} has no split "{split}". Its splits: {listed(self.manifest.splits)}.')
        return split or default_split(self.manifest.splits)

    def catalog(self, split: str) -> Catalog:
        if split not in self._catalogs:
            self._catalogs[split] = catalog_of_version(self.root, self.manifest, self.choose_split(split))
        return self._catalogs[split]

    def dataset(self, split: str) -> Dataset:
        """Return a split's `Dataset`. It holds its tokenizer and its last row group, so each thread has its own."""
        datasets: dict[str, Dataset] = vars(self._of_thread)
        if split not in datasets:
            datasets[split] = dataset_of(self.catalog(split))
        return datasets[split]

    def row(self, split: str, row: int) -> dict[str, Any]:
        dataset = self.dataset(split)
        if not 0 <= row < len(dataset):
            raise UsageError(
                f'the split "{split}" of {self} has the rows 0 to {len(dataset) - 1:,}, and no row {row:,}.'
            )
        return dataset[row]

    @cached_property
    def data_files(self) -> dict[str, ListedFile]:
        """Each data file by its path, in row order."""
        files = {}
        rows, groups = Counter[str](), Counter[str]()
        for batch in read_index(self.root, self.manifest, ["files"]):
            entries = batch["files"].flatten()
            fields = (entries.field(name).to_pylist() for name in ("path", "split", "digest", "group_rows"))
            for path, split, digest, group_rows in zip(*fields, strict=True):
                first_row, first_group = rows[split], groups[split]
                rows[split] += sum(group_rows)
                groups[split] += len(group_rows)
                files[path] = ListedFile(
                    split, range(first_row, rows[split]), range(first_group, groups[split]), digest
                )
        return files

    def rejects(self, shard: StoredShard) -> Iterator[Reject]:
        """Yield a shard's rejects, each at its line if that is known."""
        for reject in read_rejects(self.root, [shard.receipt]):
            if reject.line_in_range is not None and shard.lines_before is not None:
                reject.position = f"line {shard.lines_before + reject.line_in_range}"
            reject.line_in_range = None
            yield reject

    def origins(self, file: StoredFile) -> ShardOrigins:
        return self._read_origins(file.path, file.size, file.sha256)

    def place_of(self, address: Address) -> Place:
        """Return where a stored document was read."""
        after = bisect_right(self.shards, address.row, key=lambda shard: shard.first_rows[address.split])
        shard = self.shards[after - 1]
        if shard.receipt.origins is None:
            return shard.whole_place
        row_in_shard = address.row - shard.first_rows[address.split]
        in_row = self.origins(shard.receipt.origins).of_row(address.split, row_in_shard)
        return shard.place(*in_row[address.document])

    def addresses_of(self, shard: StoredShard, within: Within, number: int) -> list[Address]:
        """Return where the document from this origin is stored. One that was cut up is in several places."""
        if shard.receipt.origins is None:
            return []
        found = self.origins(shard.receipt.origins).with_number(number)
        return [
            Address(origin.split, shard.first_rows[origin.split] + origin.row, origin.document)
            for origin in found
            if origin.within == within
        ]

    def _read_origins_anew(self, path: str, size: int, sha256: str) -> ShardOrigins:
        return ShardOrigins(self.root, StoredFile(path, size, sha256))
