"""A layout: a folder that has its own account of which files are its data."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from shardmill.format.manifest import Manifest
from shardmill.sources.settings import FileSettings
from shardmill.storage import Entry, Location


@dataclass(kw_only=True)
class Layout:
    """What a Delta table's log, a Hub dataset's card or the like says of its folder."""

    root: Location
    description: str
    """What the folder is read as, such as "version 3 of a Delta table". It is empty if that needs no note."""
    files: dict[str, str]
    """The split of each data file, by its path from the root, in row order."""
    constants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By a file's path, the value of each column that it may lack, such as a Delta table's partition columns."""
    column_types: dict[str, pa.DataType] = field(default_factory=dict)
    """The types in a table's schema. Its first files may lack a column that was added later."""
    settings: FileSettings | None = None
    """How its files are read, if a card says so."""
    absent: dict[str, list[str]] = field(default_factory=dict)
    """By split, the files that a card lists and the folder lacks."""
    elsewhere: dict[str, Entry] = field(default_factory=dict)
    """The data files that lie outside the root, by their URLs. Those stand for their paths too."""
    warning: str = ""
    manifest: Manifest | None = None
    """The version that is read, if the folder is a shardmill dataset."""
    split_picks: bool = True
    """Whether --split NAME=SOURCE takes only the layout's split of that name, and not all of its files."""
    is_subset: bool = False
    """Whether it is one of the choices that --subset has."""
