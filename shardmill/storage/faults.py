"""Tell a store's transient faults from its lasting ones, and retry the first kind."""

import errno
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from shardmill.errors import DiskFullError, MissingError, ShardmillError, StorageError, TransientError
from shardmill.storage import local
from shardmill.text import format_size

T = TypeVar("T")

FIRST_DELAY = 0.2
_LONGEST_DELAY = 10.0
_TRANSIENT_STATUS = {408, 409, 429}
_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "IncompleteBody", "XAmzContentSHA256Mismatch", "BadDigest"}
_TRANSIENT_ERRNO = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT}


def with_retries(
    call: Callable[[], T], action: str, url: str, attempts: int = 5, on_retry: Callable[[], None] | None = None
) -> T:
    """Make one storage call, retrying transient faults with back-off. Failures become StorageErrors."""
    failures = 0
    while True:
        try:
            return call()
        except Exception as cause:
            if isinstance(cause, ShardmillError | MemoryError):
                raise
            error = _explain(cause, action, url)
            failures += 1
            if not isinstance(error, TransientError) or failures >= attempts:
                raise error from cause
        if on_retry:
            on_retry()
        time.sleep(min(FIRST_DELAY * 2 ** (failures - 1), _LONGEST_DELAY) * random.uniform(0.5, 1.0))


def http_status(error: BaseException) -> int | None:
    """The HTTP status behind an error. s3fs maps one status to different exceptions on different servers."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int):
            return status
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _explain(error: Exception, action: str, url: str) -> StorageError:
    detail = (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(". ")
    what = f"can't {action} {url}: {detail}."
    status = http_status(error)
    number = getattr(error, "errno", None)
    remote = "://" in url
    if not remote and number in (errno.ENOSPC, errno.EDQUOT):
        mount, free = local.file_system(url)
        return DiskFullError(f"{what} Its file system, {mount}, has {format_size(free)} free.")
    if _is_transient(error, status) if remote else number in _TRANSIENT_ERRNO:
        return TransientError(f"{what} Check that the store is up and reachable, then try again.")
    if isinstance(error, PermissionError) or status in (401, 403) or "credentials" in detail:
        return StorageError(f"{what} Check the {'credentials and ' if remote else ''}permissions for it.")
    kind = MissingError if isinstance(error, FileNotFoundError) or status == 404 else StorageError
    return kind(f"{what} Check the path.")


def _is_transient(error: Exception, status: int | None) -> bool:
    if status is not None and status >= 300:
        responses = [getattr(cause, "response", None) for cause in _causes(error)]
        codes = {r.get("Error", {}).get("Code") for r in responses if isinstance(r, dict)}
        return (status >= 500 and status != 501) or status in _TRANSIENT_STATUS or bool(codes & _TRANSIENT_CODES)
    # With no answer from the server, anything but a plain refusal is a broken or slow connection.
    refusals = (FileNotFoundError, PermissionError, IsADirectoryError, NotImplementedError, ValueError, TypeError)
    name = type(error).__name__
    return not isinstance(error, refusals) and not any(w in name for w in ("Credential", "Profile", "Param"))
