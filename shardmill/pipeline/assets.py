"""Assets: the files that a stage needs on every worker, such as a model or the index of some test sets.

A stage makes its assets while the job is planned. The build stores them with the dataset, under names that come from
their content. Each worker fetches an asset once, and keeps it loaded from one shard to the next. An asset that is too
large to hold, such as a model, is given as a local file.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from shardmill.errors import MissingError, UsageError
from shardmill.format.large_files import hash_file
from shardmill.format.paths import asset_path
from shardmill.format.receipt import StoredFile
from shardmill.options import Job
from shardmill.sources.listing import Listing
from shardmill.storage import Location

T = TypeVar("T")

AssetContent = bytes | Path


class CallUserCode(Protocol):
    """Returns what `work` does, which loads or runs a user's function. Errors call the function by its `title`."""

    def __call__(self, work: Callable[[], T], title: str, /) -> T: ...


@dataclass(frozen=True)
class Planning:
    """What a stage may look at while it makes its assets."""

    job: Job
    listing: Listing
    """The job's source files. A stage may add to its notes and warnings, which the user is shown."""
    call_user_code: CallUserCode

    def read(self, url: str, flag: str) -> bytes:
        """Return the content of the local or remote file that a flag names."""
        try:
            return Location(url, self.job.source_options).read()
        except MissingError:
            raise UsageError(f"{flag} {url}: there is no such file. Check the path.") from None


@dataclass(frozen=True)
class NewAsset:
    """An asset as its stage hands it over."""

    content: AssetContent
    memory: int | None = None
    """The bytes that it takes once it is loaded, if that differs from the size of its content."""
    details: Any = None
    """Any small value that the stage wants back on the workers."""
    in_key: bool = True
    """Whether the hash of its content is added to the shards' keys, so that a change rebuilds them.

    If not, the stage's own `key` must cover it.
    """
    path_of: Callable[[str], str] = asset_path
    """This gives its path within the dataset, from the hash of its content."""

    def without_content(self) -> "Asset":
        if isinstance(self.content, Path):
            size, sha256 = self.content.stat().st_size, hash_file(self.content)
        else:
            size, sha256 = len(self.content), hashlib.sha256(self.content).hexdigest()
        return Asset(
            file=StoredFile(self.path_of(sha256), size, sha256),
            memory=size if self.memory is None else self.memory,
            details=self.details,
            in_key=self.in_key,
        )


@dataclass(frozen=True)
class Asset:
    """A `NewAsset` with its stored file in place of its content. It is small enough to send with every shard."""

    file: StoredFile
    memory: int
    details: Any
    in_key: bool
