"""Local files: durable, all-or-nothing writes, and listings."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress

from shardmill.common.watchdog import beat, writing

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)  # on macOS the first two differ
_NO_HARD_LINKS = (errno.EPERM, *_UNSUPPORTED)
_WRITE_BEHIND = 4 << 20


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
        if self._unflushed >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
            # Starts writing new pages out and frees those already out, so the final fsync has little to wait for.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._unflushed = 0

    def commit(self, *, replace: bool = False) -> bool:
        """Name the file. Returns False, and changes nothing, if the name is taken."""
        try:
            self._file.flush()
            _sync(self._file.fileno())
            with writing():  # only now, as the work may be given up during a slow sync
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
    staged = StagedFile(path)
    try:
        staged.write(data)
        return staged.commit(replace=replace)
    finally:
        staged.discard()


def read_range(path: str, start: int, end: int) -> bytes:
    """In three system calls, each of which gives up the GIL. A file object would make eight."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, end - start, start)
        while len(data) < end - start and (more := os.pread(descriptor, end - start - len(data), start + len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def identity(status: os.stat_result) -> str:
    # ctime catches an edit whose mtime was put back, as `cp -p` and `rsync -t` do.
    return f"{status.st_mtime_ns}:{status.st_ctime_ns}"


def walk(folder: str, above: frozenset[int] = frozenset()) -> Iterator[tuple[str, os.stat_result, bool]]:
    """Every file below a folder, and whether a link leads there. A dangling link is listed itself."""
    try:
        inode = os.stat(folder).st_ino
        entries = [] if inode in above else list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    beat()
    for entry in entries:
        try:
            status = entry.stat()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise
            if not entry.is_symlink():
                continue  # removed since the folder was read
            status = entry.stat(follow_symlinks=False)
        if stat.S_ISDIR(status.st_mode):
            for name, below, is_link in walk(entry.path, above | {inode}):
                yield f"{entry.name}/{name}", below, is_link or entry.is_symlink()
        else:
            yield entry.name, status, entry.is_symlink()


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def file_system(path: str) -> tuple[str, int]:
    """The mount point that holds, or would hold, a path, and its free bytes."""
    path = os.path.realpath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    free = shutil.disk_usage(path).free
    while not os.path.ismount(path):
        path = os.path.dirname(path)
    return path, free


def _make_folder(folder: str) -> None:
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
        if error.errno not in (errno.EINVAL, *_UNSUPPORTED):  # some network mounts can't sync
            raise
