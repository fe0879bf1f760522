"""Find the receipts that still count, and commit new ones.

A *receipt* is the proof that a shard is done, and lists its files. Each is stored in a file of its own. Those of a
published version are also stored together, as its *bundle*, so that the next build needs one request for them all.
"""

import gzip
import io
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import msgspec

from shardmill.common.threads import map_ahead
from shardmill.errors import MissingError, TransientError
from shardmill.format.inventory import RECEIPT_FOLDERS, FolderListing, files_of_receipt, is_there
from shardmill.format.manifest import Manifest
from shardmill.format.paths import bundle_path, receipt_path
from shardmill.format.receipt import Receipt, Receipts, StoredFile
from shardmill.pipeline.recipe import Recipe
from shardmill.storage import Location
from shardmill.tasks.build.json_sources import JsonSources
from shardmill.tasks.build.revisions import is_current
from shardmill.tasks.plan.shards import Shard

_COMMIT_TRIES = 5
_FETCHED_AT_ONCE = 32


def read_bundle(root: Location, manifest: Manifest) -> Receipts:
    """Return a version's receipts in order, or none if its bundle is missing or damaged."""
    decoder = msgspec.json.Decoder(Receipt)
    try:
        data = (root / bundle_path(manifest.fingerprint)).read()
        with gzip.open(io.BytesIO(data)) as lines:
            return Receipts(decoder.decode(line) for line in lines)
    except (MissingError, gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError):
        return Receipts()


def write_bundle(root: Location, fingerprint: str, receipts: Iterable[Receipt]) -> None:
    sink = io.BytesIO()
    with gzip.open(sink, "wb", compresslevel=1) as lines:
        lines.writelines(msgspec.json.encode(receipt) + b"\n" for receipt in receipts)
    (root / bundle_path(fingerprint)).write(sink.getvalue())


def find_receipts(
    root: Location, shards: Sequence[Shard], recipe: Recipe, bundle: Receipts, source_options: dict[str, Any]
) -> Receipts:
    """Return the receipts of the shards that need no work.

    Such a shard's files are all there, and no later bug fix in shardmill could change what they hold.
    """
    stored = FolderListing(root, RECEIPT_FOLDERS)
    json_sources = JsonSources(recipe, source_options)

    def is_usable(receipt: Receipt | None, shard: Shard) -> bool:
        if receipt is None or not is_current(receipt, shard, recipe, json_sources):
            return False
        return stored.has_all(files_of_receipt(receipt))

    found = bundle.only(shard.key for shard in shards if is_usable(bundle.get(shard.key), shard))
    others = [shard for shard in shards if shard.key not in found]
    if not others:
        return found
    receipt_files = FolderListing(root, ["receipts"])
    others = [shard for shard in others if receipt_files.size_of(receipt_path(shard.key)) is not None]
    keys = [shard.key for shard in others]
    fetched = map_ahead(partial(_read, root), keys, ahead=1 if root.is_local else _FETCHED_AT_ONCE)
    for shard, receipt in zip(others, fetched, strict=True):
        if receipt and is_usable(receipt, shard):
            found[shard.key] = receipt
    return found


def whole_receipt(
    root: Location, key: str, is_whole: Callable[[Location, StoredFile], bool] = is_there
) -> Receipt | None:
    """Return the receipt for a key, if there is one and each of its files passes `is_whole`."""
    receipt = _read(root, key)
    if receipt and all(is_whole(root, file) for file in files_of_receipt(receipt)):
        return receipt
    return None


def commit_receipt(root: Location, receipt: Receipt) -> Receipt:
    """Store a receipt, unless another attempt has stored a whole one for the key. Return the one that counts."""
    location = root / receipt_path(receipt.key)
    for _ in range(_COMMIT_TRIES):
        if location.create(msgspec.json.encode(receipt)):
            return receipt
        if winner := whole_receipt(root, receipt.key):
            return winner
        location.delete()  # The receipt in the way is damaged, or has lost a file.
    raise TransientError(f"can't write {location}: other builds keep replacing it. Try again.")


def _read(root: Location, key: str) -> Receipt | None:
    try:
        receipt = msgspec.json.decode((root / receipt_path(key)).read(), type=Receipt)
    except (MissingError, msgspec.DecodeError):
        return None
    return receipt if receipt.key == key else None
