"""Keep a dataset's card, README.md, at its latest version.

`datasets` and the Hub read a folder by its card. With none, they would take the files of every version.
"""

import re
from collections.abc import Iterator

from shardmill.errors import MissingError, UsageError
from shardmill.explore.card import card_text
from shardmill.explore.version import Version
from shardmill.format.index import read_index
from shardmill.format.manifest import Manifest, latest_manifest, list_versions
from shardmill.format.readme import README, BadFrontMatter, with_our_part
from shardmill.storage import Location


def refresh_card(root: Location) -> None:
    """Write the card unless it is current. Raise a UsageError if a user's README can't be added to."""
    while manifest := latest_manifest(root):
        version = Version(root, manifest)
        hub_splits = _hub_names(list(manifest.splits))
        files: dict[str, list[str]] = {name: [] for name in hub_splits.values()}
        for path, split in _data_files(root, manifest):
            files[hub_splits[split]].append(path)
        old, new = _old_and_new(root / README, files, card_text(version, hub_splits))
        if new == old:
            return
        (root / README).write(new.encode())
        if list_versions(root)[-1] == manifest.version:  # Otherwise we may have overwritten a rival's newer card.
            return


def check_card(root: Location) -> None:
    """Raise now if the card couldn't be written once a version is published."""
    if (root / README).stat():
        _old_and_new(root / README, {}, "")


def _data_files(root: Location, manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Yield the path and the split of each data file, in row order."""
    for batch in read_index(root, manifest, ["files"]):
        files = batch["files"].flatten()
        yield from zip(files.field("path").to_pylist(), files.field("split").to_pylist(), strict=True)


def _old_and_new(location: Location, files: dict[str, list[str]], text: str) -> tuple[str, str]:
    problem = f"{location} must list the dataset's files, but"
    try:
        old = location.read().decode("utf-8-sig")
    except MissingError:
        old = ""
    except UnicodeDecodeError:
        raise UsageError(f"{problem} it is not UTF-8. Save it as that, or move it.") from None
    try:
        return old, with_our_part(old, files, text)
    except BadFrontMatter as error:
        raise UsageError(
            f"{problem} the part between its first two --- can't be added to: {error}. Mend that."
        ) from None


def _hub_names(splits: list[str]) -> dict[str, str]:
    """Return a name for each split that `datasets` accepts. It refuses hyphens, and keeps "all" for itself."""
    names: dict[str, str] = {}
    for split in splits:
        name = split if re.fullmatch(r"\w+(\.\w+)*", split) else re.sub(r"\W", "_", split)
        while name.lower() == "all" or name in names.values() or (name != split and name in splits):
            name += "_"
        names[split] = name
    return names
