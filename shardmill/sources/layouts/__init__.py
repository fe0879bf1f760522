"""Find the folders that must not be read file by file: Hub datasets, tables with a log, saved datasets and exports."""

from shardmill.format.manifest import Manifest
from shardmill.format.readme import README
from shardmill.options import ReadOptions
from shardmill.sources.layouts.exported import find_exports
from shardmill.sources.layouts.hub import find_hub_datasets
from shardmill.sources.layouts.lakes import find_tables, open_table
from shardmill.sources.layouts.layout import Layout
from shardmill.sources.layouts.saved import find_own_datasets, find_saved_datasets
from shardmill.storage import Location
from shardmill.storage.patterns import Unmatched


def find_layouts(
    folder: Location,
    names: list[str],
    wanted: list[str],
    options: ReadOptions,
    *,
    is_whole: bool,
    unmatched: Unmatched,
    pinned: Manifest | None = None,
) -> list[Layout]:
    """Return the layouts that lie within the folder or around it.

    A *layout* is one such folder, with the files to read of it and their splits.
    `names` are the paths of all files that the source matches, and `wanted` are those that are not excluded.
    `is_whole` says that the source is the folder itself, and no glob in it. `unmatched` is what a glob saw besides.
    `pinned` is the version that the source names, if it is a shardmill dataset.
    """
    wanted_urls = [f"{folder.url}/{name}" for name in wanted]
    layouts = list(find_own_datasets(wanted_urls, folder.options, pinned))
    for root, table_format in find_tables(folder, names, whole=is_whole, unmatched=unmatched).items():
        if any(url.startswith(f"{root}/") for url in wanted_urls):
            layouts.append(open_table(Location(root, folder.options), table_format))
    present = set(names)
    layouts += find_saved_datasets(folder, wanted, present)
    layouts += find_exports(folder, wanted)
    if is_whole:
        # A shardmill dataset has a card too, but its manifest is what counts.
        own_cards = {f"{layout.root.url}/{README}" for layout in layouts if layout.manifest}
        names = [name for name in names if f"{folder.url}/{name}" not in own_cards]
        layouts += find_hub_datasets(folder, names, wanted, options, has_other_layouts=bool(layouts))
    return layouts
