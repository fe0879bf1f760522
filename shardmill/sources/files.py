"""A source file, and what its name says of it."""

import glob
import os
import re
from functools import cache
from typing import Any
from urllib.parse import unquote

import msgspec

from shardmill.sources.settings import FileSettings
from shardmill.storage import Location
from shardmill.storage.patterns import compile_glob

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".tgz")
ARCHIVES = ("zip", "tar", "xlsx", "xlsm")
METADATA_FILE = re.compile(r"(^|/)metadata\.(csv|jsonl|parquet)$")
"""This finds the file of a media folder that has a row for each sample."""
LAYOUT_MARKER = re.compile(
    r"(^|/)(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json|manifests/\d{8}\.json|dataset_dict\.json)"
)
"""This finds what marks Delta, Hudi, Iceberg, a shardmill dataset and a saved DatasetDict."""
HUB_CACHE = re.compile(r"(.*/(?:datasets|models|spaces)--[^/]+)/snapshots/")
"""This matches a folder in the cache of the Hub's client. Its files are links to others, below the group's path."""

# A suffix has a letter in it. A number after it is a log's rotation, as in events.jsonl.1.
_NAME_WITH_SUFFIX = re.compile(r"(?P<stem>.*[^/])\.(?P<suffix>\w*[A-Za-z]\w*)(?P<rotation>\.\d+)?")
_PARTITION_FOLDER = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)(?=/)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_READ_OTHERWISE_OUTSIDE_REPOSITORY = {
    *(
        "",
        "txt",
        "json",
        "jsonl",
        "ndjson",
        "csv",
        "tsv",
        "parquet",
        "pq",
        "arrow",
        "feather",
        "ipc",
        "warc",
        "wet",
        "arc",
    ),
    *ARCHIVES,
}

_compiled = cache(compile_glob)


class Exclusion(msgspec.Struct, frozen=True):
    """One --exclude. It matches a file's whole path, or any tail of its name that starts at a folder or file."""

    pattern: str  # As the user gave it.
    url: str  # The pattern as an absolute path or a URL.
    url_glob: str  # The same as a glob.

    @classmethod
    def of(cls, pattern: str) -> "Exclusion":
        url = Location(pattern).url
        # As with sources, a path that exists is literal, even with brackets in it.
        url_glob = glob.escape(url) if os.path.exists(url) else url
        return cls(pattern=pattern, url=url, url_glob=url_glob)

    def matches(self, url: str, name: str) -> bool:
        """Return whether this excludes a file. `name` is the file's path within its source."""
        if url == self.url or _compiled(self.url_glob).match(url):
            return True
        tail_glob = _compiled(self.pattern.rstrip("/"))
        segments = name.split("/")
        tails = ("/".join(segments[start:]) for start in range(len(segments)))
        return any(tail == self.pattern or tail_glob.match(tail) for tail in tails)


class Attachment(msgspec.Struct, frozen=True, gc=False):
    """A further file that a row of a media folder's metadata names."""

    name: str  # Its path from the metadata's folder.
    size: int
    identity: str


class ListedRow(msgspec.Struct, frozen=True, gc=False):
    """A row of a media folder's metadata. The first file that it names carries it."""

    own_name: str  # That file's path from the metadata's folder.
    values: bytes  # The columns, as a MessagePack map.
    file_columns: tuple[str, ...]  # Those whose values are names of files, which their bytes will replace.
    features: bytes  # The columns' features, as a JSON object.
    others: tuple[Attachment, ...]


class SourceFile(msgspec.Struct, frozen=True, gc=False):
    """One file that a build reads, or one member of an archive."""

    url: str
    name: str  # Its path within its source, which stays the same when the corpus is moved.
    split: str
    size: int
    identity: str | None  # This changes when the file does. It is None if the store tells nothing of the kind.
    seekable: bool = True  # Whether it can be read in ranges.
    constants: tuple[tuple[str, Any], ...] = ()  # The value of each column that it may lack, such as a partition's.
    exclusions: tuple[Exclusion, ...] = ()  # An archive has the job's, for its members.
    may_hold_splits: bool = False  # Whether an archive's members may be in other splits than it is.
    settings: FileSettings | None = None  # How its Hub dataset's card says that it is read.
    path: str | None = None  # With --keep path, its path from the source. That is "" if it is the source itself.
    in_repository: bool = False  # Whether it is one text if it isn't binary, whatever its name and content suggest.
    row: ListedRow | None = None  # In a media folder, the record that it stands for.

    def reading_details(self) -> list[Any]:
        """Return what else decides its records than its name, bytes and constants. For most files that is nothing."""
        details: list[Any] = []
        if self.row:
            details.append(self.row)
        # Source code is read in the same way outside a repository.
        if self.in_repository and stem_and_suffix(self.name)[1] in _READ_OTHERWISE_OUTSIDE_REPOSITORY:
            details.append("in repository")
        if self.path == "" and self.may_have_members:
            details.append("paths start within it")
        return details

    @property
    def may_have_members(self) -> bool:
        return stem_and_suffix(self.name)[1] in ARCHIVES


def stem_and_suffix(name: str) -> tuple[str, str]:
    """Return a name without its format's suffix, and that suffix in lower case, or "" if it has none.

    A suffix of compression is dropped, and a log's rotation stays in the stem: "a.JSONL.1.gz" gives "a.1" and "jsonl".
    """
    lower_name = name.lower()
    if lower_name.endswith(".tgz"):
        return name[: -len(".tgz")], "tar"
    if lower_name.endswith(COMPRESSED):
        name = name.rpartition(".")[0]
    found = _NAME_WITH_SUFFIX.fullmatch(name)
    if not found:
        return name, ""
    return found["stem"] + (found["rotation"] or ""), found["suffix"].lower()


def partition_values(path: str) -> dict[str, str | None]:
    """Return the columns that Hive's folders in a file's path stand for: "lang=de/a.csv" gives {"lang": "de"}."""
    if "=" not in path:
        return {}
    folders = _PARTITION_FOLDER.findall(path)
    return {unquote(column): None if value == _NULL_PARTITION else unquote(value) for column, value in folders}
