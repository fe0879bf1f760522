"""Find a job's source files, in row order, each with its split."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec

from shardmill.common.text import inert, listed, plural
from shardmill.errors import UsageError
from shardmill.options import SPLIT_NAME, Job
from shardmill.sources.files import ARCHIVES, Exclusion, SourceFile, partition_values, stem_and_suffix
from shardmill.sources.kinds import choose_data, is_never_data
from shardmill.sources.layouts import find_layouts
from shardmill.sources.layouts.hub import is_hub_dataset
from shardmill.sources.layouts.layout import Layout
from shardmill.sources.splits import may_be_held_out, splits_by_name
from shardmill.storage import Entry, Location
from shardmill.storage.patterns import expand, is_glob

_NOT_UTF8 = re.compile("[\udc80-\udcff]")


@dataclass
class Listing:
    sources: list[list[SourceFile]] = field(default_factory=list)  # the files of each source
    datasets: list[Layout] = field(default_factory=list)  # the shardmill datasets among them
    passed_over: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[SourceFile]:
        return [file for source in self.sources for file in source]


def list_sources(job: Job) -> Listing:
    lister = _Lister(job)
    # A file that --split names belongs to that split, even if it lies in a folder of training data.
    named = [lister.list_source(source, split) for split, sources in job.splits.items() for source in sources]
    lister.withhold_listed()
    lister.listing.sources = [lister.list_source(source, None) for source in job.sources] + named
    return lister.finish()


class _Lister:
    def __init__(self, job: Job) -> None:
        self._job, self.listing = job, Listing()
        self._exclusions = tuple(map(Exclusion.of, job.read.exclude))
        self._excluded: list[str] = []
        self._matched: set[str] = set()  # patterns
        self._listed: dict[Any, SourceFile] = {}  # by `_identify`
        self._withheld: set[Any] = set()  # files that plain sources leave alone, by `_identify`
        self._has_subsets = False

    def withhold_listed(self) -> None:
        self._withheld |= self._listed.keys()

    def list_source(self, source: str, split: str | None) -> list[SourceFile]:
        location = Location(source, self._job.source_options)
        folder, entries = expand(location)
        if not entries:
            cause = "matches no file" if is_glob(source) else "doesn't exist, or is an empty folder"
            raise UsageError(f"the source {location} {cause}. Check the path.")
        output, base = _real(Location(self._job.output)) + "/" if self._job.output else None, _real(folder) + "/"
        if output and base.startswith(output):
            raise UsageError(
                f"the source {location} is inside the output, {self._job.output}. Choose another --output."
            )
        if entry := entries.get(""):
            name = folder.url.rpartition("/")[2]
            wanted = self._wanted({name: (folder.url, entry)}, split)
            return self._enter([(self._file(folder.url, name, entry, split, "train", {}), entry) for _ in wanted])
        if output and output.startswith(base):
            entries = {name: entry for name, entry in entries.items() if not (base + name).startswith(output)}
        wanted = self._wanted({name: (f"{folder.url}/{name}", entries[name]) for name in sorted(entries)}, split)
        chosen = self._choose(folder, list(entries), wanted, split, whole=folder.url == location.url)
        if not chosen and len(wanted) == len(entries):
            raise UsageError(
                f"the source {location} holds no data file, only {listed(sorted(entries)) or 'the output'}."
            )
        files = [
            (self._file(f"{folder.url}/{n}", n, entries[n], split, *found), entries[n]) for n, found in chosen.items()
        ]
        return self._enter(files)

    def _wanted(self, found: dict[str, tuple[str, Entry]], split: str | None) -> list[str]:
        """The names that are neither excluded nor claimed by --split, and are no link to one that is."""
        excluded = set()
        for name, (url, entry) in found.items() if self._exclusions else ():
            if patterns := [exclusion.pattern for exclusion in self._exclusions if exclusion.matches(url, name)]:
                self._matched.update(patterns)
                self._excluded += [] if is_never_data(name) else [url]
                excluded.add(name)
                if not entry.is_link:
                    self._withheld.add(_identify(url, entry))
        withheld = self._withheld if split is None else set()
        return [
            name for name in found if name not in excluded and not (withheld and _identify(*found[name]) in withheld)
        ]

    def _choose(
        self, folder: Location, names: list[str], wanted: list[str], split: str | None, *, whole: bool
    ) -> dict[str, tuple[str, dict[str, Any]]]:
        """The data files among those wanted, in order, each with its own split and its constants."""
        layouts = list(find_layouts(folder, names, wanted, self._job, whole=whole))
        roots = tuple(f"{layout.root.url}/" for layout in layouts)
        loose = [name for name in wanted if not f"{folder.url}/{name}".startswith(roots)]
        data = choose_data(
            (n for n in loose if not (layouts and n.endswith("dataset_dict.json"))), folder.url, self._job.read.format
        )
        datasets = [layout for layout in layouts if layout.manifest]
        if datasets and data:
            raise UsageError(
                f"{folder} holds the shardmill dataset {datasets[0].root} beside other data, such as {inert(data[0])}, "
                "which it may have been built from. Leave one out with --exclude, or name each as a source."
            )
        self.listing.datasets += datasets
        splits = self._splits_of_loose(folder, data, split, hub=whole and is_hub_dataset(folder, names))
        groups = {name: {name: (found, partition_values(name))} for name, found in splits.items()}
        for layout in layouts:
            members = self._members(layout, folder, set(names), split, whole=whole)
            groups[f"{layout.root.url}/".removeprefix(f"{folder.url}/")] = members
        kept = set(wanted)
        chosen = {name: found for key in sorted(groups) for name, found in groups[key].items() if name in kept}
        own = tuple(f"{layout.root.url}/" for layout in layouts if layout.manifest or layout.constants)
        passed = (f"{folder.url}/{name}" for name in wanted if name not in chosen)
        self.listing.passed_over += [url for url in passed if not url.startswith(own)]
        return chosen

    def _splits_of_loose(self, folder: Location, names: list[str], split: str | None, *, hub: bool) -> dict[str, str]:
        if (hub or split is None) and (splits := splits_by_name(names, folder.url, hub=hub)):
            counts = ", ".join(f"{name} ({plural(count, 'file')})" for name, count in Counter(splits.values()).items())
            self.listing.notes.append(f"The names of the files in {folder} show the splits {counts}.")
            return _pick(splits, split, folder)
        doubtful = may_be_held_out(names) if split is None else []
        if 0 < len(doubtful) < len(names):
            self.listing.warnings.append(
                f"{listed(doubtful, 3)} in {folder} goes into train. If held out, it needs --split NAME=SOURCE."
            )
        return dict.fromkeys(names, "train")

    def _members(
        self, layout: Layout, folder: Location, present: set[str], split: str | None, *, whole: bool
    ) -> dict[str, tuple[str, dict[str, Any]]]:
        """A layout's files by their names in the source, which may take in only part of it."""
        self._has_subsets |= layout.is_subset
        if layout.kind:
            self.listing.notes.append(f"{layout.root} is read as {layout.kind}.")
        names = {path: f"{layout.root.url}/{path}".removeprefix(f"{folder.url}/") for path in layout.files}
        missing = [
            path
            for path, name in names.items()
            if name not in present and whole and "://" not in name and name[0] != "/"
        ]
        if missing:
            raise UsageError(f"{layout.root} is {layout.kind}, but lacks {listed(missing, 3)}. Copy it again, whole.")
        splits = {path: found for path, found in layout.files.items() if names[path] in present}
        if len(set(splits.values())) == 1 < len(set(layout.files.values())):  # the source names one split's files
            splits = dict.fromkeys(splits, "train")
        splits = _pick(splits, split if layout.split_picks else None, layout.root)
        return {
            names[p]: (found, partition_values(names[p]) | layout.constants.get(p, {})) for p, found in splits.items()
        }

    def _file(
        self, url: str, name: str, entry: Entry, split: str | None, own: str, constants: dict[str, Any]
    ) -> SourceFile:
        if _NOT_UTF8.search(url):
            raise UsageError(f"the name of {inert(url)} is not UTF-8, so it can't be recorded. Rename the file.")
        if not SPLIT_NAME.fullmatch(split or own):
            raise UsageError(f'"{inert(own)}" can\'t name a split. Pass {url} with --split NAME=SOURCE.')
        file = SourceFile(url, name, split or own, entry.size, entry.identity, entry.seekable, tuple(constants.items()))
        if stem_and_suffix(name)[1] in ARCHIVES:
            return msgspec.structs.replace(
                file, exclusions=self._exclusions, may_hold_splits=(split, own) == (None, "train")
            )
        return file

    def _enter(self, found: list[tuple[SourceFile, Entry]]) -> list[SourceFile]:
        """Each file once. Of a file and the links to it, the file itself is kept."""
        links = set()
        for file, entry in sorted(found, key=lambda pair: pair[1].is_link):
            first = self._listed.setdefault(_identify(file.url, entry), file)
            if first is file:
                continue
            if first.url == file.url:
                raise UsageError(f"{file.url} is in two sources, so its records would be doubled. Name it once.")
            if first.split != file.split:
                raise UsageError(
                    f"{first.url} in {first.split} and {file.url} in {file.split} are one file. "
                    "Leave one out with --exclude."
                )
            links.add(file.url)
        if links:
            self.listing.notes.append(
                f"Passed over {plural(len(links), 'link')} to files that are read: {listed(sorted(links), 5)}"
            )
        return [file for file, _ in found if file.url not in links]

    def finish(self) -> Listing:
        listing, job = self.listing, self._job
        if not any(listing.sources):
            raise UsageError(f"--exclude {listed(job.read.exclude)} leaves no source file. Narrow it.")
        if job.read.subset and not self._has_subsets:
            raise UsageError(
                f"--subset {job.read.subset} needs a Hub dataset whose README.md has configs. Name its folder."
            )
        if passed := listing.passed_over:
            listing.notes.append(f"Passed over {plural(len(passed), 'file')}: {listed(passed, 5)}")
        if excluded := self._excluded:
            listing.notes.append(f"Excluded {plural(len(excluded), 'file')}: {listed(excluded, 5)}")
        # A job file gives a relative pattern twice: as it is, and from the file's own folder.
        patterns = {pattern.rstrip("/"): pattern in self._matched for pattern in job.read.exclude}
        twins = {p: [other for other in patterns if other.endswith(f"/{p}")] for p in patterns}
        inside = ", unless within an archive" if any(file.exclusions for file in listing.files) else ""
        for pattern, others in twins.items():
            if not any(pattern in found for found in twins.values()) and not any(
                patterns[p] for p in [pattern, *others]
            ):
                listing.warnings.append(f"--exclude {pattern} matches no source file{inside}. Check it.")
        return listing


def _pick(splits: dict[str, str], split: str | None, where: Location) -> dict[str, str]:
    """What --split NAME=SOURCE takes of a source that has several splits of its own."""
    names = list(dict.fromkeys(splits.values()))
    if split is None or len(names) < 2:
        return splits
    if split not in names:
        raise UsageError(f'{where} has no split "{split}" for --split to take. Its splits: {listed(names)}.')
    return {name: found for name, found in splits.items() if found == split}


def _identify(url: str, entry: Entry) -> Any:
    """The same for all paths that lead to one file."""
    return entry.inode or url


def _real(location: Location) -> str:
    return os.path.realpath(location.url).rstrip("/") if location.is_local else location.url
