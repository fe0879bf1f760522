"""Tell a store's transient faults from its lasting ones, and retry the first kind."""

import errno
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from shardmill.common.text import format_size
from shardmill.common.watchdog import beat
from shardmill.errors import DeniedError, DiskFullError, MissingError, ShardmillError, StorageError, TransientError
from shardmill.storage import local, remote

T = TypeVar("T")

FIRST_DELAY = 0.2
_LONGEST_DELAY = 10.0
_LONGEST_RETRY_AFTER = 300.0
_CREDENTIAL_FAULTS = {
    "NoCredentialsError",
    "CredentialRetrievalError",
    "MetadataRetrievalError",
    "ExpiredToken",
    "TokenRefreshRequired",
}
_TRANSIENT_STATUS = {408, 409, 429}
_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "IncompleteBody", "XAmzContentSHA256Mismatch", "BadDigest"}
_TRANSIENT_ERRNO = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT}


def with_retries(
    call: Callable[[], T],
    action: str,
    url: str,
    attempts: float = 5,
    on_retry: Callable[[StorageError], None] | None = None,
) -> T:
    """Make one storage call, retrying transient faults with back-off. Failures become StorageErrors."""
    failures = 0
    while True:
        try:
            result = call()
        except Exception as cause:
            if isinstance(cause, ShardmillError | MemoryError):
                raise
            if _lacks_credentials(cause):  # a client that found none would never look again
                remote.forget(url)
            error = _explain(cause, action, url)
            failures += 1
            if not isinstance(error, TransientError) or failures >= attempts:
                raise error from cause
            delay = min(FIRST_DELAY * 2 ** min(failures - 1, 20), _LONGEST_DELAY) * random.uniform(0.5, 1.0)
            delay = max(delay, min(_retry_after(cause), _LONGEST_RETRY_AFTER))
        else:
            beat()
            return result
        if on_retry:
            on_retry(error)
        time.sleep(delay)


def _retry_after(error: BaseException) -> float:
    for cause in _causes(error):
        headers = getattr(cause, "headers", None) or getattr(getattr(cause, "response", None), "headers", None)
        if headers and str(seconds := headers.get("Retry-After", "")).isdigit():
            return float(seconds)
        if headers and (reset := re.search(r"\br=0; *t=(\d+)", headers.get("RateLimit", ""))):  # as the Hub says it
            return float(reset[1])
    return 0


def _codes(error: BaseException) -> set[str]:
    responses = [getattr(cause, "response", None) for cause in _causes(error)]
    return {r.get("Error", {}).get("Code") for r in responses if isinstance(r, dict)}


def _lacks_credentials(error: BaseException) -> bool:
    """A role's credentials come from a service, which may fail for a moment, and they expire."""
    names = {type(cause).__name__ for cause in _causes(error)}
    return bool((names | _codes(error)) & _CREDENTIAL_FAULTS)


def http_status(error: BaseException) -> int | None:
    """The HTTP status behind an error. s3fs maps one status to different exceptions on different servers."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        elif type(cause) is OSError and str(cause).startswith("Forbidden: "):  # all that gcsfs keeps of it
            status = 403
        elif type(cause).__module__ == "gcsfs.retry":
            status = getattr(cause, "code", None)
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
    below = str(getattr(error, "filename", "")) if action == "list" else ""
    what = f"can't {action} {below if below.startswith(url) else url}: {detail}."
    status = http_status(error)
    number = getattr(error, "errno", None)
    is_remote = "://" in url
    if not is_remote and number in (errno.ENOSPC, errno.EDQUOT):
        mount, free = local.file_system(url)
        return DiskFullError(f"{what} Its file system, {mount}, has {format_size(free)} free.")
    if _lacks_credentials(error):
        return TransientError(f"{what} Check the credentials for it.")
    if _is_transient(error, status) if is_remote else number in _TRANSIENT_ERRNO:
        return TransientError(f"{what} Check that the store is up and reachable, then try again.")
    if isinstance(error, PermissionError) or status in (401, 403) or "credentials" in detail:
        return DeniedError(f"{what} Check the {'credentials and ' if is_remote else ''}permissions for it.")
    kind = MissingError if isinstance(error, FileNotFoundError) or status == 404 else StorageError
    return kind(f"{what} Check the path.")


def _is_transient(error: Exception, status: int | None) -> bool:
    if status is not None and status >= 300:
        return (
            (status >= 500 and status != 501) or status in _TRANSIENT_STATUS or bool(_codes(error) & _TRANSIENT_CODES)
        )
    # With no answer from the server, anything but a plain refusal is a broken or slow connection.
    refusals = (FileNotFoundError, PermissionError, IsADirectoryError, NotImplementedError, ValueError, TypeError)
    name = type(error).__name__
    return not isinstance(error, refusals) and not any(w in name for w in ("Credential", "Profile", "Param"))
