"""Tell a store's transient faults from its lasting ones, and retry the first kind."""

import errno
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import Literal, TypeVar

from shardmill.common.text import format_size
from shardmill.common.watchdog import beat
from shardmill.errors import DeniedError, DiskFullError, MissingError, ShardmillError, StorageError, TransientError
from shardmill.storage import local, remote

T = TypeVar("T")

Action = Literal["read", "list", "write", "delete"]
"""The kinds of request."""

# These are in seconds.
FIRST_DELAY = 0.2
_LONGEST_DELAY = 10.0
_LONGEST_RETRY_AFTER = 300.0
_MOST_DOUBLINGS = 20  # A stream retries without end, and a float would overflow.

# Each of these is the name of an exception of botocore's, or an error code of S3's.
_CREDENTIAL_FAULTS = {
    "NoCredentialsError",
    "CredentialRetrievalError",
    "MetadataRetrievalError",
    "ExpiredToken",
    "TokenRefreshRequired",
}
_TRANSIENT_STATUSES = {408, 409, 429}
_TRANSIENT_S3_CODES = {"RequestTimeout", "SlowDown", "IncompleteBody", "XAmzContentSHA256Mismatch", "BadDigest"}
_TRANSIENT_ERRNOS = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT}
_REFUSALS = (FileNotFoundError, PermissionError, IsADirectoryError, NotImplementedError, ValueError, TypeError)
_MISCONFIGURATION_WORDS = ("Credential", "Profile", "Param")  # They occur in the names of the drivers' exceptions.
_HUB_RATE_LIMIT = re.compile(r"\br=0; *t=(\d+)")  # No requests remain for this many seconds.


def with_retries(
    request: Callable[[], T],
    action: Action,
    url: str,
    *,
    attempts: float = 5,
    on_retry: Callable[[StorageError], None] | None = None,
) -> T:
    """Make one storage request, and retry transient faults with back-off. A failure becomes a `StorageError`.

    `attempts` may be infinite. `on_retry` is told of each fault before the wait, and may raise to end the tries.
    """
    failures = 0
    while True:
        try:
            result = request()
        except (ShardmillError, MemoryError):
            raise
        except Exception as cause:
            if _lacks_credentials(cause):  # A client that found none would never look again.
                remote.forget(url)
            error = _explain(cause, action, url)
            failures += 1
            if not isinstance(error, TransientError) or failures >= attempts:
                raise error from cause
            delay = _delay_after(cause, failures)
        else:
            beat()
            return result
        if on_retry:
            on_retry(error)
        time.sleep(delay)


def _delay_after(error: Exception, failures: int) -> float:
    """Return the seconds to wait: about twice as long after each failure, or longer if the server asks for that."""
    doublings = min(failures - 1, _MOST_DOUBLINGS)
    back_off = min(FIRST_DELAY * 2.0**doublings, _LONGEST_DELAY) * random.uniform(0.5, 1.0)
    return max(back_off, min(_requested_delay(error), _LONGEST_RETRY_AFTER))


# What the drivers' exceptions hold. Each driver has its own ways, and wraps the exceptions of its HTTP library.


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, the one that caused it, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def http_status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error. s3fs maps one status to different exceptions on different servers."""
    for cause in _causes(error):
        status = _own_status(cause)
        if isinstance(status, int):
            return status
    return None


def _own_status(error: BaseException) -> object:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # This is botocore's form.
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if type(error) is OSError and str(error).startswith("Forbidden: "):  # This is all that gcsfs keeps of a 403.
        return 403
    if type(error).__module__ == "gcsfs.retry":
        return getattr(error, "code", None)
    return getattr(error, "status", None) or getattr(response, "status_code", None)


def _requested_delay(error: BaseException) -> float:
    """Return the seconds that the server's answer asks us to wait, or 0."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        headers = getattr(cause, "headers", None) or getattr(response, "headers", None)
        if not headers:
            continue
        retry_after = str(headers.get("Retry-After", ""))
        if retry_after.isdigit():
            return float(retry_after)
        rate_limit = _HUB_RATE_LIMIT.search(headers.get("RateLimit", ""))
        if rate_limit:
            return float(rate_limit[1])
    return 0


def _s3_codes(error: BaseException) -> set[str]:
    responses = [getattr(cause, "response", None) for cause in _causes(error)]
    return {response.get("Error", {}).get("Code") for response in responses if isinstance(response, dict)}


def _lacks_credentials(error: BaseException) -> bool:
    """Return whether credentials were missing or had expired. A role's come from a service, which may fail briefly."""
    names = {type(cause).__name__ for cause in _causes(error)}
    return not _CREDENTIAL_FAULTS.isdisjoint(names | _s3_codes(error))


# What kind of fault it is


def _explain(error: Exception, action: Action, url: str) -> StorageError:
    """Return our own error for a driver's or the system's. Its class says what kind of fault it is."""
    detail = (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(". ")
    problem = f"can't {action} {_failed_place(error, action, url)}: {detail}."
    status = http_status(error)
    error_number = getattr(error, "errno", None)
    is_remote = "://" in url

    if not is_remote and error_number in (errno.ENOSPC, errno.EDQUOT):
        mount, free = local.file_system(url)
        return DiskFullError(f"{problem} Its file system, {mount}, has {format_size(free)} free.")
    if _lacks_credentials(error):
        return TransientError(f"{problem} Check the credentials for it.")
    is_transient = _is_transient_remotely(error, status) if is_remote else error_number in _TRANSIENT_ERRNOS
    if is_transient:
        return TransientError(f"{problem} Check that the store is up and reachable, then try again.")
    # Some drivers say that credentials are wrong only in their message.
    if isinstance(error, PermissionError) or status in (401, 403) or "credentials" in detail:
        to_check = "credentials and permissions" if is_remote else "permissions"
        return DeniedError(f"{problem} Check the {to_check} for it.")
    if isinstance(error, FileNotFoundError) or status == 404:
        return MissingError(f"{problem} Check the path.")
    return StorageError(f"{problem} Check the path.")


def _failed_place(error: Exception, action: Action, url: str) -> str:
    """Return the URL, or the folder below it at which a listing failed."""
    file_name = str(getattr(error, "filename", ""))
    if action == "list" and file_name.startswith(url):
        return file_name
    return url


def _is_transient_remotely(error: Exception, status: int | None) -> bool:
    if status is not None and status >= 300:
        is_server_fault = status >= 500 and status != 501  # 501 means "not implemented", which lasts.
        return is_server_fault or status in _TRANSIENT_STATUSES or bool(_s3_codes(error) & _TRANSIENT_S3_CODES)
    # With no answer from the server, anything but a plain refusal is a broken or slow connection.
    is_misconfigured = any(word in type(error).__name__ for word in _MISCONFIGURATION_WORDS)
    return not isinstance(error, _REFUSALS) and not is_misconfigured
