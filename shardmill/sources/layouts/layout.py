"""A folder that has its own account of which files are its data."""

from dataclasses import dataclass, field
from typing import Any

from shardmill.format.manifest import Manifest
from shardmill.storage import Location


@dataclass
class Layout:
    root: Location
    kind: str  # for messages, such as "version 3 of a Delta table"
    files: dict[str, str]  # the split of each, by its path from the root, in row order
    constants: dict[str, dict[str, Any]] = field(default_factory=dict)  # by file, for SourceFile.constants
    manifest: Manifest | None = None
    split_picks: bool = True  # whether --split NAME=SOURCE takes only the split of that name
    is_subset: bool = False  # whether it is one of the choices that --subset has
