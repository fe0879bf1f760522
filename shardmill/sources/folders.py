"""Choose the data files of one source that is a folder or a glob, and give each its split.

A *layout*, such as a Delta table or a Hub dataset's card, says itself which files are its data. The files outside any
layout are *loose*, and their names decide.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.common.text import inert, listed, plural
from shardmill.errors import UsageError
from shardmill.format.manifest import Manifest
from shardmill.format.splits import TRAIN
from shardmill.options import ReadOptions
from shardmill.sources.files import partition_values
from shardmill.sources.kinds import choose_data
from shardmill.sources.layouts import find_layouts
from shardmill.sources.layouts.layout import Layout
from shardmill.sources.settings import FileSettings
from shardmill.sources.splits import may_be_held_out, splits_by_name
from shardmill.storage import Entry, Location
from shardmill.storage.patterns import Unmatched


class DataFile(msgspec.Struct, frozen=True):
    """What a folder says of one of its data files."""

    split: str
    constants: dict[str, Any]  # The value of each column that the file may lack, such as a partition's.
    settings: FileSettings | None = None


@dataclass
class FolderChoice:
    """A folder's data files, and what the user should know of how they were chosen."""

    files: dict[str, DataFile] = field(default_factory=dict)  # By their names, in row order.
    elsewhere: dict[str, Entry] = field(default_factory=dict)  # Those outside the folder, whose names are their URLs.
    datasets: list[Layout] = field(default_factory=list)  # The shardmill datasets that they belong to.
    column_types: dict[str, pa.DataType] = field(default_factory=dict)  # Those in the schemas of its tables.
    layouts: dict[str, str] = field(default_factory=dict)  # The description of each layout, by its folder's URL.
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

    def choose(
        self, names: list[str], wanted: list[str], unmatched: Unmatched, pinned: Manifest | None
    ) -> FolderChoice:
        """Choose among the `wanted` files. `names` is all that the source matches, with the files that are excluded."""
        choice = self._choice
        layouts = find_layouts(
            self._folder, names, wanted, self._options, is_whole=self._is_whole, unmatched=unmatched, pinned=pinned
        )
        choice.datasets = [layout for layout in layouts if layout.manifest]
        choice.layouts = {layout.root.url: layout.description for layout in layouts}
        choice.column_types = {name: kind for layout in layouts for name, kind in layout.column_types.items()}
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
        for name, split in self._splits_of_loose(loose).items():
            groups[name] = {name: DataFile(split, partition_values(name))}
        present = set(names)
        for layout in layouts:
            groups[self._name_of(f"{layout.root.url}/")] = self._files_of_layout(layout, present)

        wanted_names = {*wanted, *choice.elsewhere}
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

    def _splits_of_loose(self, names: list[str]) -> dict[str, str]:
        """Return each loose file's split. With --split, their names don't count."""
        is_plain_source = self._given_split is None
        splits = splits_by_name(names, self._folder.url) if is_plain_source else None
        if splits:
            sizes = Counter(splits.values())
            shown = ", ".join(f"{split} ({plural(count, 'file')})" for split, count in sizes.items())
            self._choice.notes.append(f"The names of the files in {self._folder} show the splits {shown}.")
            return splits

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
        if layout.warning:
            self._choice.warnings.append(layout.warning)
        self._refuse_absent_files(layout)
        name_of = {path: self._name_of(f"{layout.root.url}/{path}") for path in layout.files}
        if layout.elsewhere:
            self._check_clone(layout)
            self._choice.elsewhere |= layout.elsewhere
            name_of |= {url: url for url in layout.elsewhere}
            present = present.union(layout.elsewhere)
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
            partitions = {} if path in layout.elsewhere else partition_values(name)
            files[name] = DataFile(split, partitions | layout.constants.get(path, {}), layout.settings)
        return files

    def _refuse_absent_files(self, layout: Layout) -> None:
        """Raise if a split lacks files that its card lists, unless --split takes only another, which is whole."""
        if not layout.absent:
            return
        if self._given_split in layout.files.values() and self._given_split not in layout.absent:
            return
        split = self._given_split if self._given_split in layout.absent else next(iter(layout.absent))
        raise UsageError(
            f'the card of {layout.root} lists {listed(layout.absent[split], 3)} for the split "{inert(split)}", which '
            "isn't there. Download it, or take only the splits that are whole, with --split NAME=SOURCE."
        )

    def _check_clone(self, layout: Layout) -> None:
        """Raise unless all of a layout's files that lie elsewhere can be read, and each of them once."""
        shared = [url for url in layout.elsewhere if url in self._choice.elsewhere]
        if shared:
            raise UsageError(
                f"two tables in {self._folder} have {listed(shared, 1)}, so its records would be doubled. "
                f"Leave one out, as with --exclude {layout.root}."
            )
        holds_whole_table = self._is_whole and _is_relative(self._name_of(f"{layout.root.url}/"))
        if not holds_whole_table:
            raise UsageError(
                f"{layout.root} is {layout.description}, with files that lie elsewhere, such as "
                f"{listed(layout.elsewhere, 1)}. A glob or a partition's folder would miss them. Name the table's own "
                "folder, and leave files out with --exclude."
            )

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
