"""Files that are too large to hold in memory, such as models: hash them, store them, and fetch them once for a host."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from shardmill.common.watchdog import beat
from shardmill.errors import DatasetError, MissingError, UsageError
from shardmill.format.index import REPAIR
from shardmill.format.paths import inside
from shardmill.format.receipt import StoredFile
from shardmill.storage import Location, open_upload

_SECONDS_BETWEEN_BEATS = 0.5


def hash_file(path: Path) -> str:
    sha256 = hashlib.sha256()
    for block in Location(path).blocks(path.stat().st_size):
        sha256.update(block)
    return sha256.hexdigest()


def store_file(path: Path, root: Location, file: StoredFile) -> None:
    """Copy a local file into a dataset. Raise if it has changed since it was hashed."""
    if path.stat().st_size != file.size or not _copy(Location(path), root / file.path, file.size, file.sha256):
        raise UsageError(f"{path} changed during this build. Run the build again once it is at rest.")


def fetch_file(root: Location, file: StoredFile) -> Path:
    """Return a local path with a stored file's content, which has been checked."""
    location = inside(root, file.path)
    try:
        if root.is_local:
            path = Path(location.url)
            is_sound = hash_file(path) == file.sha256
        else:
            path = _cache_folder() / file.sha256
            with _only_fetcher(path):
                is_cached = path.exists() and hash_file(path) == file.sha256
                is_sound = is_cached or _copy(location, Location(path), file.size, file.sha256)
    except (MissingError, FileNotFoundError):
        raise DatasetError(f"{location} is missing. {REPAIR}") from None
    if not is_sound:
        raise DatasetError(f"{location} is damaged: its checksum differs. {REPAIR}")
    return path


def local_copy(location: Location, size: int, identity: str | None) -> Path:
    """Return a local path with the content of any file. A remote one is fetched again only when it has changed."""
    if location.is_local:
        return Path(location.url)
    path = _cache_folder() / hashlib.sha256(f"{location.url} {size} {identity}".encode()).hexdigest()
    with _only_fetcher(path):
        if identity is None or not path.exists():
            _copy(location, Location(path), size, sha256=None)
    return path


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardmill")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"can't make {folder}: {error.strerror}. Set XDG_CACHE_HOME to a folder with room.") from None
    return folder


@contextmanager
def _only_fetcher(path: Path) -> Iterator[None]:
    """Wait until no other process of this host fetches the file. That one is watched, so waiting is no stall."""
    lock = filelock.FileLock(f"{path}.lock")
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_SECONDS_BETWEEN_BEATS)
        except filelock.Timeout:
            beat()
    try:
        yield
    finally:
        lock.release()


def _copy(source: Location, target: Location, size: int, sha256: str | None) -> bool:
    """Copy a file, unless it lacks the given hash. Return whether it was copied."""
    upload = open_upload(target, size, replace=True)
    found = hashlib.sha256()
    try:
        for block in source.blocks(size):
            found.update(block)
            upload.write(block)
        if sha256 in (None, found.hexdigest()):
            upload.commit()
            return True
    except BaseException:
        upload.discard()
        raise
    upload.discard()
    return False
