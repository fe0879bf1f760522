"""Folders that must not be read file by file: Hub datasets, tables with a log, and saved datasets."""

import re
from collections.abc import Iterator

import msgspec

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.index import read_receipts
from shardmill.format.manifest import latest_manifest
from shardmill.options import Job
from shardmill.sources.layouts.hub import read_card
from shardmill.sources.layouts.lakes import find_tables, open_table
from shardmill.sources.layouts.layout import Layout
from shardmill.storage import Location

_OUR_FILE = re.compile(r"(.*)/data/[^/]+/[0-9a-f]{32}-[0-9a-f]{12}-\d+\.parquet")


def find_layouts(folder: Location, names: list[str], wanted: list[str], job: Job, *, whole: bool) -> Iterator[Layout]:
    """Those within the folder or around it. `names` is all that the source matches, and `wanted` is what is not
    excluded. `whole` says that the source is the folder itself, and no glob in it."""
    urls, present = [f"{folder.url}/{name}" for name in wanted], set(names)
    for root in sorted({found[1] for url in urls if url.endswith(".parquet") and (found := _OUR_FILE.fullmatch(url))}):
        if layout := _dataset(Location(root, folder.options)):
            yield layout
    for root, kind in find_tables(folder, names, whole=whole).items():
        if any(url.startswith(root + "/") for url in urls):
            yield open_table(Location(root, folder.options), kind)
    for name in wanted:
        prefix = name[: name.rfind("/") + 1]
        if name == f"{prefix}state.json" and f"{prefix}dataset_info.json" in present:
            yield _saved(folder, prefix, present)
    if not whole:
        return
    for name in names:
        prefix = name[: name.rfind("/") + 1]
        if name == f"{prefix}README.md" and (not prefix or f"{prefix}.gitattributes" in present):
            below = [other.removeprefix(prefix) for other in wanted if other.startswith(prefix)]
            if below and (layout := read_card(folder / prefix, below, job.read)):
                yield layout


def _dataset(root: Location) -> Layout | None:
    if manifest := latest_manifest(root):
        files = {file.path: file.split for receipt in read_receipts(root, manifest) for file in receipt.files}
        return Layout(root, f"version {manifest.version} of a shardmill dataset", files, manifest=manifest)
    if (root / "receipts").walk():
        raise UsageError(f"{root} is the output of a build that published nothing. Finish that build, or --exclude it.")
    return None  # files that were copied out of a dataset


def _saved(folder: Location, prefix: str, present: set[str]) -> Layout:
    """One `save_to_disk` folder, in the order of its state.json."""
    root = folder / prefix
    try:
        names = [file["filename"] for file in msgspec.json.decode((root / "state.json").read())["_data_files"]]
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise UsageError(f"{root / 'state.json'} doesn't list its data files. Save that dataset again.") from error
    if missing := [name for name in names if prefix + name not in present]:
        raise UsageError(f"{root / 'state.json'} lists {listed(missing)}, which isn't there. Copy that folder again.")
    above, slash, split = prefix.rstrip("/").rpartition("/")
    in_dict = bool(prefix) and f"{above}{slash}dataset_dict.json" in present
    return Layout(root, "", dict.fromkeys(names, split if in_dict else "train"), split_picks=False)
