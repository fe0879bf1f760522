"""Find the receipts that count, and commit new ones."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec

from shardmill.common.threads import map_ahead
from shardmill.errors import MissingError, TransientError
from shardmill.format.manifest import Manifest
from shardmill.format.paths import bundle_path, inside, receipt_path
from shardmill.format.receipt import Receipt, Receipts, StoredFile
from shardmill.storage import Location

REVISION = 2
"""Raise this whenever a fix changes what a shard may hold. Older shards are then built again, and kept if equal."""


def stored_sizes(root: Location) -> dict[str, int]:
    """The size of every file that a receipt may name, by path."""
    folders = ("data", "rejects", "origins", "curation")
    listings = zip(folders, map_ahead(lambda folder: (root / folder).walk(), folders), strict=True)
    return {f"{folder}/{name}": entry.size for folder, entries in listings for name, entry in entries.items()}


def read_bundle(root: Location, manifest: Manifest) -> Receipts:
    """A version's receipts by key, in order. Nothing is lost without this file: each is also stored alone."""
    decoder = msgspec.json.Decoder(Receipt)
    with suppress(MissingError, gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError):
        lines = gzip.GzipFile(fileobj=io.BytesIO((root / bundle_path(manifest.fingerprint)).read()))
        return Receipts(map(decoder.decode, lines))
    return Receipts()


def write_bundle(root: Location, fingerprint: str, receipts: Iterable[Receipt]) -> None:
    with gzip.open(sink := io.BytesIO(), "wb", compresslevel=1) as lines:
        lines.writelines(msgspec.json.encode(receipt) + b"\n" for receipt in receipts)
    (root / bundle_path(fingerprint)).write(sink.getvalue())


def find_receipts(root: Location, keys: list[str], bundle: Receipts) -> Receipts:
    """The receipts for these keys whose files are all there. Only those that the bundle lacks are fetched."""
    sizes = stored_sizes(root)

    def counts(receipt: Receipt) -> bool:
        return receipt.revision >= REVISION and all(sizes.get(file.path) == file.size for file in receipt.stored)

    found = bundle.only(key for key in keys if key in bundle and counts(bundle[key]))
    if others := [key for key in keys if key not in found]:
        present = set((root / "receipts").walk())
        others = [key for key in others if f"{key}.json" in present]
        fetched = map_ahead(lambda key: _read(root, key), others, 1 if root.is_local else 32)
        found.update((receipt.key, receipt) for receipt in fetched if receipt and counts(receipt))
    return found


def whole_receipt(root: Location, key: str, is_sound: Callable[[StoredFile], bool] | None = None) -> Receipt | None:
    """The receipt for a key, unless a file of it is missing or fails `is_sound`."""

    def is_there(file: StoredFile) -> bool:
        entry = inside(root, file.path).stat()
        return entry is not None and entry.size == file.size

    receipt = _read(root, key)
    return receipt if receipt and all(map(is_sound or is_there, receipt.stored)) else None


def commit_receipt(root: Location, receipt: Receipt) -> Receipt:
    """Create the receipt if absent. Returns the one that counts, which may be another attempt's."""
    location = root / receipt_path(receipt.key)
    for _ in range(5):
        if location.create(msgspec.json.encode(receipt)):
            return receipt
        if winner := whole_receipt(root, receipt.key):
            return winner
        location.delete()
    raise TransientError(f"can't write {location}: other builds keep replacing it. Try again.")


def _read(root: Location, key: str) -> Receipt | None:
    with suppress(MissingError, msgspec.DecodeError):
        receipt = msgspec.json.decode((root / receipt_path(key)).read(), type=Receipt)
        return receipt if receipt.key == key else None
    return None
