"""Check a version's files against its manifest and index."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import DatasetError
from shardmill.format.index import REPAIR, read_receipts
from shardmill.format.layout import inside, manifest_path
from shardmill.format.manifest import read_manifest, summarize_splits
from shardmill.format.receipt import Counts, DataFile, StoredFile
from shardmill.storage import Location
from shardmill.text import format_size, plural
from shardmill.threads import map_ahead

CheckAll = Callable[[list[StoredFile]], Iterable[str | None]]


@dataclass(frozen=True)
class VerifyResult:
    """A version that was found whole."""

    output: str
    version: int
    files: int
    size: int

    def __str__(self) -> str:
        checked = f"{plural(self.files, 'file')}, {format_size(self.size)}"
        return f"Version {self.version} of {self.output} is whole: {checked}."


def check_file(root: Location, file: StoredFile) -> str | None:
    """What is wrong with a file, if anything."""
    location = inside(root, file.path)
    if (entry := location.stat()) is None:
        return f"{location} is missing"
    if entry.size != file.size:
        return f"{location} has {entry.size:,} bytes, not {file.size:,}"
    sha256 = hashlib.sha256()
    for block in location.blocks(file.size):
        sha256.update(block)
    if sha256.hexdigest() != file.sha256:
        return f"{location} has the wrong checksum"
    if isinstance(file, DataFile):
        footer = pq.read_metadata(pa.BufferReader(location.read_range(file.size - file.footer_size, file.size)))
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        tokens = [group.column(0).num_values if any(file.group_tokens) else 0 for group in groups]
        if [group.num_rows for group in groups] != file.group_rows or tokens != file.group_tokens:
            return f"{location} has other row or token counts than the index"
    return None


def verify(root: Location, version: int | None = None, check_all: CheckAll | None = None) -> VerifyResult:
    """Raises a DatasetError that names every bad file. `check_all` spreads `check_file` over a cluster."""
    manifest = read_manifest(root, version)
    receipts = list(read_receipts(root, manifest))
    files = [file for receipt in receipts for file in receipt.stored]
    files += manifest.tokenizer.files if manifest.tokenizer else []
    found = check_all(files) if check_all else map_ahead(lambda file: check_file(root, file), files, 8)
    problems = [problem for problem in found if problem]
    splits = summarize_splits(file for receipt in receipts for file in receipt.files)
    if splits != manifest.splits or sum((receipt.counts for receipt in receipts), Counts()) != manifest.counts:
        problems.append(f"{root / manifest_path(manifest.version)} has other totals than its index")
    if problems:
        heading = f"version {manifest.version} of {root} has {plural(len(problems), 'bad file')}:"
        raise DatasetError("\n  ".join([heading, *problems]) + f"\n{REPAIR}")
    return VerifyResult(root.url, manifest.version, len(files), sum(file.size for file in files))
