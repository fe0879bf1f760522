"""Datasets that a program has saved: shardmill's own, and those of Hugging Face's `save_to_disk`."""

from collections.abc import Iterator
from typing import Any

import msgspec

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.index import read_receipts
from shardmill.format.manifest import Manifest, latest_manifest
from shardmill.format.paths import dataset_of_file
from shardmill.format.splits import TRAIN
from shardmill.sources.layouts.layout import Layout
from shardmill.storage import Location


def find_own_datasets(urls: list[str], storage_options: dict[str, Any], pinned: Manifest | None) -> Iterator[Layout]:
    """Yield each shardmill dataset that any of these files belongs to, at its latest version unless one is `pinned`."""
    for root_url in sorted({root for root in map(dataset_of_file, urls) if root}):
        root = Location(root_url, storage_options)
        manifest = pinned or latest_manifest(root)
        if manifest:
            yield Layout(
                root=root,
                description=f"version {manifest.version} of a shardmill dataset",
                files={file.path: file.split for receipt in read_receipts(root, manifest) for file in receipt.files},
                manifest=manifest,
            )
        elif (root / "receipts").walk():
            raise UsageError(
                f"{root} is the output of a build that published nothing. Finish that build, or --exclude it."
            )
        # With neither, the files were copied out of a dataset, and are read as any others.


def find_saved_datasets(folder: Location, wanted: list[str], present: set[str]) -> Iterator[Layout]:
    """Yield each `save_to_disk` folder whose state.json is wanted. `present` has the paths of all files."""
    for name in wanted:
        above, slash, file_name = name.rpartition("/")
        prefix = above + slash
        if file_name == "state.json" and f"{prefix}dataset_info.json" in present:
            yield _read_saved_dataset(folder, prefix, present)


def _read_saved_dataset(folder: Location, prefix: str, present: set[str]) -> Layout:
    """Return the dataset whose paths start with `prefix`, with its files in the order of its state.json."""
    root = folder / prefix
    state = root / "state.json"
    try:
        names = [file["filename"] for file in msgspec.json.decode(state.read())["_data_files"]]
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise UsageError(f"{state} doesn't list its data files. Save that dataset again.") from error
    missing = [name for name in names if prefix + name not in present]
    if missing:
        raise UsageError(f"{state} lists {listed(missing)}, which isn't there. Copy that folder again.")

    # In a DatasetDict, each split is a folder of that name.
    above, slash, folder_name = prefix.rstrip("/").rpartition("/")
    is_in_dataset_dict = prefix != "" and f"{above}{slash}dataset_dict.json" in present
    split = folder_name if is_in_dataset_dict else TRAIN
    return Layout(root=root, description="", files=dict.fromkeys(names, split), split_picks=False)
