"""A Hub dataset, cloned or at hf://. Its *card* may list *configs*, among which --subset chooses."""

import re
from collections import Counter
from collections.abc import Iterator

from shardmill.common.text import listed, plural
from shardmill.errors import UsageError
from shardmill.options import ReadOptions
from shardmill.sources.kinds import is_description, is_never_data
from shardmill.sources.layouts.hub_card import CARD_FILES, Card, Config
from shardmill.sources.layouts.hub_patterns import files_by_convention, files_by_globs, kind_of, match_glob
from shardmill.sources.layouts.hub_settings import settings_of
from shardmill.sources.layouts.layout import Layout
from shardmill.storage import Location
from shardmill.storage.patterns import is_glob

_CACHED_SNAPSHOT = re.compile(r"/datasets--[^/]+/snapshots/")
_DATA_FOLDER = re.compile(r"(hf://datasets/[^/]+/[^/]+|.*/datasets--[^/]+/snapshots/[^/]+)/data")
_GIT_ATTRIBUTE = re.compile(rb"^[^#\s]\S*[ \t]+\S", re.MULTILINE)


def find_hub_datasets(
    folder: Location, names: list[str], wanted: list[str], options: ReadOptions, *, has_other_layouts: bool
) -> Iterator[Layout]:
    """Yield the layout of each card with configs: the folder's own, and that of any cloned repository below it.

    If the folder holds no layout at all, and is itself from the Hub, yield the one that its files' names show.
    `names` are the paths of all files in the folder, and `wanted` are those that are not excluded.
    """
    present = set(names)
    own_card = _card_at(folder, "", present)
    clones = [name.removesuffix(".gitattributes") for name in names if name.endswith("/.gitattributes")]
    has_layouts = has_other_layouts
    for prefix in ["", *clones]:
        wanted_below = _below(prefix, wanted)
        if not wanted_below:
            continue
        card = _card_at(folder, prefix, present) if prefix else own_card
        if card.subsets:
            has_layouts = True
            yield _layout_of_config(card, _below(prefix, names), wanted_below, options)
    if not has_layouts and _is_from_hub(own_card, present, options):
        yield _layout_by_convention(own_card, wanted, options)


def _card_at(folder: Location, prefix: str, present: set[str]) -> Card:
    return Card(folder / prefix, [name for name in CARD_FILES if prefix + name in present])


def _below(prefix: str, names: list[str]) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _is_from_hub(card: Card, names: set[str], options: ReadOptions) -> bool:
    """Return whether the card's folder is on the Hub, or was cloned or downloaded from there."""
    url = card.root.url
    if url.startswith("hf://") or _CACHED_SNAPSHOT.search(url) or card.describes_dataset:
        return True
    if any(name == ".huggingface.yaml" or name.startswith(".cache/huggingface/") for name in names):
        return True
    # Every clone has this file, but so have many repositories of code, which are read a file at a time.
    if ".gitattributes" not in names or options.text_unit == "file":
        return False
    attributes = (card.root / ".gitattributes").read()
    return b"filter=lfs" in attributes or not _GIT_ATTRIBUTE.search(attributes)


def _layout_of_config(card: Card, names: list[str], wanted: list[str], options: ReadOptions) -> Layout:
    """Return the files of the chosen subset."""
    root = card.root
    config = card.choose(options.subset)
    in_folder = _below(config.folder, wanted)
    if config.split_globs is None:
        found = files_by_convention(in_folder, root.url, options.format)
    else:
        found = files_by_globs(config.split_globs, in_folder, root.url, options.format)
    if not found:
        raise UsageError(
            f'the card of {root} names no file that is there for the subset "{config.name}". Download its files.'
        )
    among = f" (of {listed(card.subsets, 5)}; see --subset)" if len(card.subsets) > 1 else ""
    return Layout(
        root=root,
        description=f'the subset "{config.name}"{among} of a Hub dataset',
        files={config.folder + name: split for name, split in found.items()},
        settings=settings_of(config, set(map(kind_of, found)), options, root),
        absent=_absent_files(config, _below(config.folder, names)),
        is_subset=True,
    )


def _absent_files(config: Config, names: list[str]) -> dict[str, list[str]]:
    """Return, by split, each file that the card names and that isn't there, or its globs if none matches anything."""
    absent = {}
    for split, globs in (config.split_globs or {}).items():
        unmatched = [glob for glob in globs if not match_glob(glob, names)]
        if len(unmatched) < len(globs):
            unmatched = [glob for glob in unmatched if not is_glob(glob)]
        if unmatched:
            absent[split] = [config.folder + glob for glob in unmatched]
    return absent


def _layout_by_convention(card: Card, wanted: list[str], options: ReadOptions) -> Layout:
    """Return the files of a dataset whose card lists no configs."""
    root = card.root
    # A source may be the dataset's folder data/, whose files are named for their splits.
    above = "data/" if _DATA_FOLDER.fullmatch(root.url) else ""
    found = files_by_convention([above + name for name in wanted], root.url, options.format)
    files = {name.removeprefix(above): split for name, split in found.items()}
    kinds = set(map(kind_of, files))
    sizes = ", ".join(f"{split} ({plural(count, 'file')})" for split, count in Counter(files.values()).items())
    return Layout(
        root=root,
        description=f"a Hub dataset, with {sizes}" if files else "",
        files=_in_order_of_names(files),
        settings=settings_of(card.choose(None), kinds, options, root),
        warning=_warning_of_files_left_out(files, kinds, wanted, root),
    )


def _in_order_of_names(files: dict[str, str]) -> dict[str, str]:
    """Let the splits take turns as their files' names do, as in a plain folder. Each keeps its own order."""
    queues = {split: iter([name for name in files if files[name] == split]) for split in set(files.values())}
    turns = [files[name] for name in sorted(files)]
    return {next(queues[split]): split for split in turns}


def _warning_of_files_left_out(files: dict[str, str], kinds: set[str | None], wanted: list[str], root: Location) -> str:
    """Return a warning if most files of the data's own kind name no split, as when one title has "test" in it."""
    others = [name for name in wanted if name not in files and not is_never_data(name) and not is_description(name)]
    left_out = [name for name in others if kind_of(name) and kind_of(name) in kinds]
    if len(left_out) < max(len(files), 1):
        return ""
    return (
        f"{listed(left_out, 3)} in {root} is in none of the splits that the Hub would show, and is no part of that "
        "dataset. To read other files, name them with a glob."
    )
