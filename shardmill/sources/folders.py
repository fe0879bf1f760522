"""Choose the data files of one source that is a folder or a glob, and give each its split.

A *layout*, such as a Delta table or a Hub dataset's card, says itself which files are its data. The files outside any
layout are *loose*, and their names decide.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec

from shardmill.common.text import inert, listed, plural
from shardmill.errors import UsageError
from shardmill.format.splits import TRAIN
from shardmill.options import ReadOptions
from shardmill.sources.files import partition_values
from shardmill.sources.kinds import choose_data
from shardmill.sources.layouts import find_layouts
from shardmill.sources.layouts.hub import is_hub_dataset
from shardmill.sources.layouts.layout import Layout
from shardmill.sources.splits import may_be_held_out, splits_by_name
from shardmill.storage import Location


class DataFile(msgspec.Struct, frozen=True):
    """What a folder says of one of its data files."""

    split: str
    constants: dict[str, Any]  # The value of each column that the file may lack, such as a partition's.


@dataclass
class FolderChoice:
    """A folder's data files, and what the user should know of how they were chosen."""

    files: dict[str, DataFile] = field(default_factory=dict)  # By their names, in row order.
    datasets: list[Layout] = field(default_factory=list)  # The shardmill datasets that they belong to.
    layout_roots: list[str] = field(default_factory=list)  # The URL of each layout's folder.
    passed_over: list[str] = field(default_factory=list)  # The URLs of files that were taken for no data.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    has_subsets: bool = False  # Whether --subset has anything to choose from here.


class FolderChooser:
    """Makes the `FolderChoice` of one source. Make one, and call `choose` once.

    `given_split` is the NAME of --split NAME=SOURCE, or None for a plain source. `is_whole` says that the source is the
    folder itself, and no glob in it. A file's *name* is its path from the folder.
    """

    def __init__(self, folder: Location, options: ReadOptions, *, given_split: str | None, is_whole: bool) -> None:
        self._folder = folder
        self._options = options
        self._given_split = given_split
        self._is_whole = is_whole
        self._choice = FolderChoice()

    def choose(self, names: list[str], wanted: list[str]) -> FolderChoice:
        """Choose among the `wanted` files. `names` is all that the source matches, with the files that are excluded."""
        choice = self._choice
        layouts = list(find_layouts(self._folder, names, wanted, self._options, is_whole=self._is_whole))
        choice.datasets = [layout for layout in layouts if layout.manifest]
        choice.layout_roots = [layout.root.url for layout in layouts]
        choice.has_subsets = any(layout.is_subset for layout in layouts)

        loose = self._loose_data(wanted, layouts)
        if choice.datasets and loose:
            raise UsageError(
                f"{self._folder} holds the shardmill dataset {choice.datasets[0].root} beside other data, such as "
                f"{inert(loose[0])}, which it may have been built from. Leave one out with --exclude, or name each as "
                "a source."
            )

        # Rows come in the order of names. A layout's files stay in its own order, at the place of its folder's name.
        groups: dict[str, dict[str, DataFile]] = {}
        is_hub = self._is_whole and is_hub_dataset(self._folder, names)
        for name, split in self._splits_of_loose(loose, is_hub=is_hub).items():
            groups[name] = {name: DataFile(split, partition_values(name))}
        present = set(names)
        for layout in layouts:
            groups[self._name_of(f"{layout.root.url}/")] = self._files_of_layout(layout, present)

        wanted_names = set(wanted)
        for place in sorted(groups):
            for name, data_file in groups[place].items():
                if name in wanted_names:
                    choice.files[name] = data_file
        choice.passed_over = self._passed_over(wanted, layouts)
        return choice

    def _url_of(self, name: str) -> str:
        return f"{self._folder.url}/{name}"

    def _name_of(self, url: str) -> str:
        """Return a URL's path from the folder. One that lies outside the folder stays as it is."""
        return url.removeprefix(f"{self._folder.url}/")

    def _loose_data(self, wanted: list[str], layouts: list[Layout]) -> list[str]:
        loose = wanted
        if layouts:
            roots = tuple(f"{layout.root.url}/" for layout in layouts)
            loose = [name for name in loose if not self._url_of(name).startswith(roots)]
            # This file lies beside the splits of a saved DatasetDict, and only lists them.
            loose = [name for name in loose if not name.endswith("dataset_dict.json")]
        return choose_data(loose, self._folder.url, self._options.format)

    def _splits_of_loose(self, names: list[str], *, is_hub: bool) -> dict[str, str]:
        """Return each loose file's split. With --split, names count only in a dataset from the Hub."""
        is_plain_source = self._given_split is None
        splits = splits_by_name(names, self._folder.url, hub=is_hub) if is_hub or is_plain_source else None
        if splits:
            sizes = Counter(splits.values())
            shown = ", ".join(f"{split} ({plural(count, 'file')})" for split, count in sizes.items())
            self._choice.notes.append(f"The names of the files in {self._folder} show the splits {shown}.")
            return self._pick_given_split(splits, self._folder)

        doubtful = may_be_held_out(names) if is_plain_source else []
        if 0 < len(doubtful) < len(names):
            self._choice.warnings.append(
                f"{listed(doubtful, 3)} in {self._folder} goes into train. If held out, it needs --split NAME=SOURCE."
            )
        return dict.fromkeys(names, TRAIN)

    def _files_of_layout(self, layout: Layout, present: set[str]) -> dict[str, DataFile]:
        """Return a layout's files by their names. The source may take in only some of them."""
        if layout.description:
            self._choice.notes.append(f"{layout.root} is read as {layout.description}.")
        name_of = {path: self._name_of(f"{layout.root.url}/{path}") for path in layout.files}
        if self._is_whole:
            missing = [path for path, name in name_of.items() if name not in present and _is_relative(name)]
            if missing:
                raise UsageError(
                    f"{layout.root} is {layout.description}, but lacks {listed(missing, 3)}. Copy it again, whole."
                )

        splits = {path: split for path, split in layout.files.items() if name_of[path] in present}
        source_names_one_split = len(set(splits.values())) == 1 and len(set(layout.files.values())) > 1
        if source_names_one_split:  # The user asked for just these files, so they are the training data.
            splits = dict.fromkeys(splits, TRAIN)
        if layout.split_picks:
            splits = self._pick_given_split(splits, layout.root)

        files = {}
        for path, split in splits.items():
            name = name_of[path]
            files[name] = DataFile(split, partition_values(name) | layout.constants.get(path, {}))
        return files

    def _pick_given_split(self, splits: dict[str, str], where: Location) -> dict[str, str]:
        """Return what --split NAME=SOURCE takes of files that have several splits of their own: the one called NAME."""
        given_split = self._given_split
        own_splits = list(dict.fromkeys(splits.values()))
        if given_split is None or len(own_splits) < 2:
            return splits
        if given_split not in own_splits:
            raise UsageError(
                f'{where} has no split "{given_split}" for --split to take. Its splits: {listed(own_splits)}.'
            )
        return {name: split for name, split in splits.items() if split == given_split}

    def _passed_over(self, wanted: list[str], layouts: list[Layout]) -> list[str]:
        """Return the URLs of the files that weren't chosen, but not a dataset's or a table's logs and old files."""
        versioned_roots = tuple(f"{layout.root.url}/" for layout in layouts if layout.manifest or layout.constants)
        urls = [self._url_of(name) for name in wanted if name not in self._choice.files]
        return [url for url in urls if not url.startswith(versioned_roots)]


def _is_relative(name: str) -> bool:
    return "://" not in name and not name.startswith("/")
