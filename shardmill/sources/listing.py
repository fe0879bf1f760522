"""Find a job's source files, in row order, each with its split.

This file sees to what holds across all sources: --exclude, --split, and that no file is read twice. Which files of one
folder are its data is decided in `folders.py`.
"""

import os
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.common.text import inert, listed, plural
from shardmill.errors import UsageError
from shardmill.format.manifest import Manifest
from shardmill.format.splits import TRAIN
from shardmill.format.versions import open_version, split_version
from shardmill.options import SPLIT_NAME, Job
from shardmill.sources.file_paths import keeps_path
from shardmill.sources.files import ARCHIVES, Exclusion, SourceFile, stem_and_suffix
from shardmill.sources.folders import DataFile, FolderChooser
from shardmill.sources.kinds import is_never_data
from shardmill.sources.layouts.layout import Layout
from shardmill.sources.media_folders import MediaFolders
from shardmill.sources.repositories import reads_whole_files
from shardmill.sources.repository_folders import choose_repository
from shardmill.storage import Entry, Location
from shardmill.storage.patterns import Unmatched, expand, is_glob

_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # Python spells the bytes of such a file name with these.
_NAMES_SHOWN = 5


@dataclass
class Listing:
    """The files that a job reads, and what the user should know of how they were chosen."""

    sources: list[list[SourceFile]] = field(default_factory=list)  # The files of each source.
    datasets: list[Layout] = field(default_factory=list)  # The shardmill datasets among the sources.
    column_types: dict[str, pa.DataType] = field(default_factory=dict)  # Those in the schemas of the tables among them.
    layouts: dict[str, str] = field(default_factory=dict)  # What each dataset or table among them is read as, by URL.
    passed_over: list[str] = field(default_factory=list)  # The URLs of files that were taken for no data.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[SourceFile]:
        return [file for source in self.sources for file in source]


def list_sources(job: Job) -> Listing:
    """List the job's plain sources, and then those of --split. Raise `UsageError` where the choice is in doubt."""
    lister = _Lister(job)
    # A file that --split names belongs to that split, even if it lies in a folder of training data. So those go first.
    of_splits = [lister.list_source(source, split) for split, sources in job.splits.items() for source in sources]
    lister.withhold_listed_files()
    plain = [lister.list_source(source, None) for source in job.sources]
    return lister.finish(plain + of_splits)


def every_file(source: str, storage_options: dict[str, Any]) -> list[SourceFile]:
    """Return the files of a path whatever their kind, but for hidden ones, READMEs and the like. No card counts."""
    location = Location(source, storage_options)
    folder, entries, _ = expand(location)
    files = []
    for name, entry in sorted(entries.items()):
        if is_never_data(name):
            continue
        url = f"{folder.url}/{name}" if name else folder.url
        name = name or url.rpartition("/")[2]
        files.append(SourceFile(url, name, TRAIN, size=entry.size, identity=entry.identity, seekable=entry.seekable))
    if not files:
        raise UsageError(f"{location} doesn't exist, or has no data file. Check the path.")
    return files


class _Found(msgspec.Struct, frozen=True, gc=False):
    """A file that a source matches."""

    url: str
    name: str  # Its path within the source.
    entry: Entry

    @property
    def file_id(self) -> Hashable:
        """A value that is the same for all paths that lead to one file."""
        return self.entry.inode or self.url


