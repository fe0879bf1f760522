"""A file or folder in any store, and the calls that shardmill makes on one."""

import io
import os
import secrets
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from shardmill.common.text import MIB
from shardmill.common.threads import map_ahead
from shardmill.common.watchdog import writing
from shardmill.errors import Abandoned, DeniedError, MissingError, UsageError
from shardmill.storage import faults, hub, local, remote

T = TypeVar("T")
_BLOCK = 4 * MIB


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A file as a listing shows it."""

    size: int  # 0 if a web server doesn't say
    identity: str | None
    seekable: bool = True
    inode: tuple[int, ...] | None = None  # the same for all local paths that lead to one file
    is_link: bool = False  # whether the path goes through a symbolic link


def _local_entry(status: os.stat_result, is_link: bool) -> Entry:
    # Some network mounts number their files badly, or not at all, so the size and time must agree too.
    inode = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns) if status.st_ino else None
    return Entry(status.st_size, local.identity(status), inode=inode, is_link=is_link)


class RandomAccessFile(io.RawIOBase):
    """A file for pyarrow, over a function that takes an offset and a size."""

    def __init__(self, size: int, read: Callable[[int, int], bytes | memoryview]) -> None:
        self._size, self._read, self._at = size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.read_buffer(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("an offset lies before the start")
        self._at = at
        return at

    def read_buffer(self, size: int) -> bytes | memoryview:
        data = self._read(self._at, max(min(size, self._size - self._at), 0))
        self._at += len(data)
        return data

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(self._size if size < 0 else size))


class Location:
    """A local path or an fsspec URL. Calls retry transient faults, and raise StorageErrors that name it."""

    def __init__(self, url: str | os.PathLike[str], options: dict[str, Any] | None = None) -> None:
        url = os.fspath(url).removeprefix("file://")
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
        return remote.file_system(self.url, self.options)

    @property
    def path(self) -> str:
        """The URL as its file system takes it."""
        return self.url if self.is_local else str(self.fs._strip_protocol(self.url))  # noqa: SLF001 (fsspec has no other)

    def call(self, action: str, function: Callable[[], T], **retry: Any) -> T:
        """Run one request about this location, with the retries and errors that all requests have."""
        try:
            return faults.with_retries(function, action, self.url, **retry)
        except DeniedError:
            if self.is_s3 and action == "read" and self._is_absent_from_s3():
                raise MissingError(f"can't read {self}: there is no such file. Check the path.") from None
            raise

    def change(self, action: str, request: Callable[[], T], **retry: Any) -> T:
        """Run one request that changes the store. Each try is refused if the work in hand was given up."""

        def guarded() -> T:
            with writing():
                return request()

        return self.call(action, guarded, **retry)

    def read(self) -> bytes:
        if self.is_local:
            return self.call("read", Path(self.url).read_bytes)
        one_request = {"max_concurrency": 1} if self.is_s3 else {}
        return self.call("read", lambda: bytes(self.fs.cat_file(self.path, **one_request)))

    def read_range(self, start: int, end: int, **retry: Any) -> bytes:
        """Exactly these bytes."""

        def fetch() -> bytes:
            if self.is_local:
                data = local.read_range(self.url, start, end)
            else:
                data = remote.read_range(self.fs, self.path, start, end)
            if len(data) != end - start:
                raise OSError(f"got {len(data):,} of the {end - start:,} bytes at offset {start:,}")
            return data

        return self.call("read", fetch, **retry) if end > start else b""

    def blocks(self, size: int) -> Iterator[bytes]:
        """A file of this size, in order, a few MiB at a time."""
        return map_ahead(lambda at: self.read_range(at, min(at + _BLOCK, size)), range(0, size, _BLOCK), 2)

    def stream(self, block: int) -> Generator[bytes, None, None]:
        """The whole file over one connection, for servers that can't send ranges."""
        # aiohttp would take a gzipped answer that is cut off for a whole one.
        options = {"auto_decompress": False} if self.is_web else {}
        with self.call("read", lambda: self.fs.open(self.path, "rb", block_size=0, **options)) as answer:
            file = remote.web_content(answer) if self.is_web else answer

            def read_block() -> bytes:  # a whole one, so that a trickle of bytes doesn't count as progress
                data = bytearray()
                while len(data) < block and (more := file.read(block - len(data))):
                    data += more
                return bytes(data)

            while data := self.call("read", read_block, attempts=1):
                yield data

    def stat(self) -> Entry | None:
        """This file's entry; None for a folder or for nothing."""
        try:
            return self.call("read", self._stat)
        except MissingError:
            return None

    def _stat(self) -> Entry | None:
        if self.is_local:
            with suppress(NotADirectoryError):
                status = os.stat(self.url)
                if stat.S_ISREG(status.st_mode):
                    return _local_entry(status, os.path.islink(self.url))
                if not stat.S_ISDIR(status.st_mode):
                    raise UsageError(f"{self} is a pipe or a device, which can't be read twice. Name a file.")
            return None
        if self.is_web:
            size, identity, seekable = remote.probe_http(self.fs, self.url)
            return Entry(size or 0, identity, seekable)
        if remote.is_bucket(self.url):
            return None
        if self.is_s3:  # s3fs would go on to ask for the bucket, or to list it, which few roles may
            bucket, _, key = self.path.partition("/")
            head = self.fs.call_s3("head_object", Bucket=bucket, Key=key, **self.fs.req_kw)
            return Entry(head["ContentLength"], remote.identity(head))
        info = self.fs.info(self.path)
        return Entry(info["size"], remote.identity(info)) if info["type"] == "file" else None

    def walk(self, prefix: str = "") -> dict[str, Entry]:
        """Every file below this folder whose relative path starts with `prefix`, by that path."""
        found = self.call("list", lambda: self._walk(prefix))
        return {name: entry for name, entry in found.items() if name.startswith(prefix)} if prefix else found

    def _walk(self, prefix: str) -> dict[str, Entry]:
        if self.is_local:
            return {name: _local_entry(status, is_link) for name, status, is_link in local.walk(self.url)}
        if self.is_web:
            raise UsageError(f"{self} can't be listed: HTTP has no folders. Name each file's URL.")
        if self.is_s3:
            return self._walk_s3(prefix)
        root = self.path.strip("/") + "/"
        infos = ((info["name"].lstrip("/"), info) for info in remote.find(self.fs, self.url, self.path))
        return {
            name[len(root) :]: Entry(info["size"], remote.identity(info))
            for name, info in infos
            if name.startswith(root) and not name.endswith("/")
        }

    def _walk_s3(self, prefix: str) -> dict[str, Entry]:
        # s3fs's find keeps a dict of a dozen fields for each key, which is gigabytes for a million.
        bucket, _, folder = self.path.partition("/")
        folder += "/" if folder else ""
        if bucket.endswith("--x-s3"):  # S3 Express lists only whole folders
            prefix = prefix[: prefix.rfind("/") + 1]
        found: dict[str, Entry] = {}
        request = {"Bucket": bucket, "Prefix": folder + prefix, **self.fs.req_kw}
        while True:
            page = self.call("list", lambda: self.fs.call_s3("list_objects_v2", **request))
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    found[item["Key"][len(folder) :]] = Entry(item["Size"], remote.identity(item))
            if not page.get("IsTruncated"):
                return found
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _is_absent_from_s3(self) -> bool:
        """A role that may list only a prefix is refused what isn't there, and the name of that prefix itself."""
        parent, _, name = self.url.rpartition("/")
        with suppress(DeniedError):
            return "/" in self.path and name not in Location(parent, self.options).walk(name)
        with suppress(DeniedError):
            bucket, _, key = self.path.partition("/")
            self.call("list", lambda: self.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{key}/", MaxKeys=1))
            return True
        return False

    def write(self, data: bytes) -> None:
        """Create or replace a small file, all at once."""
        self.call("write", lambda: self._put(data, replace=True))

    def create(self, data: bytes) -> bool:
        """Create a small file unless it exists.

        False may also mean that an earlier try of this very call got through, so read the file to see
        whose it is.
        """
        return self.call("write", lambda: self._put(data, replace=False))

    def _put(self, data: bytes, *, replace: bool) -> bool:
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
            if isinstance(error, FileExistsError) or status == 412:
                return False
            if replace or status != 501:
                raise
            # The store has no conditional writes.
            return self.stat() is None and self._put(data, replace=True)
        return True

    def _put_by_renaming(self, data: bytes, *, replace: bool) -> bool:
        """Such a store shows a file while it is written."""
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

    def delete(self) -> None:
        with suppress(MissingError):
            self.change("delete", lambda: os.unlink(self.url) if self.is_local else self.fs.rm_file(self.path))


def pin_commits(urls: Iterable[str], options: dict[str, Any]) -> dict[str, Any]:
    """Store options with which each hf:// repository among the URLs stays as it is now."""
    for url in filter(hub.is_repository, urls):
        location = Location(url, options)
        commit = location.call("read", partial(location.fs.commit_of, location.path))
        options = options | {hub.COMMITS: options.get(hub.COMMITS, {}) | commit}
    return options
