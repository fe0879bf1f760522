"""Turn a path that may be a file, a folder or a glob into files."""

import fnmatch
import os
import re
from typing import NamedTuple

from shardmill.storage import local
from shardmill.storage.entry import Entry
from shardmill.storage.location import Location

_WILDCARD = re.compile(r"[*?\[]")


Unmatched = list[str] | None
"""The paths that a glob's listing showed and the glob doesn't name. It is None if not every folder was listed whole."""


class Expansion(NamedTuple):
    """A folder, and the files that a path names, by their paths from that folder."""

    folder: Location
    entries: dict[str, Entry]
    unmatched: Unmatched = None


def is_glob(text: str) -> bool:
    return bool(_WILDCARD.search(text))


def compile_glob(pattern: str) -> re.Pattern[str]:
    """Return an expression that matches the paths that the glob names, and everything below them."""
    from fsspec.utils import glob_translate

    return re.compile(f"(?:{glob_translate(pattern)})|(?:{glob_translate(pattern + '/**')})")


def expand(location: Location) -> Expansion:
    """Return the files that `location` names.

    A path that exists is literal, even with brackets in it. A single file comes back as its own "folder", under the
    name "".
    """
    bucket_or_host = location.url.partition("://")[2].partition("/")[0]
    if not location.is_local and is_glob(bucket_or_host):
        return Expansion(location, {})
    entry = location.stat()
    if entry:
        return Expansion(location, {"": entry})
    if location.is_web:
        return Expansion(location, {})
    found = location.walk()
    if found or not is_glob(location.url):
        return Expansion(location, found)

    # A folder on the way may have brackets in its name too, so the longest literal start is tried first.
    segments = location.url.split("/")
    wildcard_segments = [index for index, segment in enumerate(segments) if is_glob(segment)]
    for index in reversed(wildcard_segments):
        folder = Location("/".join(segments[:index]) or "/", location.options)
        expansion = _match(folder, "/".join(segments[index:]))
        if expansion.entries:
            return expansion
    return Expansion(location, {})


def _match(folder: Location, pattern: str) -> Expansion:
    if folder.is_local and not pattern.startswith("**"):
        return Expansion(folder, _match_level_by_level(folder, pattern))
    matcher = compile_glob(pattern)
    literal_start = _WILDCARD.split(pattern)[0]
    seen = folder.walk(literal_start)
    entries = {name: entry for name, entry in seen.items() if matcher.match(name)}
    return Expansion(folder, entries, unmatched=[name for name in seen if name not in entries])


def _match_level_by_level(folder: Location, pattern: str) -> dict[str, Entry]:
    """Open only the local folders that can match. `glob` would take one that it can't read for an empty one."""
    first_segment, _, rest = pattern.partition("/")
    names = folder.call("list", lambda: local.names_in(folder.url))
    found: dict[str, Entry] = {}
    for name in fnmatch.filter(names, first_segment):
        child = folder / name
        if rest:
            below = _match(child, rest).entries
        elif entry := child.stat():
            found[name] = entry
            continue
        elif not os.path.exists(child.url):  # It is a dangling link, which reading it will report.
            found[name] = Entry(size=0, identity=None)
            continue
        else:
            below = child.walk()
        found |= {f"{name}/{path}": entry for path, entry in below.items()}
    return found
