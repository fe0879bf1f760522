"""What a store tells of a file without sending it."""

import os
from typing import Any

import msgspec

_IDENTITY_FIELDS = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime")


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A file as a listing shows it."""

    size: int  # It is 0 if a web server doesn't say.
    identity: str | None  # This changes when the file does. It is None if the store tells nothing of the kind.
    seekable: bool = True  # Whether the file can be read in ranges.
    inode: tuple[int, ...] | None = None  # This is the same for all local paths that lead to one file.
    is_link: bool = False  # Whether the path goes through a symbolic link.


def local_entry(status: os.stat_result, *, is_link: bool) -> Entry:
    # ctime catches an edit whose mtime was put back, as `cp -p` and `rsync -t` do.
    identity = f"{status.st_mtime_ns}:{status.st_ctime_ns}"
    # Some network mounts number their files badly, or not at all, so the size and time must agree too.
    inode = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns) if status.st_ino else None
    return Entry(size=status.st_size, identity=identity, inode=inode, is_link=is_link)


def remote_entry(size: int, info: dict[str, Any]) -> Entry:
    """Return the entry of a file that a store describes in `info`. Each store has its own field for the identity."""
    for field in _IDENTITY_FIELDS:
        if info.get(field):
            return Entry(size=size, identity=str(info[field]).strip('"'))
    return Entry(size=size, identity=None)
