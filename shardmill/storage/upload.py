"""Stream a large file to its place. It appears on `commit`, and never otherwise."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any, Protocol

from shardmill.common.text import MIB
from shardmill.errors import Abandoned, MissingError, StorageError, TransientError
from shardmill.storage import remote
from shardmill.storage.local import StagedFile
from shardmill.storage.location import Location

PART_SIZE = 5 * MIB
_PARTS_IN_FLIGHT, _MOST_PARTS = 3, 10_000


class Upload(Protocol):
    def write(self, data: bytes) -> None: ...
    def commit(self) -> None: ...
    def discard(self) -> None:
        """Drop what was written, as far as the store allows. Never raises."""


def open_upload(target: Location, size: int = 0, *, replace: bool = False) -> Upload:
    """`size` matters only for files of many GiB. A remote file is always replaced."""
    if target.is_local:
        return _LocalUpload(target, replace)
    return (_S3Upload if target.is_s3 else _FsspecUpload)(target, _part_size(size))


def upload_memory(target: Location, size: int) -> int:
    return 0 if target.is_local else (_PARTS_IN_FLIGHT + 2) * _part_size(size)


def _part_size(size: int) -> int:
    return PART_SIZE * max(-(-size // (_MOST_PARTS * PART_SIZE)), 1)


class _LocalUpload:
    def __init__(self, target: Location, replace: bool) -> None:
        self._target, self._replace = target, replace
        self._file = target.call("write", lambda: StagedFile(target.url))

    def write(self, data: bytes) -> None:
        self._target.call("write", lambda: self._file.write(data), attempts=1)

    def commit(self) -> None:
        if not self._target.call("write", lambda: self._file.commit(replace=self._replace), attempts=1):
            raise TransientError(f"can't write {self._target}: it already exists.")

    def discard(self) -> None:
        self._file.discard()


class _S3Upload:
    """Parts go up on threads, each with its own retries, while the caller computes the next."""

    def __init__(self, target: Location, part_size: int) -> None:
        self._target, self._part_size = target, part_size
        self._buffer = bytearray()
        self._upload_id: str | None = None
        self._starting = threading.Lock()
        self._parts: list[Future[dict[str, Any]]] = []
        self._pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT, thread_name_prefix="shardmill-upload")

    def write(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= self._part_size:  # some stores insist on equal parts
            self._send_part()

    def commit(self) -> None:
        if not self._parts:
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
            with suppress(StorageError):
                # Work that was given up may still drop its own upload, so this is no `change`.
                abort = _s3_request(self._target, "abort_multipart_upload", UploadId=self._upload_id)
                self._target.call("delete", abort)

    def _send_part(self) -> None:
        if len(self._parts) >= _PARTS_IN_FLIGHT:
            self._parts[-_PARTS_IN_FLIGHT].result()
        with memoryview(self._buffer) as view:
            body = bytes(view[: self._part_size])
        del self._buffer[: self._part_size]
        self._parts.append(self._pool.submit(copy_context().run, self._put_part, len(self._parts) + 1, body))

    def _put_part(self, number: int, body: bytes) -> dict[str, Any]:
        with self._starting:
            self._upload_id = self._upload_id or self._request("create_multipart_upload")["UploadId"]
        answer = self._request("upload_part", UploadId=self._upload_id, PartNumber=number, Body=body)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    def _request(self, method: str, **arguments: Any) -> Any:
        try:
            return self._target.change("write", _s3_request(self._target, method, **arguments))
        except MissingError as error:
            raise TransientError(f"can't write {self._target}: the store lost the upload.") from error


class _FsspecUpload:
    def __init__(self, target: Location, part_size: int) -> None:
        self._target, self._part_size = target, part_size
        self._file = target.change("write", self._open)

    def _open(self) -> Any:
        fs, path = self._target.fs, self._target.path
        if remote.has_folders(self._target.url):
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        # With autocommit, closing the file after an error would publish whatever it held by then.
        return fs.open(path, "wb", autocommit=False, block_size=max(8 * MIB, self._part_size))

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
                self._file.closed = True  # or its finalizer would close it


def unfinished_uploads(folder: Location) -> list[tuple[str, str]]:
    """The relative path and id of each multipart upload below an S3 folder."""
    if not folder.is_s3:
        return []
    bucket, _, prefix = folder.path.partition("/")
    prefix += "/" if prefix else ""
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
        target.change("delete", _s3_request(target, "abort_multipart_upload", UploadId=upload_id))


def _s3_request(target: Location, method: str, **arguments: Any) -> Callable[[], Any]:
    bucket, _, key = target.path.partition("/")
    return lambda: target.fs.call_s3(method, Bucket=bucket, Key=key, **arguments)
