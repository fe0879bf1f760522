"""Collect garbage: old versions, and whatever shardmill wrote that no kept version uses."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass

from shardmill.common.threads import map_ahead
from shardmill.errors import DatasetError, DeniedError, ShardmillError, TransientError, UsageError
from shardmill.format import paths
from shardmill.format.index import read_receipts
from shardmill.format.lease import Lease, live_leases
from shardmill.format.manifest import list_versions, read_manifest
from shardmill.format.sidecar import curation_files
from shardmill.storage import Location
from shardmill.storage.upload import abort_upload, unfinished_uploads

# Whenever gc stops, no manifest or receipt is left that names a deleted file.
_ORDER = ("manifests", "receipts", "indexes", "data", "rejects", "origins", "curation", "tokenizers", "leases")


@dataclass(frozen=True)
class Garbage:
    versions: list[int]
    files: dict[str, int]  # sizes by path
    uploads: list[tuple[str, str]]
    saw_uploads: bool  # whether the credentials allow looking for them


def collect_garbage(root: Location, keep_versions: int | None = None, *, delete: bool = False) -> Garbage:
    if not any(paths.is_ours(f"{folder}/{name}") for folder in _ORDER for name in (root / folder).walk()):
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
    try:
        uploads, saw_uploads = [upload for upload in unfinished_uploads(root) if paths.is_ours(upload[0])], True
    except DeniedError:  # that permission is for a whole bucket, so few roles have it
        uploads, saw_uploads = [], False
    versions = list_versions(root)
    # A file is garbage only if the manifests say so. One that a listing left out would make its data look unused.
    if not versions:
        raise DatasetError(
            f"{root} has files of a dataset but no manifest, so nothing shows which are unused, and none was removed. "
            "Finish its build or restore manifests/. If none of it is wanted, delete the folder."
        )
    if (root / paths.manifest_path(versions[-1] + 1)).stat():
        raise TransientError(
            f"the listing of {root} lacks version {versions[-1] + 1}, so nothing was removed. Try again."
        )
    kept = versions[-keep_versions:] if keep_versions else versions
    used = {*live_leases(root, "gc"), *live_leases(root, "build")}
    used |= {path for path in found if path.startswith("leases/.")}  # perhaps a build's, about to be named
    for version in kept:
        manifest = read_manifest(root, version)
        used |= {paths.manifest_path(version), manifest.index.path, paths.bundle_path(manifest.fingerprint)}
        used |= {file.path for file in manifest.tokenizer.files} if manifest.tokenizer else set()
        # A repair gives the next version new sidecars. Those of an earlier one that is damaged are then of no use.
        with suppress(DatasetError) if version != kept[-1] else nullcontext():
            others, scans = curation_files(root, manifest)
            used |= {*(file.path for file in others), *map(paths.receipt_path, scans)}
        for receipt in read_receipts(root, manifest):
            used |= {paths.receipt_path(receipt.key), *(file.path for file in receipt.stored)}
    files = {path: size for path, size in sorted(found.items()) if paths.is_ours(path) and path not in used}
    return Garbage(versions[: len(versions) - len(kept)], files, uploads, saw_uploads)


def _delete(root: Location, garbage: Garbage, lease: Lease) -> None:
    def delete(path: str) -> None:
        if not lease.unbroken:
            raise ShardmillError(f"gc couldn't keep its lease on {root}, and stopped. Run it again.")
        (root / path).delete()

    for folder in _ORDER:
        list(map_ahead(delete, [path for path in garbage.files if path.startswith(f"{folder}/")]))
    for path, upload in garbage.uploads:
        abort_upload(root / path, upload)
