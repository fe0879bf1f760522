"""A Hub dataset, cloned or at hf://: the configs of its card, or else the Hub's conventions for file names."""

import re
import shlex
from typing import Any

import msgspec
import yaml

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.options import ReadOptions
from shardmill.sources.kinds import choose_data
from shardmill.sources.layouts.layout import Layout
from shardmill.sources.splits import splits_by_name
from shardmill.storage import Location
from shardmill.storage.patterns import compile_glob

_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t\r]*\n(.*?)\n---", re.DOTALL)


class _Files(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str | int | float = "default"
    data_files: str | list[str | _Files] | dict[str, str | list[str]] | None = None
    data_dir: str = ""
    default: bool = False
    sample_by: str = "line"
    column_names: list[str] | None = None
    names: list[str] | None = None


def is_hub_dataset(folder: Location, names: list[str]) -> bool:
    in_cache = re.search(r"/datasets--[^/]+/snapshots/", folder.url)
    marked = any(name == ".gitattributes" or name.startswith(".cache/huggingface/") for name in names)
    return bool(folder.url.startswith("hf://") or in_cache or marked)


def read_card(root: Location, names: list[str], options: ReadOptions) -> Layout | None:
    """None unless the README.md has configs."""
    card = root / "README.md"
    matter = _FRONT_MATTER.match(card.read())
    if not matter or not re.search(rb"(?m)^configs:", matter[1]):
        return None
    try:
        # Early cards only listed the names of a loading script's configs.
        described = [item for item in yaml.safe_load(matter[1])["configs"] or [] if not isinstance(item, str)]
        configs = {str(config.config_name): config for config in msgspec.convert(described, list[_Config])}
    except (yaml.YAMLError, msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"the configs in {card} can't be read: {error}. Mend them, or name the files.") from None
    if not configs:
        return None
    name = _choose(configs, options.subset, root)
    _check_settings(configs[name], options, card)
    files = _files(configs[name], names, root, options.format)
    if not files:
        raise UsageError(f'{card} names no file that is there for the subset "{name}". Download its files.')
    among = f" (of {listed(configs, 5)}; see --subset)" if len(configs) > 1 else ""
    return Layout(root, f'the subset "{name}"{among} of a Hub dataset', files, is_subset=True)


def _choose(configs: dict[str, _Config], subset: str | None, root: Location) -> str:
    defaults = [name for name, config in configs.items() if config.default or name == "default" or len(configs) == 1]
    if subset in configs or (subset is None and defaults):
        return subset or max(defaults, key=lambda name: configs[name].default)
    problem = f'has no subset "{subset}"' if subset else "has several subsets"
    raise UsageError(f"{root} {problem}. Choose one with --subset: {listed(configs, 50)}.")


def _check_settings(config: _Config, options: ReadOptions, card: Location) -> None:
    """A card may say how its files are read. That is the job's to say, since it goes for all sources."""
    unit, names = {"document": "file"}.get(config.sample_by, config.sample_by), config.column_names or config.names
    if unit != "line" and options.text_unit == "line":
        raise UsageError(f"{card} says that a record is a {config.sample_by}. Pass --text-unit {unit}.")
    if names and not options.columns:
        raise UsageError(f"{card} says that its files have no header. Pass --columns {shlex.quote(','.join(names))}.")


def _files(config: _Config, names: list[str], root: Location, given_format: str) -> dict[str, str]:
    folder = "".join(f"{part}/" for part in config.data_dir.split("/") if part not in ("", "."))
    below = sorted(name.removeprefix(folder) for name in names if name.startswith(folder))
    if config.data_files is None:
        data = choose_data(below, root.url, given_format)
        splits = splits_by_name(data, root.url, hub=True) or dict.fromkeys(data, "train")
        return {folder + name: split for name, split in splits.items()}
    files: dict[str, str] = {}
    for split, pattern in _patterns(config.data_files):
        # The Hub lets ** stand within a name, as in **.csv.
        matcher = compile_glob(
            re.sub(r"(?<=[^/])\*\*", "*", re.sub(r"\*\*(?=[^/])", "**/*", pattern.removeprefix("./")))
        )
        for name in choose_data(filter(matcher.match, below), root.url, given_format):
            if files.setdefault(folder + name, split) != split:
                raise UsageError(
                    f"the card of {root} puts {name} in both {files[folder + name]} and {split}, so its records "
                    "would be doubled. Name the files of each split, with --split NAME=SOURCE."
                )
    return files


def _patterns(data_files: Any) -> list[tuple[str, str]]:
    items: Any = [data_files] if isinstance(data_files, str) else data_files
    if isinstance(items, dict):
        items = [_Files(split, path) for split, path in items.items()]
    items = [_Files("train", item) if isinstance(item, str) else item for item in items]
    return [(item.split, path) for item in items for path in ([item.path] if isinstance(item.path, str) else item.path)]
