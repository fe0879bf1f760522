"""Turn a path that may be a file, a folder or a glob into files."""

import fnmatch
import os
import re

from shardmill.storage import local
from shardmill.storage.location import Entry, Location

_MAGIC = re.compile(r"[*?\[]")


def is_glob(text: str) -> bool:
    return bool(_MAGIC.search(text))


def compile_glob(pattern: str) -> re.Pattern[str]:
    """Matches the paths that the glob names, and everything below them."""
    from fsspec.utils import glob_translate

    return re.compile(f"(?:{glob_translate(pattern)})|(?:{glob_translate(pattern + '/**')})")


def expand(location: Location) -> tuple[Location, dict[str, Entry]]:
    """A folder, and the files that `location` names by their paths from there.

    A path that exists is literal, even with brackets in it. A single file comes back under the name "".
    """
    in_bucket_name = not location.is_local and is_glob(location.url.partition("://")[2].partition("/")[0])
    if not in_bucket_name and (entry := location.stat()):
        return location, {"": entry}
    if location.is_web or in_bucket_name:
        return location, {}
    if (found := location.walk()) or not is_glob(location.url):
        return location, found
    parts = location.url.split("/")
    magic = [index for index, part in enumerate(parts) if is_glob(part)]
    for cut in reversed(magic):
        folder = Location("/".join(parts[:cut]) or "/", location.options)
        if found := _match(folder, "/".join(parts[cut:])):
            return folder, found
    return location, {}


def _match(folder: Location, pattern: str) -> dict[str, Entry]:
    if folder.is_local and not pattern.startswith(
        "**"
    ):  # `glob` would take a folder that it can't read for an empty one
        first, _, rest = pattern.partition("/")
        found: dict[str, Entry] = {}
        for name in fnmatch.filter(folder.call("list", lambda: local.names_in(folder.url)), first):
            if not rest and (entry := (folder / name).stat()):
                found[name] = entry
            elif not rest and not os.path.exists((folder / name).url):
                found[name] = Entry(0, None)  # a dangling link, which reading it will report
            else:
                below = _match(folder / name, rest) if rest else (folder / name).walk()
                found |= {f"{name}/{path}": entry for path, entry in below.items()}
        return found
    matcher = compile_glob(pattern)
    return {name: entry for name, entry in folder.walk(_MAGIC.split(pattern)[0]).items() if matcher.match(name)}
