"""A file or folder in any store, and the calls that shardmill makes on one."""

import io
import os
import secrets
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from shardmill.common.text import MIB
from shardmill.common.threads import map_ahead
from shardmill.common.watchdog import writing
from shardmill.errors import EMPTY_PATH, Abandoned, DeniedError, MissingError, UsageError
from shardmill.storage import faults, hub, local, remote, s3, web
from shardmill.storage.entry import Entry, local_entry, remote_entry
from shardmill.storage.faults import Action

T = TypeVar("T")

_BLOCK_BYTES = 4 * MIB
_BLOCKS_AHEAD = 2


class Location:
    """A local path or an fsspec URL, with its storage options. `folder / "name"` gives a location within a folder.

    Making one touches no store. Each call retries transient faults, and raises a `StorageError` that names the
    location. Where a method takes `**retry`, those are the `attempts` and `on_retry` of `faults.with_retries`.
    """

    def __init__(self, url: str | os.PathLike[str], options: dict[str, Any] | None = None) -> None:
        url = os.fspath(url).removeprefix("file://")
        if not url.strip():  # The system would take it for the working folder.
            raise UsageError(EMPTY_PATH)
        self.is_local = "://" not in url
        self.is_web = url.startswith(("http://", "https://"))
        self.is_s3 = url.startswith(("s3://", "s3a://"))
        self.url = os.path.abspath(os.path.expanduser(url)) if self.is_local else url.rstrip("/")
        self.options = options or {}

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}", self.options)

    def __str__(self) -> str:
        return self.url

    @property
    def fs(self) -> Any:
        """The fsspec file system of a remote location."""
        return remote.file_system(self.url, self.options)

    @property
    def path(self) -> str:
        """The URL as its file system takes it."""
        if self.is_local:
            return self.url
        return str(self.fs._strip_protocol(self.url))  # noqa: SLF001 (fsspec has no public form of it)

    # Requests

    def call(self, action: Action, request: Callable[[], T], **retry: Any) -> T:
        """Run one request about this location, with the retries and errors that all requests have."""
        try:
            return faults.with_retries(request, action, self.url, **retry)
        except DeniedError:
            if self.is_s3 and action == "read" and self._is_absent_from_s3():
                raise MissingError(f"can't read {self}: there is no such file. Check the path.") from None
            raise

    def change(self, action: Action, request: Callable[[], T], **retry: Any) -> T:
        """Run one request that changes the store. Each try is refused if the work in hand was given up."""

        def guarded() -> T:
            with writing():
                return request()

        return self.call(action, guarded, **retry)

    def _is_absent_from_s3(self) -> bool:
        """Return whether a read was refused only because there is no such file.

        A role that may list only a prefix is refused what isn't there, and the name of that prefix itself.
        """
        parent_url, _, name = self.url.rpartition("/")
        bucket, slash, key = self.path.partition("/")
        if not slash:
            return False
        with suppress(DeniedError):
            return name not in Location(parent_url, self.options).walk(name)
        with suppress(DeniedError):  # If it may be listed as a folder, it is the role's prefix, and no file.
            self._list_s3_page({"Bucket": bucket, "Prefix": f"{key}/", "MaxKeys": 1})
            return True
        return False

    # Reading

    def read(self) -> bytes:
        """Return the whole of a small file."""
        if self.is_local:
            return self.call("read", Path(self.url).read_bytes)
        options = {"max_concurrency": 1} if self.is_s3 else {}  # Otherwise s3fs would first ask for the size.
        return self.call("read", lambda: bytes(self.fs.cat_file(self.path, **options)))

    def read_range(self, start: int, end: int, **retry: Any) -> bytes:
        """Return the bytes from `start` to before `end`. Getting fewer is an error."""
        if end <= start:
            return b""

        def fetch() -> bytes:
            if self.is_local:
                data = local.read_range(self.url, start, end)
            else:
                data = remote.read_range(self.fs, self.path, start, end)
            if len(data) != end - start:
                raise OSError(f"got {len(data):,} of the {end - start:,} bytes at offset {start:,}")
            return data

        return self.call("read", fetch, **retry)

    def as_file(self, size: int) -> "RandomAccessFile":
        """Return a file object for a file of this size. Each read from it is one request."""
        return RandomAccessFile(size, lambda start, count: self.read_range(start, start + count))

    def blocks(self, size: int) -> Iterator[bytes]:
        """Yield a file of this size in order, a few MiB at a time. The next blocks are fetched meanwhile."""

        def read_block(start: int) -> bytes:
            return self.read_range(start, min(start + _BLOCK_BYTES, size))

        return map_ahead(read_block, range(0, size, _BLOCK_BYTES), _BLOCKS_AHEAD)

    def stream(self, block: int) -> Generator[bytes, None, None]:
        """Yield the whole file over one connection, `block` bytes at a time, from a server that can't send ranges."""
        # aiohttp would take a gzipped answer that is cut off for a whole one.
        options = {"auto_decompress": False} if self.is_web else {}
        with self.call("read", lambda: self.fs.open(self.path, "rb", block_size=0, **options)) as answer:
            file = web.without_encoding(answer) if self.is_web else answer
            # Each call reads a whole block, so that a trickle of bytes doesn't count as progress.
            while data := self.call("read", partial(_read_fully, file, block), attempts=1):
                yield data

    # Listing

    def stat(self) -> Entry | None:
        """Return this file's entry, or None if there is a folder here, or nothing."""
        try:
            return self.call("read", self._stat_local if self.is_local else self._stat_remote)
        except MissingError:
            return None

    def _stat_local(self) -> Entry | None:
        try:
            status = os.stat(self.url)
        except NotADirectoryError:
            return None
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{self} is a pipe or a device, which can't be read twice. Name a file.")
        return local_entry(status, is_link=os.path.islink(self.url))

    def _stat_remote(self) -> Entry | None:
        if self.is_web:
            return web.stat(self.fs, self.url)
        if remote.is_bucket(self.url):
            return None
        if self.is_s3:
            return s3.stat(self.fs, self.path)
        info = self.fs.info(self.path)
        return remote_entry(info["size"], info) if info["type"] == "file" else None

    def walk(self, prefix: str = "") -> dict[str, Entry]:
        """Return every file below this folder whose relative path starts with `prefix`, by that path."""
        found = self.call("list", lambda: self._walk(prefix))
        if not prefix:
            return found
        return {name: entry for name, entry in found.items() if name.startswith(prefix)}

    def sizes(self) -> dict[str, int]:
        """Return the size of every file below this folder, by its relative path. That takes less memory than `walk`."""

        def list_sizes() -> dict[str, int]:
            entries = local.walk(self.url) if self.is_local else self._walk("").items()
            return {name: entry.size for name, entry in entries}

        return self.call("list", list_sizes)

    def _walk(self, prefix: str) -> dict[str, Entry]:
        """List the folder. Only S3 makes use of the `prefix`."""
        if self.is_local:
            return dict(local.walk(self.url))
        if self.is_web:
            raise UsageError(f"{self} can't be listed: HTTP has no folders. Name each file's URL.")
        if self.is_s3:
            return s3.walk(self.fs, self.path, prefix, list_page=self._list_s3_page)
        root = self.path.strip("/") + "/"
        found = {}
        for info in remote.find(self.fs, self.url, self.path):
            path = info["name"].lstrip("/")
            if path.startswith(root) and not path.endswith("/"):
                found[path.removeprefix(root)] = remote_entry(info["size"], info)
        return found

    def _list_s3_page(self, request: dict[str, Any]) -> Any:
        return self.call("list", lambda: self.fs.call_s3("list_objects_v2", **request))

    # Writing

    def write(self, data: bytes) -> None:
        """Create or replace a small file, all at once."""
        self.call("write", lambda: self._put(data, replace=True))

    def create(self, data: bytes) -> bool:
        """Create a small file unless it exists, and return whether this call did so.

        False may also mean that an earlier try of this very call got through, so read the file to see whose it is.
        """
        return self.call("write", lambda: self._put(data, replace=False))

    def delete(self) -> None:
        """Delete this file, if it exists."""

        def remove() -> None:
            if self.is_local:
                os.unlink(self.url)
            else:
                self.fs.rm_file(self.path)

        with suppress(MissingError):
            self.change("delete", remove)

    def _put(self, data: bytes, *, replace: bool) -> bool:
        """Write the file, and return False if its name is taken. It may take several requests, so each is guarded."""
        if self.is_local:
            return local.write(self.url, data, replace=replace)
        if remote.has_folders(self.url):
            with writing():
                self.fs.makedirs(self.path.rpartition("/")[0], exist_ok=True)
        if remote.is_arrow(self.fs):
            return self._put_by_renaming(data, replace=replace)
        try:
            with writing():
                self.fs.pipe_file(self.path, data, mode="overwrite" if replace else "create")
        except Exception as error:
            status = faults.http_status(error)
            if isinstance(error, FileExistsError) or status == HTTPStatus.PRECONDITION_FAILED:
                return False
            lacks_conditional_writes = not replace and status == HTTPStatus.NOT_IMPLEMENTED
            if not lacks_conditional_writes:
                raise
            if self.stat() is not None:
                return False
            return self._put(data, replace=True)
        return True

    def _put_by_renaming(self, data: bytes, *, replace: bool) -> bool:
        """Write under a hidden name first, for a store that shows a file while it is being written."""
        if not replace and self.stat():
            return False
        folder, _, name = self.path.rpartition("/")
        hidden = f"{folder}/.{name}.{secrets.token_hex(4)}.tmp"
        with writing():
            self.fs.pipe_file(hidden, data)
        try:
            with writing():
                self.fs.mv(hidden, self.path)
        except Abandoned:
            with suppress(OSError):
                self.fs.rm_file(hidden)
            raise
        return True


