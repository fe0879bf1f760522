"""A source file, and what its name says of it."""

import glob
import os
import re
from functools import cache
from typing import Any
from urllib.parse import unquote

import msgspec

from shardmill.storage import Location
from shardmill.storage.patterns import compile_glob

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".tgz")
ARCHIVES = ("zip", "tar", "xlsx", "xlsm")

_compiled = cache(compile_glob)


class Exclusion(msgspec.Struct, frozen=True):
    """One --exclude. It matches a file's whole path, or any tail of its name that starts at a folder or file."""

    pattern: str
    url: str
    whole: str

    @classmethod
    def of(cls, pattern: str) -> "Exclusion":
        url = Location(pattern).url
        # As with sources, a path that exists is literal, even with brackets in it.
        return cls(pattern, url, glob.escape(url) if os.path.exists(url) else url)

    def matches(self, url: str, name: str) -> bool:
        parts, tail_pattern = name.split("/"), _compiled(self.pattern.rstrip("/"))
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        whole = url == self.url or _compiled(self.whole).match(url)
        return bool(whole) or any(tail == self.pattern or tail_pattern.match(tail) for tail in tails)


class SourceFile(msgspec.Struct, frozen=True, gc=False):
    url: str
    name: str  # its path within its source, which stays the same when the corpus is moved
    split: str
    size: int
    identity: str | None
    seekable: bool = True
    constants: tuple[tuple[str, Any], ...] = ()  # the value of each column that it may lack, such as a partition's
    exclusions: tuple[Exclusion, ...] = ()  # for an archive's members
    may_hold_splits: bool = False  # whether an archive's members may be in other splits than it is


def stem_and_suffix(name: str) -> tuple[str, str]:
    """The suffix is in lower case, and is the one before any of compression or of a log's rotation."""
    if name.lower().endswith(".tgz"):
        return name[:-4], "tar"
    name = name.rpartition(".")[0] if name.lower().endswith(COMPRESSED) else name
    found = re.fullmatch(r"(.*[^/])\.(\w*[A-Za-z]\w*)(\.\d+)?", name)
    return (found[1] + (found[3] or ""), found[2].lower()) if found else (name, "")


def partition_values(path: str) -> dict[str, str | None]:
    """Hive's folders, such as lang=de/, in a file's path."""
    pairs = re.findall(r"(?:^|(?<=/))([^/=]+)=([^/]*)(?=/)", path) if "=" in path else []
    return {unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for name, value in pairs}
