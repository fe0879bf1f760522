"""A Hub dataset, cloned or at hf://. Its *card*, the README.md, may list *configs*, among which --subset chooses."""

import re
import shlex
from collections.abc import Iterator

import msgspec
import yaml

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.splits import TRAIN
from shardmill.options import ReadOptions
from shardmill.sources.kinds import choose_data
from shardmill.sources.layouts.layout import Layout
from shardmill.sources.splits import splits_by_name
from shardmill.storage import Location
from shardmill.storage.patterns import compile_glob

_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t\r]*\n(.*?)\n---", re.DOTALL)
_CONFIGS_KEY = re.compile(rb"^configs:", re.MULTILINE)
_CACHED_SNAPSHOT = re.compile(r"/datasets--[^/]+/snapshots/")


class _SplitFiles(msgspec.Struct):
    split: str
    path: str | list[str]  # One or more globs.


class _Config(msgspec.Struct):
    """The fields of a card's config that shardmill heeds. They have the Hub's names."""

    config_name: str | int | float = "default"
    data_files: str | list[str | _SplitFiles] | dict[str, str | list[str]] | None = None
    data_dir: str = ""
    default: bool = False
    sample_by: str = "line"
    column_names: list[str] | None = None
    names: list[str] | None = None  # This is another name for `column_names`.

    def split_globs(self) -> Iterator[tuple[str, str]]:
        """Yield each glob of `data_files`, after the name of its split."""
        items: list[str | _SplitFiles]
        if isinstance(self.data_files, dict):
            items = [_SplitFiles(split, path) for split, path in self.data_files.items()]
        elif isinstance(self.data_files, str):
            items = [self.data_files]
        else:
            items = self.data_files or []
        for item in items:
            if isinstance(item, str):
                yield TRAIN, item
            elif isinstance(item.path, str):
                yield item.split, item.path
            else:
                yield from ((item.split, path) for path in item.path)


def is_hub_dataset(folder: Location, names: list[str]) -> bool:
    """Return whether a folder with these files is on the Hub, or was cloned or downloaded from there."""
    if folder.url.startswith("hf://") or _CACHED_SNAPSHOT.search(folder.url):
        return True
    return any(name == ".gitattributes" or name.startswith(".cache/huggingface/") for name in names)


def has_configs(card: bytes) -> bool:
    """Return whether a card, or its front matter, has the key that lists configs."""
    return bool(_CONFIGS_KEY.search(card))


def find_cards(folder: Location, names: list[str], wanted: list[str], options: ReadOptions) -> Iterator[Layout]:
    """Yield the layout of each card with configs: the folder's own, and that of any cloned repository below it.

    A layout lists the files to read, with their splits. `names` are the paths of all files in the folder, and `wanted`
    are those that are not excluded.
    """
    present = set(names)
    for name in names:
        above, slash, file_name = name.rpartition("/")
        prefix = above + slash
        is_card = file_name == "README.md" and (not prefix or f"{prefix}.gitattributes" in present)
        if not is_card:
            continue
        wanted_below = [other.removeprefix(prefix) for other in wanted if other.startswith(prefix)]
        layout = read_card(folder / prefix, wanted_below, options) if wanted_below else None
        if layout:
            yield layout


def read_card(root: Location, names: list[str], options: ReadOptions) -> Layout | None:
    """Return the chosen subset's files among `names`, or None if the README.md in `root` has no configs."""
    card = root / "README.md"
    configs = _read_configs(card)
    if not configs:
        return None
    subset = _choose_subset(configs, options.subset, root)
    _check_settings(configs[subset], options, card)
    files = _files_of(configs[subset], names, root, options.format)
    if not files:
        raise UsageError(f'{card} names no file that is there for the subset "{subset}". Download its files.')
    among = f" (of {listed(configs, 5)}; see --subset)" if len(configs) > 1 else ""
    return Layout(root=root, description=f'the subset "{subset}"{among} of a Hub dataset', files=files, is_subset=True)


def _read_configs(card: Location) -> dict[str, _Config]:
    front_matter = _FRONT_MATTER.match(card.read())
    if not front_matter or not has_configs(front_matter[1]):
        return {}
    try:
        items = yaml.safe_load(front_matter[1])["configs"] or []
        # Early cards only listed the names of a loading script's configs.
        described = [item for item in items if not isinstance(item, str)]
        return {str(config.config_name): config for config in msgspec.convert(described, list[_Config])}
    except (yaml.YAMLError, msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"the configs in {card} can't be read: {error}. Mend them, or name the files.") from None


def _choose_subset(configs: dict[str, _Config], subset: str | None, root: Location) -> str:
    """Return the name of the config that --subset names, or else of the card's default."""
    if subset is not None and subset in configs:
        return subset
    if subset is None:
        marked_as_default = [name for name, config in configs.items() if config.default]
        if marked_as_default:
            return marked_as_default[0]
        if "default" in configs:
            return "default"
        if len(configs) == 1:
            return next(iter(configs))
    problem = f'has no subset "{subset}"' if subset else "has several subsets"
    raise UsageError(f"{root} {problem}. Choose one with --subset: {listed(configs, 50)}.")


def _check_settings(config: _Config, options: ReadOptions, card: Location) -> None:
    """Raise if the card says how its files are read and the job doesn't. A job's options go for all its sources."""
    text_unit = "file" if config.sample_by == "document" else config.sample_by
    if text_unit != "line" and options.text_unit == "line":
        raise UsageError(f"{card} says that a record is a {config.sample_by}. Pass --text-unit {text_unit}.")
    columns = config.column_names or config.names
    if columns and not options.columns:
        raise UsageError(f"{card} says that its files have no header. Pass --columns {shlex.quote(','.join(columns))}.")


def _files_of(config: _Config, names: list[str], root: Location, given_format: str) -> dict[str, str]:
    """Return the split of each of a config's files, by its path from the root."""
    prefix = "".join(f"{segment}/" for segment in config.data_dir.split("/") if segment not in ("", "."))
    in_data_dir = sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))
    if config.data_files is None:
        data = choose_data(in_data_dir, root.url, given_format)
        splits = splits_by_name(data, root.url, hub=True) or dict.fromkeys(data, TRAIN)
        return {prefix + name: split for name, split in splits.items()}

    files: dict[str, str] = {}
    for split, pattern in config.split_globs():
        matched = filter(_compile_hub_glob(pattern).match, in_data_dir)
        for name in choose_data(matched, root.url, given_format):
            first_split = files.setdefault(prefix + name, split)
            if first_split != split:
                raise UsageError(
                    f"the card of {root} puts {name} in both {first_split} and {split}, so its records "
                    "would be doubled. Name the files of each split, with --split NAME=SOURCE."
                )
    return files


def _compile_hub_glob(pattern: str) -> re.Pattern[str]:
    """Compile one of a card's globs. The Hub lets ** stand within a name, which fsspec doesn't."""
    pattern = pattern.removeprefix("./")
    pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern)  # "**.csv" becomes "**/*.csv".
    pattern = re.sub(r"(?<=[^/])\*\*", "*", pattern)  # "train**" becomes "train*".
    return compile_glob(pattern)
