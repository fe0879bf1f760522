"""Find the receipts that count, and commit new ones."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from shardmill.errors import MissingError, TransientError
from shardmill.format.layout import inside, receipt_path
from shardmill.format.receipt import Receipt, StoredFile
from shardmill.storage import Location
from shardmill.threads import map_ahead

REVISION = 2
"""Raise this whenever a fix changes what a shard may hold. Older shards are then built again, and kept if equal."""


def stored_sizes(root: Location) -> dict[str, int]:
    """The size of every data and rejects file, by path."""
    folders = ("data", "rejects")
    listings = zip(folders, map_ahead(lambda folder: (root / folder).walk(), folders), strict=True)
    return {f"{folder}/{name}": entry.size for folder, entries in listings for name, entry in entries.items()}


def find_receipts(root: Location, keys: list[str]) -> dict[str, Receipt]:
    """The receipts for these keys whose files are all there."""
    present = (root / "receipts").walk()
    keys = [key for key in keys if f"{key}.json" in present]
    sizes = stored_sizes(root) if keys else {}
    found = map_ahead(lambda key: _read(root, key), keys, 1 if root.is_local else 32)
    return {
        r.key: r
        for r in found
        if r and r.revision >= REVISION and all(sizes.get(file.path) == file.size for file in r.stored)
    }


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
