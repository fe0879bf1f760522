"""Which files a receipt or a version owns, and whether they are there.

Publishing, reuse, `verify` and `gc` all ask here. `gc` deletes what is not listed, so a new kind of stored file must be
added to this module, and to the names in `paths.py`.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.threads import map_ahead
from shardmill.errors import DatasetError
from shardmill.format import paths
from shardmill.format.index import read_receipts
from shardmill.format.manifest import Manifest
from shardmill.format.receipt import DataFile, Receipt, StoredFile
from shardmill.format.sidecar import Duplicates, read_duplicates
from shardmill.storage import Location

RECEIPT_FOLDERS = ("data", "rejects", "origins", "curation")
"""The folders of the files that a receipt may own."""
VERSION_FOLDERS = (*RECEIPT_FOLDERS, "tokenizers", "assets")
"""The folders of the files that `files_of_version` may give."""
ALL_FOLDERS = ("manifests", "receipts", "indexes", *VERSION_FOLDERS, "leases")
"""A dataset's folders. Deleting in this order never leaves a manifest or a receipt that names a deleted file."""


def files_of_receipt(receipt: Receipt) -> list[StoredFile]:
    scan = receipt.scan.file if receipt.scan else None
    optional = [
        receipt.rejects,
        receipt.origins,
        receipt.dropped,
        receipt.fates,
        receipt.hosts,
        receipt.all_dropped,
        scan,
    ]
    return [*receipt.files, *(file for file in optional if file)]


def files_of_version(root: Location, manifest: Manifest, receipts: Iterable[Receipt]) -> Iterator[StoredFile]:
    """Yield every file that a version's manifest and index lead to. `receipts` are the rows of its index."""
    for receipt in receipts:
        yield from files_of_receipt(receipt)
    yield from _files_of_manifest(manifest)
    if manifest.duplicates:
        yield from files_of_duplicates(read_duplicates(root, manifest.duplicates))


def files_of_duplicates(duplicates: Duplicates) -> list[StoredFile]:
    """Return the files that hold a version's drops, and those of the scans that they came from."""
    return [*duplicates.files, *(file for shard in duplicates.shards for file in shard.files)]


def _files_of_manifest(manifest: Manifest) -> list[StoredFile]:
    tokenizer = manifest.tokenizer.files if manifest.tokenizer else []
    optional = [manifest.eval_index, manifest.matched_items, manifest.duplicates]
    return [*tokenizer, *manifest.assets, *(file for file in optional if file)]


def paths_in_use(root: Location, manifest: Manifest, *, is_latest: bool) -> set[str]:
    """Return the paths that must stay for as long as this version does: its files, and the receipts that reuse them."""
    used = {paths.manifest_path(manifest.version), manifest.index.path, paths.bundle_path(manifest.fingerprint)}
    used.update(file.path for file in _files_of_manifest(manifest))
    for receipt in read_receipts(root, manifest):
        used.add(paths.receipt_path(receipt.key))
        used.update(file.path for file in files_of_receipt(receipt))
    if manifest.duplicates:
        # A repair gives the next version new scans. Those of an earlier version that is damaged are then of no use.
        forgiven = () if is_latest else (DatasetError,)
        with suppress(*forgiven):
            duplicates = read_duplicates(root, manifest.duplicates)
            used.update(file.path for file in files_of_duplicates(duplicates))
            used.update(paths.receipt_path(shard.key) for shard in duplicates.shards)
    return used


class FolderListing:
    """The files in some of a dataset's folders. One listing answers for many files, where `is_there` asks for each."""

    def __init__(self, root: Location, folders: Iterable[str]) -> None:
        folders = list(folders)
        listings = map_ahead(lambda folder: (root / folder).sizes(), folders)
        self._sizes_by_folder = dict(zip(folders, listings, strict=True))

    def size_of(self, path: str) -> int | None:
        """Return a file's size, or None if it wasn't listed."""
        folder, _, name = path.partition("/")
        return self._sizes_by_folder.get(folder, {}).get(name)

    def has_all(self, files: Iterable[StoredFile]) -> bool:
        """Return whether each file was listed with its right size."""
        return all(self.size_of(file.path) == file.size for file in files)

    def sizes(self) -> dict[str, int]:
        """Return each file's size by its path, in the order of the folders."""
        by_folder = self._sizes_by_folder.items()
        return {f"{folder}/{name}": size for folder, sizes in by_folder for name, size in sizes.items()}


def is_there(root: Location, file: StoredFile) -> bool:
    """Return whether a file exists with its right size."""
    entry = paths.inside(root, file.path).stat()
    return entry is not None and entry.size == file.size


def is_sound(root: Location, file: StoredFile) -> bool:
    """Return whether a file has its right content. This reads all of it."""
    return find_damage(root, file) is None


def find_damage(root: Location, file: StoredFile) -> str | None:
    """Return what is wrong with a file, if anything is. This reads all of it."""
    location = paths.inside(root, file.path)
    entry = location.stat()
    if entry is None:
        return f"{location} is missing"
    if entry.size != file.size:
        return f"{location} has {entry.size:,} bytes, not {file.size:,}"
    sha256 = hashlib.sha256()
    for block in location.blocks(file.size):
        sha256.update(block)
    if sha256.hexdigest() != file.sha256:
        return f"{location} has the wrong checksum"
    if isinstance(file, DataFile) and not _has_indexed_counts(location, file):
        return f"{location} has other row or token counts than the index"
    return None


def _has_indexed_counts(location: Location, file: DataFile) -> bool:
    """Return whether the footer of a data file agrees with the index on each row group's rows and tokens."""
    footer = pq.read_metadata(pa.BufferReader(location.read_range(file.size - file.footer_size, file.size)))
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    if [group.num_rows for group in groups] != file.group_rows:
        return False
    if not any(file.group_tokens):
        return True
    # The ids are in the first column, or in the first two.
    for id_columns in range(1, min(2, footer.num_columns) + 1):
        tokens = [sum(group.column(column).num_values for column in range(id_columns)) for group in groups]
        if tokens == file.group_tokens:
            return True
    return False
