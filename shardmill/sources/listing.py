"""Find a job's source files, in row order."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from shardmill.config import SPLIT_NAME, Job
from shardmill.errors import UsageError
from shardmill.storage import Entry, Location
from shardmill.storage.patterns import compile_glob, expand, is_glob
from shardmill.text import inert, listed

_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_NOT_DATA = re.compile(
    r"(^|/)(\.|_temporary/|_delta_log/|__MACOSX/|__pycache__/)"
    r"|(^|/)((readme|licen[cs]e)(\.(md|txt|rst))?|_success|_(common_)?metadata|_(started|committed)_[^/]*"
    r"|thumbs\.db|desktop\.ini|~\$[^/]*)$",
    re.IGNORECASE,
)


class SourceFile(msgspec.Struct, frozen=True, gc=False):
    url: str
    name: str  # its path within its source, which stays the same when the corpus is moved
    split: str
    size: int
    identity: str | None
    seekable: bool = True


@dataclass
class Listing:
    sources: list[list[SourceFile]] = field(default_factory=list)  # the files of each source
    passed_over: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[SourceFile]:
        return [file for source in self.sources for file in source]


def list_sources(job: Job) -> Listing:
    listing = Listing()
    exclusion = _Exclusion(job.read.exclude)
    given: list[tuple[str | None, str]] = [(None, source) for source in job.sources]
    given += [(split, source) for split, sources in job.splits.items() for source in sources]
    for split, source in given:
        listing.sources.append([])
        for file in _list_source(source, split, job, listing.passed_over):
            if exclusion.matches(file):
                listing.excluded.append(file.url)
            else:
                listing.sources[-1].append(file)
    # A file that --split names belongs to that split, even if it lies in a folder of training data.
    claimed = {file.url for source in listing.sources[len(job.sources) :] for file in source}
    for files in listing.sources[: len(job.sources)] if claimed else []:
        files[:] = [file for file in files if file.url not in claimed]
    _check_names(listing.files)
    if not any(listing.sources):
        raise UsageError(f"--exclude {listed(job.read.exclude)} leaves no source file. Narrow it.")
    return listing


def _list_source(source: str, split: str | None, job: Job, passed_over: list[str]) -> list[SourceFile]:
    location = Location(source, job.source_options)
    folder, entries = expand(location)
    if not entries:
        cause = "matches no file" if is_glob(source) else "doesn't exist, or is an empty folder"
        raise UsageError(f"the source {location} {cause}. Check the path.")
    output = _real(Location(job.output)) + "/" if job.output else None
    base = _real(folder) + "/"
    if output and base.startswith(output):
        raise UsageError(f"the source {location} is inside the output, {job.output}. Choose another --output.")
    if entry := entries.get(""):
        name = folder.url.rpartition("/")[2]
        return [SourceFile(folder.url, name, split or "train", entry.size, entry.identity, entry.seekable)]
    if output and output.startswith(base):
        entries = {name: entry for name, entry in entries.items() if not (base + name).startswith(output)}
    files = []
    chosen = _choose(folder, entries)
    for name, found_split in chosen.items():
        entry = entries[name]
        url = f"{folder.url}/{name}"
        files.append(SourceFile(url, name, split or found_split, entry.size, entry.identity))
    passed_over += sorted(f"{folder.url}/{name}" for name in entries if name not in chosen)
    if not files:
        raise UsageError(f"the source {location} holds no data file, only {listed(sorted(entries)) or 'the output'}.")
    return files


def _real(location: Location) -> str:
    return os.path.realpath(location.url).rstrip("/") if location.is_local else location.url


def _choose(folder: Location, entries: dict[str, Entry]) -> dict[str, str]:
    """The data files among a folder's entries, in order, each with its split."""
    saved = {name.removesuffix("state.json") for name in entries if name.rpartition("/")[2] == "state.json"}
    saved = {prefix for prefix in saved if f"{prefix}dataset_info.json" in entries}
    chosen: dict[str, str] = {}
    for name in sorted(entries):
        parent, slash, base = name.rpartition("/")
        if _NOT_DATA.search(name) or (saved and base == "dataset_dict.json"):
            continue
        if parent + slash not in saved:
            chosen[name] = "train"
        elif base == "state.json":
            above, above_slash, split = parent.rpartition("/")
            in_dict = bool(parent) and f"{above}{above_slash}dataset_dict.json" in entries
            if in_dict and not SPLIT_NAME.fullmatch(split):
                raise UsageError(f"{folder / parent} can't name a split. Pass it with --split NAME=SOURCE.")
            chosen |= dict.fromkeys(_saved_files(folder, parent + slash, entries), split if in_dict else "train")
    return chosen


def _saved_files(folder: Location, prefix: str, entries: dict[str, Entry]) -> list[str]:
    """The Arrow files of one `save_to_disk` folder, in the order of its state.json."""
    state = folder / f"{prefix}state.json"
    try:
        names = [prefix + file["filename"] for file in msgspec.json.decode(state.read())["_data_files"]]
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise UsageError(f"{state} doesn't list its data files. Save that dataset again.") from error
    if missing := [name for name in names if name not in entries]:
        raise UsageError(f"{state} lists {listed(missing)}, which isn't there. Copy that folder again.")
    return names


def _check_names(files: Iterable[SourceFile]) -> None:
    seen: set[str] = set()
    for file in files:
        if _NOT_UTF8.search(file.url):
            raise UsageError(f"the name of {inert(file.url)} is not UTF-8, so it can't be recorded. Rename the file.")
        if file.url in seen:
            raise UsageError(f"{file.url} is in two sources, so its records would be doubled. Name it once.")
        seen.add(file.url)


class _Exclusion:
    """A pattern matches a file's whole path, or any tail of it that starts at a folder or file name."""

    def __init__(self, patterns: list[str]) -> None:
        self._exact = {Location(pattern).url for pattern in patterns}
        # As with sources, a path that exists is literal, even with brackets in it.
        globs = [glob.escape(url) if os.path.exists(url) else url for url in self._exact]
        self._whole = [compile_glob(pattern) for pattern in globs]
        self._tails = [compile_glob(pattern.rstrip("/")) for pattern in patterns]
        self._literal = set(patterns)

    def matches(self, file: SourceFile) -> bool:
        if not self._literal:
            return False
        parts = file.name.split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        return (
            file.url in self._exact
            or any(pattern.match(file.url) for pattern in self._whole)
            or any(tail in self._literal or any(pattern.match(tail) for pattern in self._tails) for tail in tails)
        )
