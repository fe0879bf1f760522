"""Stream a large file to its place. It appears on `commit`, and never otherwise.

`Location.call` makes a request, with retries. `Location.change` does too, but refuses work that was *given up*: work
that stalled or was interrupted, and that another attempt may have taken over.
"""

import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol

from shardmill.common.text import MIB
from shardmill.errors import Abandoned, MissingError, StorageError, TransientError
from shardmill.storage import remote, s3
from shardmill.storage.local import StagedFile
from shardmill.storage.location import Location

PART_SIZE = 5 * MIB
"""The least that S3 takes as one part of a multipart upload."""
_MOST_PARTS = 10_000
_PARTS_IN_FLIGHT = 3
_PARTS_BUFFERED = 2  # One is being filled, and one is being copied out.
_LEAST_FSSPEC_BLOCK = 8 * MIB


class Upload(Protocol):
    """A file on its way to a store. Call `write` any number of times, and then either `commit` or `discard`."""

    def write(self, data: bytes) -> None: ...

    def commit(self) -> None: ...

    def discard(self) -> None:
        """Drop what was written, as far as the store allows. This never raises."""


def open_upload(target: Location, size: int = 0, *, replace: bool = False) -> Upload:
    """Start an upload. The expected `size` matters only for files of many GiB. A remote file is always replaced."""
    if target.is_local:
        return _LocalUpload(target, replace=replace)
    if target.is_s3:
        return _S3Upload(target, _part_size(size))
    return _FsspecUpload(target, _part_size(size))


def upload_memory(target: Location, size: int) -> int:
    """Return the most bytes that an upload of this size holds in memory."""
    if target.is_local:
        return 0
    return (_PARTS_IN_FLIGHT + _PARTS_BUFFERED) * _part_size(size)


def _part_size(size: int) -> int:
    """Return the least multiple of `PART_SIZE` at which a file of this size doesn't have too many parts."""
    multiple = math.ceil(size / (_MOST_PARTS * PART_SIZE))
    return PART_SIZE * max(multiple, 1)


class _LocalUpload:
    """Writes a `StagedFile`, which itself refuses work that was given up."""

    def __init__(self, target: Location, *, replace: bool) -> None:
        self._target = target
        self._replace = replace
        self._file = target.call("write", lambda: StagedFile(target.url))

    def write(self, data: bytes) -> None:
        self._target.call("write", lambda: self._file.write(data), attempts=1)

    def commit(self) -> None:
        was_named = self._target.call("write", lambda: self._file.commit(replace=self._replace), attempts=1)
        if not was_named:
            raise TransientError(f"can't write {self._target}: it already exists.")

    def discard(self) -> None:
        self._file.discard()


class _S3Upload:
    """A multipart upload. Parts go up on threads, each with its own retries, while the caller computes the next."""

    def __init__(self, target: Location, part_size: int) -> None:
        self._target = target
        self._part_size = part_size
        self._buffer = bytearray()
        self._upload_id: str | None = None
        self._starting = threading.Lock()
        self._parts: list[Future[dict[str, Any]]] = []
        self._pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT, thread_name_prefix="shardmill-upload")

    def write(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= self._part_size:  # Some stores insist on equal parts.
            self._send_part()

    def commit(self) -> None:
        if not self._parts:  # A file of less than one part takes a single request.
            self._target.write(bytes(self._buffer))
            return
        if self._buffer:
            self._send_part()
        parts = [part.result() for part in self._parts]
        self._pool.shutdown()
        self._request("complete_multipart_upload", UploadId=self._upload_id, MultipartUpload={"Parts": parts})
        self._upload_id = None

    def discard(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._upload_id:
            # Work that was given up may still drop its own upload, so this is no `change`.
            abort = partial(_s3_request, self._target, "abort_multipart_upload", UploadId=self._upload_id)
            with suppress(StorageError):
                self._target.call("delete", abort)

    def _send_part(self) -> None:
        if len(self._parts) >= _PARTS_IN_FLIGHT:
            self._parts[-_PARTS_IN_FLIGHT].result()  # Wait for room.
        with memoryview(self._buffer) as view:
            body = bytes(view[: self._part_size])
        del self._buffer[: self._part_size]
        number = len(self._parts) + 1
        # The context takes the watchdog's hooks to the thread.
        self._parts.append(self._pool.submit(copy_context().run, self._put_part, number, body))

    def _put_part(self, number: int, body: bytes) -> dict[str, Any]:
        with self._starting:
            if self._upload_id is None:
                self._upload_id = self._request("create_multipart_upload")["UploadId"]
        answer = self._request("upload_part", UploadId=self._upload_id, PartNumber=number, Body=body)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    def _request(self, method: str, **arguments: Any) -> Any:
        try:
            return self._target.change("write", partial(_s3_request, self._target, method, **arguments))
        except MissingError as error:
            raise TransientError(f"can't write {self._target}: the store lost the upload.") from error


class _FsspecUpload:
    """Writes to any other store, through a file object of fsspec's. A failed request can't be tried again."""

    def __init__(self, target: Location, part_size: int) -> None:
        self._target = target
        self._part_size = part_size
        self._file = target.change("write", self._open)

    def _open(self) -> Any:
        fs = self._target.fs
        path = self._target.path
        if remote.has_folders(self._target.url):
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        # With autocommit, closing the file after an error would publish whatever it held by then.
        return fs.open(path, "wb", autocommit=False, block_size=max(_LEAST_FSSPEC_BLOCK, self._part_size))

    def write(self, data: bytes) -> None:
        self._target.change("write", lambda: self._file.write(data), attempts=1)

    def commit(self) -> None:
        self._target.change("write", self._file.close, attempts=1)
        if hasattr(self._file, "commit"):
            self._target.change("write", self._file.commit, attempts=1)

    def discard(self) -> None:
        with suppress(Exception):
            self._file.discard()
        with suppress(Exception):
            self._close_unless_abandoned()
        # Work that was given up is refused this: by now the name may hold the file of whoever took over.
        with suppress(Exception):
            self._target.delete()

    def _close_unless_abandoned(self) -> None:
        """Close the file, which on Azure publishes it, or else see that it is never closed."""
        from fsspec.spec import AbstractBufferedFile

        try:
            self._target.change("write", self._file.close, attempts=1)
        except Abandoned:
            if isinstance(self._file, AbstractBufferedFile):
                self._file.closed = True  # Otherwise its finalizer would close it.


def unfinished_uploads(folder: Location) -> list[tuple[str, str]]:
    """Return the relative path and the id of each multipart upload below a folder. Only S3 has any."""
    if not folder.is_s3:
        return []
    bucket, prefix = s3.bucket_and_prefix(folder.path)
    found: list[tuple[str, str]] = []
    request = {"Bucket": bucket, "Prefix": prefix}
    while True:
        page = folder.call("list", lambda: folder.fs.call_s3("list_multipart_uploads", **request))  # noqa: B023
        found += [(item["Key"][len(prefix) :], item["UploadId"]) for item in page.get("Uploads", ())]
        if not page.get("IsTruncated"):
            return found
        request |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}


def abort_upload(target: Location, upload_id: str) -> None:
    with suppress(MissingError):
        target.change("delete", partial(_s3_request, target, "abort_multipart_upload", UploadId=upload_id))


def _s3_request(target: Location, method: str, **arguments: Any) -> Any:
    """Make one try of a request. Each try looks the client up anew, since one that lacked credentials is replaced."""
    return s3.object_request(target.fs, target.path, method, **arguments)
