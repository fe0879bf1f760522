"""Local files: durable, all-or-nothing writes, and listings."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from shardmill.common.text import MIB
from shardmill.common.watchdog import beat, writing
from shardmill.storage.entry import Entry, local_entry

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)  # On macOS the first two differ.
_NO_HARD_LINKS = (errno.EPERM, *_UNSUPPORTED)
_WRITE_BEHIND_BYTES = 4 * MIB


class StagedFile:
    """A hidden file beside its target, which gets the target's name only once it is whole and synced."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._folder, name = os.path.split(path)
        self._hidden = os.path.join(self._folder, f".{name}.{secrets.token_hex(4)}.tmp")
        with writing():
            _make_folder(self._folder)
            self._file = open(self._hidden, "xb")  # noqa: SIM115 (closed by commit or discard)
        self._unflushed = 0

    def write(self, data: bytes) -> None:
        with writing():
            self._file.write(data)
        self._unflushed += len(data)
        if self._unflushed >= _WRITE_BEHIND_BYTES and hasattr(os, "posix_fadvise"):
            # This starts to write new pages out and frees those already out, so the last fsync has little to wait for.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._unflushed = 0

    def commit(self, *, replace: bool = False) -> bool:
        """Give the file its name. Without `replace`, return False and change nothing if the name is taken."""
        try:
            self._file.flush()
            _sync(self._file.fileno())
            with writing():  # This comes after the sync, since the work may be given up during a slow one.
                if replace:
                    os.replace(self._hidden, self._path)
                elif not self._link():
                    return False
        finally:
            self.discard()
        _sync_folder(self._folder)
        return True

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            os.unlink(self._hidden)

    def _link(self) -> bool:
        """Give the file its name unless that is taken. A hard link does both at once, where the disk has them."""
        try:
            os.link(self._hidden, self._path)
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            if os.path.exists(self._path):
                return False
            os.rename(self._hidden, self._path)
        return True


def write(path: str, data: bytes, *, replace: bool) -> bool:
    """Write a whole file. Without `replace`, return False and change nothing if it exists."""
    staged = StagedFile(path)
    try:
        staged.write(data)
        return staged.commit(replace=replace)
    finally:
        staged.discard()


def read_range(path: str, start: int, end: int) -> bytes:
    """Read a range in three system calls. Each call gives up the GIL, and a file object would make eight."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, end - start, start)
        while len(data) < end - start:
            position = start + len(data)
            more = os.pread(descriptor, end - position, position)
            if not more:
                break
            data += more
        return data
    finally:
        os.close(descriptor)


def walk(folder: str, ancestors: frozenset[int] = frozenset()) -> Iterator[tuple[str, Entry]]:
    """Yield every file below a folder, with its relative path. Links are followed, and a dangling one is listed itself.

    `ancestors` are the inodes of the folders on the way here, by which a loop of links is noticed.
    """
    try:
        inode = os.stat(folder).st_ino
        children = [] if inode in ancestors else list(os.scandir(folder))[::-1]
    except (FileNotFoundError, NotADirectoryError):
        return
    beat()
    while children:
        child = children.pop()  # It keeps its status, which would triple the memory of the list.
        status = _status_of(child)
        if status is None:
            continue
        if not stat.S_ISDIR(status.st_mode):
            yield child.name, local_entry(status, is_link=child.is_symlink())
            continue
        for path, entry in walk(child.path, ancestors | {inode}):
            if child.is_symlink():
                entry = msgspec.structs.replace(entry, is_link=True)
            yield f"{child.name}/{path}", entry


def _status_of(child: os.DirEntry[str]) -> os.stat_result | None:
    """Return the status of what a name leads to, or of a dangling link itself. Return None if it has been removed."""
    try:
        return child.stat()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP):
            raise
        return child.stat(follow_symlinks=False) if child.is_symlink() else None


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def file_system(path: str) -> tuple[str, int]:
    """Return the mount point that holds a path, or would hold it, and its free bytes."""
    path = os.path.realpath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    free = shutil.disk_usage(path).free
    while not os.path.ismount(path):
        path = os.path.dirname(path)
    return path, free


def _make_folder(folder: str) -> None:
    """Make a folder and those above it, and sync each so that it outlasts a crash."""
    if not os.path.isdir(folder):
        _make_folder(os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        _sync_folder(os.path.dirname(folder))


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, *_UNSUPPORTED):  # Some network mounts can't sync.
            raise