def _read_fully(file: Any, size: int) -> bytes:
    """Return the next `size` bytes of a file, or fewer only at its end."""
    data = bytearray()
    while len(data) < size:
        more = file.read(size - len(data))
        if not more:
            break
        data += more
    return bytes(data)


def pin_commits(urls: Iterable[str], options: dict[str, Any]) -> dict[str, Any]:
    """Return storage options with which each hf:// repository among the URLs stays at its present commit."""
    for url in filter(hub.is_repository, urls):
        location = Location(url, options)
        commit = location.call("read", partial(location.fs.commit_of, location.path))
        commits = options.get(hub.COMMITS, {}) | commit
        options = options | {hub.COMMITS: commits}
    return options


class RandomAccessFile(io.RawIOBase):
    """A read-only file object, for pyarrow or zipfile, over a function that takes an offset and a size."""

    def __init__(self, size: int, read: Callable[[int, int], bytes | memoryview]) -> None:
        self._size = size
        self._read = read
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._size
        if offset < 0:
            raise OSError("an offset lies before the start")
        self._position = offset
        return offset

    def read_buffer(self, size: int) -> bytes | memoryview:
        """Read without making a copy. pyarrow calls this in place of `read`."""
        bytes_left = max(self._size - self._position, 0)
        data = self._read(self._position, max(min(size, bytes_left), 0))
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read_buffer(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(self._size if size < 0 else size))