class _Lister:
    """Lists a job's sources one by one, and remembers the files that it has seen.

    In its methods `given_split` is the NAME of --split NAME=SOURCE, or None for a plain source.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._listing = Listing()
        self._exclusions = tuple(Exclusion.of(pattern) for pattern in job.read.exclude)
        self._excluded_urls: list[str] = []
        self._matched_patterns: set[str] = set()
        self._listed: dict[Hashable, SourceFile] = {}  # By `file_id`.
        self._withheld: set[Hashable] = set()  # The `file_id` of each file that plain sources must leave alone.
        self._has_subsets = False
        self._keeps_path = keeps_path(job.read)

    def withhold_listed_files(self) -> None:
        """Keep the files that were listed so far out of any plain source."""
        self._withheld |= self._listed.keys()

    def list_source(self, source: str, given_split: str | None) -> list[SourceFile]:
        """Return the files of a source, which is a file, a folder, a glob or a version of a dataset."""
        location = Location(source, self._job.source_options)
        folder, entries, unmatched = expand(location)
        pinned = None
        if not entries and split_version(location)[1] is not None:
            location, pinned = open_version(location.url, location.options)
            folder, entries, unmatched = expand(location)
        if not entries:
            cause = "matches no file" if is_glob(source) else "doesn't exist, or is an empty folder"
            raise UsageError(f"the source {location} {cause}. Check the path.")
        entries = self._without_output(location, folder, entries)
        if "" in entries:
            return self._list_file(folder.url, entries[""], given_split)
        return self._list_folder(location, folder, entries, unmatched, given_split, pinned)

    def _without_output(self, source: Location, folder: Location, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Leave out the files of the job's own output, which may lie within a source."""
        if not self._job.output:
            return entries
        output_prefix = _real_prefix(Location(self._job.output))
        folder_prefix = _real_prefix(folder)
        if folder_prefix.startswith(output_prefix):
            raise UsageError(f"the source {source} is inside the output, {self._job.output}. Choose another --output.")
        if not output_prefix.startswith(folder_prefix):
            return entries
        return {name: entry for name, entry in entries.items() if not (folder_prefix + name).startswith(output_prefix)}

    def _list_file(self, url: str, entry: Entry, given_split: str | None) -> list[SourceFile]:
        found = _Found(url=url, name=url.rpartition("/")[2], entry=entry)
        if not self._wanted([found], given_split):
            return []
        file = self._source_file(found, DataFile(split=TRAIN, constants={}), given_split)
        if file.path is not None:
            file = msgspec.structs.replace(file, path="")
        return self._enter([(found, file)])

    def _list_folder(
        self,
        source: Location,
        folder: Location,
        entries: dict[str, Entry],
        unmatched: Unmatched,
        given_split: str | None,
        pinned: Manifest | None,
    ) -> list[SourceFile]:
        matched = [_Found(f"{folder.url}/{name}", name, entries[name]) for name in sorted(entries)]
        wanted = {found.name: found for found in self._wanted(matched, given_split)}
        choice = None
        if reads_whole_files(self._job.read):
            choice = choose_repository(folder, entries, list(wanted), given_split)
        in_repository = choice is not None
        media = MediaFolders(folder, entries, [] if in_repository else list(wanted), self._job)
        if choice is None:
            chooser = FolderChooser(folder, self._job.read, given_split=given_split, is_whole=folder.url == source.url)
            names = media.without_content(entries)
            choice = chooser.choose(
                names=names, wanted=media.without_content(wanted), unmatched=unmatched, pinned=pinned
            )
        if not choice.files and len(wanted) == len(entries):
            raise UsageError(f"the source {source} holds no data file, only {listed(sorted(entries)) or 'the output'}.")

        self._listing.datasets += choice.datasets
        self._listing.column_types |= choice.column_types
        self._listing.layouts |= choice.layouts
        self._listing.passed_over += choice.passed_over
        self._listing.notes += choice.notes
        self._listing.warnings += choice.warnings
        self._has_subsets = self._has_subsets or choice.has_subsets
        elsewhere = [_Found(url, url, entry) for url, entry in choice.elsewhere.items()]
        wanted |= {found.name: found for found in self._wanted(elsewhere, given_split)}
        files = []
        for name, data_file in choice.files.items():
            if name in wanted:
                file = self._source_file(wanted[name], data_file, given_split, in_repository=in_repository)
                files.append((wanted[name], file))
        with_rows = media.expand(self._enter(files), may_show_splits=given_split is None)
        self._listing.passed_over += media.unlisted_urls()
        return with_rows

    def _wanted(self, matched: list[_Found], given_split: str | None) -> list[_Found]:
        """Return the files that are neither excluded nor claimed by --split, and are no link to one that is."""
        if self._exclusions:
            matched = [found for found in matched if not self._exclude(found)]
        if given_split is None and self._withheld:
            matched = [found for found in matched if found.file_id not in self._withheld]
        return matched

    def _exclude(self, found: _Found) -> bool:
        """Return whether --exclude matches the file. If so, remember that."""
        patterns = [exclusion.pattern for exclusion in self._exclusions if exclusion.matches(found.url, found.name)]
        if not patterns:
            return False
        self._matched_patterns.update(patterns)
        if not is_never_data(found.name):
            self._excluded_urls.append(found.url)
        if not found.entry.is_link:  # Excluding a file excludes the links to it, but not the other way round.
            self._withheld.add(found.file_id)
        return True

    def _source_file(
        self, found: _Found, data_file: DataFile, given_split: str | None, *, in_repository: bool = False
    ) -> SourceFile:
        split = given_split or data_file.split
        if _NOT_UTF8.search(found.url):
            raise UsageError(f"the name of {inert(found.url)} is not UTF-8, so it can't be recorded. Rename the file.")
        if not SPLIT_NAME.fullmatch(split):
            raise UsageError(
                f'"{inert(data_file.split)}" can\'t name a split. Pass {found.url} with --split NAME=SOURCE.'
            )
        is_archive = stem_and_suffix(found.name)[1] in ARCHIVES and not in_repository
        # An archive's members may show splits only if nothing has put the archive itself in one.
        has_default_split = given_split is None and data_file.split == TRAIN
        return SourceFile(
            url=found.url,
            name=found.name,
            split=split,
            size=found.entry.size,
            identity=found.entry.identity,
            seekable=found.entry.seekable,
            constants=tuple(data_file.constants.items()),
            exclusions=self._exclusions if is_archive else (),
            may_hold_splits=is_archive and has_default_split,
            settings=data_file.settings,
            path=found.name if self._keeps_path else None,
            in_repository=in_repository,
        )

    def _enter(self, files: list[tuple[_Found, SourceFile]]) -> list[SourceFile]:
        """Record a source's files, and return each of them once. Of a file and the links to it, the file is kept."""
        repeated_urls = set()
        links_last = sorted(files, key=lambda pair: pair[0].entry.is_link)
        for found, file in links_last:
            first = self._listed.setdefault(found.file_id, file)
            if first is file:
                continue
            if first.url == file.url:
                raise UsageError(f"{file.url} is in two sources, so its records would be doubled. Name it once.")
            if first.split != file.split:
                raise UsageError(
                    f"{first.url} in {first.split} and {file.url} in {file.split} are one file. "
                    "Leave one out with --exclude."
                )
            repeated_urls.add(file.url)
        if repeated_urls:
            self._listing.notes.append(
                f"Passed over {plural(len(repeated_urls), 'link')} to files that are read: "
                f"{listed(sorted(repeated_urls), _NAMES_SHOWN)}"
            )
        return [file for _, file in files if file.url not in repeated_urls]

    def finish(self, sources: list[list[SourceFile]]) -> Listing:
        """Return the listing of these sources, after the checks that need all of them."""
        listing = self._listing
        listing.sources = sources
        options = self._job.read
        if not any(sources):
            raise UsageError(f"--exclude {listed(options.exclude)} leaves no source file. Narrow it.")
        if options.subset and not self._has_subsets:
            raise UsageError(
                f"--subset {options.subset} needs a Hub dataset whose README.md has configs. Name its folder."
            )
        for verb, urls in (("Passed over", listing.passed_over), ("Excluded", self._excluded_urls)):
            if urls:
                listing.notes.append(f"{verb} {plural(len(urls), 'file')}: {listed(urls, _NAMES_SHOWN)}")

        caveat = ", unless within an archive" if any(file.exclusions for file in listing.files) else ""
        for pattern in self._unmatched_patterns():
            listing.warnings.append(f"--exclude {pattern} matches no source file{caveat}. Check it.")
        return listing

    def _unmatched_patterns(self) -> list[str]:
        """Return the patterns of --exclude that matched nothing.

        A job file gives a relative pattern twice: as it is, and from the file's own folder. The two count as one.
        """
        has_matched = {pattern.rstrip("/"): pattern in self._matched_patterns for pattern in self._job.read.exclude}
        unmatched = []
        for pattern in has_matched:
            is_longer_form = any(pattern.endswith(f"/{other}") for other in has_matched)
            forms = [other for other in has_matched if other == pattern or other.endswith(f"/{pattern}")]
            if not is_longer_form and not any(has_matched[form] for form in forms):
                unmatched.append(pattern)
        return unmatched


def _real_prefix(folder: Location) -> str:
    """Return what the URL of every file below a folder starts with, once links are followed."""
    url = os.path.realpath(folder.url).rstrip("/") if folder.is_local else folder.url
    return f"{url}/"
