"""Collect garbage: old versions, and whatever shardmill wrote that no kept version uses."""

from contextlib import nullcontext
from dataclasses import dataclass

from shardmill.errors import ShardmillError, UsageError
from shardmill.format import layout
from shardmill.format.index import read_receipts
from shardmill.format.lease import Lease, live_leases
from shardmill.format.manifest import list_versions, read_manifest
from shardmill.storage import Location
from shardmill.storage.upload import abort_upload, unfinished_uploads
from shardmill.threads import map_ahead

# Whenever gc stops, no manifest or receipt is left that names a deleted file.
_ORDER = ("manifests", "receipts", "indexes", "data", "rejects", "tokenizers", "leases")


@dataclass(frozen=True)
class Garbage:
    versions: list[int]
    files: dict[str, int]  # sizes by path
    uploads: list[tuple[str, str]]


def collect_garbage(root: Location, keep_versions: int | None = None, *, delete: bool = False) -> Garbage:
    if not any(layout.is_ours(f"{folder}/{name}") for folder in _ORDER for name in (root / folder).walk()):
        raise UsageError(f"{root} holds no dataset. Check the path.")
    with Lease(root, "gc") if delete else nullcontext() as lease:
        if builds := list(live_leases(root, "build").values()):
            raise ShardmillError(
                f"a build of {root} is running (process {builds[0].pid} on {builds[0].host}), so nothing was "
                "removed. Run gc again after it."
            )
        garbage = _find(root, keep_versions)
        if lease:
            _delete(root, garbage, lease)
        return garbage


def _find(root: Location, keep_versions: int | None) -> Garbage:
    # Listed first, so that whatever appears later, such as a waiting build's lease, is never touched.
    found = {f"{folder}/{name}": entry.size for folder in _ORDER for name, entry in (root / folder).walk().items()}
    uploads = [(path, upload) for path, upload in unfinished_uploads(root) if layout.is_ours(path)]
    versions = list_versions(root)
    kept = versions[-keep_versions:] if keep_versions else versions
    used = {*live_leases(root, "gc"), *live_leases(root, "build")}
    used |= {path for path in found if path.startswith("leases/.")}  # perhaps a build's, about to be named
    for version in kept:
        manifest = read_manifest(root, version)
        used |= {layout.manifest_path(version), manifest.index.path}
        used |= {file.path for file in manifest.tokenizer.files} if manifest.tokenizer else set()
        for receipt in read_receipts(root, manifest):
            used |= {layout.receipt_path(receipt.key), *(file.path for file in receipt.stored)}
    files = {path: size for path, size in sorted(found.items()) if layout.is_ours(path) and path not in used}
    return Garbage(versions[: len(versions) - len(kept)], files, uploads)


def _delete(root: Location, garbage: Garbage, lease: Lease) -> None:
    def delete(path: str) -> None:
        if not lease.unbroken:
            raise ShardmillError(f"gc couldn't keep its lease on {root}, and stopped. Run it again.")
        (root / path).delete()

    for folder in _ORDER:
        list(map_ahead(delete, [path for path in garbage.files if path.startswith(f"{folder}/")]))
    for path, upload in garbage.uploads:
        abort_upload(root / path, upload)
