"""Choose the files of a source that is a folder of source code. `repositories.py` has the rules."""

from collections.abc import Mapping

from shardmill.format.splits import TRAIN
from shardmill.sources.content import HEAD
from shardmill.sources.files import HUB_CACHE, LAYOUT_MARKER, partition_values
from shardmill.sources.folders import DataFile, FolderChoice
from shardmill.sources.layouts.hub_card import has_configs
from shardmill.sources.repositories import (
    LARGEST_IGNORE_FILE,
    WHY_PASSED_OVER,
    choose_content,
    is_ignore_file,
    is_repository,
    is_version_control,
    splits_of_content,
)
from shardmill.storage import Entry, Location


def choose_repository(
    folder: Location, entries: Mapping[str, Entry], wanted: list[str], given_split: str | None
) -> FolderChoice | None:
    """Choose among the `wanted` files of all `entries`, or return None if they are no repository."""

    def start_of(name: str, size: int) -> bytes:
        return (folder / name).read_range(0, min(entries[name].size, size))

    if not is_repository(entries) or any(LAYOUT_MARKER.match(name) for name in entries):
        return None
    if "README.md" in entries and has_configs(start_of("README.md", HEAD)):
        return None

    # Git stores a link, and not the file that it leads to. That may be any file of this machine.
    is_working_copy = any(map(is_version_control, entries)) and not HUB_CACHE.match(folder.url)
    links = {name for name, entry in entries.items() if entry.is_link and is_working_copy}
    ignore_names = [name for name in entries if is_ignore_file(name) and name not in links]
    ignore_files = {name: start_of(name, LARGEST_IGNORE_FILE) for name in ignore_names}
    content = choose_content([name for name in wanted if name not in links], ignore_files)

    splits = splits_of_content(content, folder.url) if given_split is None else None
    splits = splits or dict.fromkeys(content, TRAIN)
    return FolderChoice(
        files={name: DataFile(split=splits[name], constants=partition_values(name)) for name in content},
        passed_over=[f"{folder.url}/{name}" for name in wanted if name not in splits and not is_version_control(name)],
        notes=[f"{folder} is read as a repository: each text file is a record, unless it is {WHY_PASSED_OVER}."],
    )
