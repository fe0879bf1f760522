"""Collect garbage: old versions, and whatever shardmill wrote that no kept version uses.

A running build or gc shows itself by a *lease*, a file in the dataset, so that the two never run at once.
"""

from dataclasses import dataclass

from shardmill.common.threads import map_ahead
from shardmill.errors import DatasetError, DeniedError, ShardmillError, TransientError, UsageError
from shardmill.format import paths
from shardmill.format.inventory import ALL_FOLDERS, FolderListing, paths_in_use
from shardmill.format.lease import Lease, live_leases
from shardmill.format.manifest import list_versions, read_manifest
from shardmill.format.versions import refuse_version
from shardmill.storage import Location
from shardmill.storage.upload import abort_upload, unfinished_uploads
from shardmill.tasks.card import refresh_card


@dataclass(frozen=True)
class Garbage:
    """What gc has removed, or would."""

    versions: list[int]
    files: dict[str, int]  # their sizes by path
    uploads: list[tuple[str, str]]  # the path and id of each upload that was never finished
    saw_uploads: bool  # whether the credentials allow looking for those


def collect_garbage(root: Location, keep_versions: int | None = None, *, delete: bool = False) -> Garbage:
    """Return the dataset's garbage, and remove it if `delete` is set. By default every version is kept."""
    refuse_version(root, "Name the dataset alone, and choose what stays with --keep-versions.")
    if not _holds_dataset(root):
        raise UsageError(f"{root} holds no dataset. Check the path.")
    if not delete:
        return _find(root, keep_versions)
    with Lease(root, "gc") as lease:
        garbage = _find(root, keep_versions)
        if garbage.versions:  # A build that was killed as it published may have left the card at one of them.
            refresh_card(root)
        _delete(root, garbage, lease)
        return garbage


def _holds_dataset(root: Location) -> bool:
    found = (f"{folder}/{name}" for folder in ALL_FOLDERS for name in (root / folder).walk())
    return any(paths.is_ours(path) for path in found)


def _find(root: Location, keep_versions: int | None) -> Garbage:
    _refuse_during_build(root)
    # The files are listed first, so that whatever appears later, such as a waiting build's lease, is never touched.
    sizes = FolderListing(root, ALL_FOLDERS).sizes()
    uploads = _our_uploads(root)
    versions = _all_versions(root)
    kept = versions[-keep_versions:] if keep_versions else versions

    used = {*live_leases(root, "gc"), *live_leases(root, "build")}
    used.update(path for path in sizes if path.startswith("leases/."))  # A build may be writing its lease just now.
    for version in kept:
        used |= paths_in_use(root, read_manifest(root, version), is_latest=version == kept[-1])
    return Garbage(
        versions=versions[: len(versions) - len(kept)],
        files={path: size for path, size in sorted(sizes.items()) if paths.is_ours(path) and path not in used},
        uploads=uploads or [],
        saw_uploads=uploads is not None,
    )


def _refuse_during_build(root: Location) -> None:
    builds = list(live_leases(root, "build").values())
    if builds:
        build = builds[0]
        raise ShardmillError(
            f"a build of {root} is running (process {build.pid} on {build.host}), so nothing was removed. Run gc "
            "again after it."
        )


def _our_uploads(root: Location) -> list[tuple[str, str]] | None:
    """Return the unfinished uploads, or None if we may not look. That right is for a whole bucket, so few have it."""
    try:
        return [(path, upload_id) for path, upload_id in unfinished_uploads(root) if paths.is_ours(path)]
    except DeniedError:
        return None


def _all_versions(root: Location) -> list[int]:
    """Return the versions, and make sure that none is missed, since its data would then look unused."""
    versions = list_versions(root)
    if not versions:
        raise DatasetError(
            f"{root} has files of a dataset but no manifest, so nothing shows which are unused, and none was removed. "
            "Finish its build or restore manifests/. If none of it is wanted, delete the folder."
        )
    next_version = versions[-1] + 1
    if (root / paths.manifest_path(next_version)).stat():
        raise TransientError(f"the listing of {root} lacks version {next_version}, so nothing was removed. Try again.")
    return versions


def _delete(root: Location, garbage: Garbage, lease: Lease) -> None:
    def delete(path: str) -> None:
        if not lease.unbroken:
            raise ShardmillError(f"gc couldn't keep its lease on {root}, and stopped. Run it again.")
        (root / path).delete()

    # One folder is finished before the next, so that no manifest or receipt is left that names a deleted file.
    for folder in ALL_FOLDERS:
        for _ in map_ahead(delete, [path for path in garbage.files if path.startswith(f"{folder}/")]):
            pass
    for path, upload_id in garbage.uploads:
        abort_upload(root / path, upload_id)
