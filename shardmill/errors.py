"""The errors that shardmill raises on purpose. Each message says what, where and what to do."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

EMPTY_PATH = 'a path is empty, as when a variable is not set. Give a path or a URL. For the working folder, write ".".'


class ShardmillError(Exception):
    """Something went wrong that the message explains in full."""


class BadFilesError(ShardmillError):
    """An error for which particular files are at fault."""

    @property
    def files(self) -> list[str]:
        """The URLs or paths of the files that are at fault."""
        raise NotImplementedError


class UsageError(ShardmillError, ValueError):
    """The call itself is wrong: an option, a name or a path."""


class SourceError(BadFilesError):
    """Some source files can't be read. `causes` says why, by URL. The build could publish without those files."""

    def __init__(self, causes: dict[str, str]) -> None:
        super().__init__(causes)
        self.causes = causes

    @property
    def files(self) -> list[str]:
        return list(self.causes)

    def __str__(self) -> str:
        return "\n".join(f"{url} {cause}" for url, cause in self.causes.items())


class ColumnError(SourceError):
    """A source file lacks a column that was asked for, or doesn't show what its columns are."""


class TooLargeError(SourceError):
    """Part of a source file needs more than --worker-memory."""


class DatasetError(ShardmillError):
    """A stored dataset is missing, damaged or too new."""


class StorageError(ShardmillError):
    """A store refused a request, and would again."""


class TransientError(StorageError):
    """A store failed in a way that may pass: a 5xx, throttling, a reset or a short read."""


class WorkerDied(TransientError):
    """The worker that ran a unit died, or ran out of memory."""


class Stalled(TransientError):
    """Work made no progress for --stall-timeout, and was given up."""

    def __init__(self, what: str, seconds: float) -> None:
        super().__init__(what, seconds)
        self.what = what
        self.seconds = seconds

    def __str__(self) -> str:
        return (
            f"{self.what} made no progress for {self.seconds:g} s. A store, a worker, or any transform or chat "
            "template may be stuck. If it is only slow, raise --stall-timeout."
        )


class Abandoned(StorageError):
    """Work that was given up has tried to write. Nobody waits for it any more, so no user sees this."""


class DeniedError(StorageError):
    """The credentials don't allow a request."""


class MissingError(StorageError):
    """There is no such file."""


class DiskFullError(StorageError):
    """A local file system has no room left."""


def import_extra(module: str, extra: str, need: str) -> Any:
    """Import a library that is in an extra. `need` says what needs it, as the start of the error's sentence."""
    try:
        return import_module(module)
    except ImportError:
        raise missing_extra(extra, need) from None


def missing_extra(extra: str, need: str) -> UsageError:
    return UsageError(f"{need}, and that needs an extra. In shardmill's clone, run: pip install '.[{extra}]'")


def check_whole_install() -> None:
    """Raise if this install lacks the packages for building, as one on a training node may."""
    if find_spec("prefect") is None:
        raise UsageError(
            "this install only reads. For the commands and flows, run this in shardmill's clone: pip install ."
        )
