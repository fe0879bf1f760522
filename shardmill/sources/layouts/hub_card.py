"""Parse a Hub dataset's *card*: the YAML at the top of its README.md, and its .huggingface.yaml, which wins."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
import yaml

from shardmill.common.strict_yaml import load_yaml
from shardmill.common.text import inert, listed
from shardmill.errors import UsageError
from shardmill.format.splits import TRAIN
from shardmill.sources.layouts.hub_patterns import SplitGlobs
from shardmill.storage import Location

CARD_FILES = ("README.md", ".huggingface.yaml")

_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t\r]*\n(.*?)\n---[ \t\r]*(?:\n|$)", re.DOTALL)
_CONFIGS_KEY = re.compile(rb"^configs:", re.MULTILINE)
_KEY_THAT_MATTERS = re.compile(rb"""\b(configs|dataset_info)["']? *:""")
_LEADS_OUTSIDE = re.compile(r"^/|://|::|(^|/)\.\.(/|$)")


class _SplitFiles(msgspec.Struct, forbid_unknown_fields=True):
    split: str | int
    path: str | list[str]  # One or more globs.


class _Files(msgspec.Struct):
    """The keys of a config that say which files it has."""

    data_files: str | list[str | _SplitFiles] | dict[str, str | list[str]] | None = None
    data_dir: str | int | None = None


@dataclass(frozen=True, kw_only=True)
class Config:
    """One of the subsets that a card lists."""

    name: str
    folder: str = ""
    """What its files' paths start with, such as "en/". Its globs start there."""
    split_globs: SplitGlobs | None = None
    """This is None if the card leaves the splits to the files' names."""
    parameters: dict[str, Any]
    """All its other keys, such as `sep`. They say how the files are read."""
    features: Any
    """What the card's `dataset_info` says of its columns, as YAML gave it."""


class Card:
    """What a card says. `present` has those of `CARD_FILES` that lie in the `root`."""

    def __init__(self, root: Location, present: list[str]) -> None:
        self.root = root
        self._fields: dict[str, Any] = {}
        for name in present:
            self._fields |= _read_fields(root / name)
        # Early cards only listed the names of a loading script's configs.
        items = self._fields.get("configs") or []
        if not isinstance(items, list) or not all(isinstance(item, dict | str) for item in items):
            raise self._error("`configs` is not a list of mappings")
        self._configs: list[dict[str, Any]] = [item for item in items if isinstance(item, dict)]

    @property
    def subsets(self) -> list[str]:
        return [_name_of(config) for config in self._configs]

    @property
    def describes_dataset(self) -> bool:
        """Whether it has a key that only a Hub dataset's card has."""
        return bool(self._configs) or "dataset_info" in self._fields

    def choose(self, subset: str | None) -> Config:
        """Return the config that --subset names, or else the default. A card that lists none has one all the same."""
        if not self._configs:
            return Config(name="default", parameters={}, features=self._features_of("default"))
        name = self._default_subset() if subset is None else subset
        if name is None or name not in self.subsets:
            problem = f'has no subset "{subset}"' if subset else "has several subsets"
            raise UsageError(f"{self.root} {problem}. Choose one with --subset: {listed(self.subsets, 50)}.")
        if self.subsets.count(name) > 1:
            raise self._error(f'two configs are named "{inert(name)}"')
        return self._parse(self._configs[self.subsets.index(name)])

    def _default_subset(self) -> str | None:
        defaults = {_name_of(config) for config in self._configs if config.get("default")}
        defaults |= {"default"}.intersection(self.subsets)
        described = set(map(_name_of, self._infos())).intersection(self.subsets)
        choices = defaults or (described if len(self._infos()) == 1 else set()) or set(self.subsets)
        return choices.pop() if len(choices) == 1 else None

    def _infos(self) -> list[dict[str, Any]]:
        infos = self._fields.get("dataset_info")
        return [info for info in (infos if isinstance(infos, list) else [infos]) if isinstance(info, dict)]

    def _features_of(self, name: str) -> Any:
        return next((info.get("features") for info in self._infos() if _name_of(info) == name), None)

    def _parse(self, config: dict[str, Any]) -> Config:
        try:
            files = msgspec.convert(config, _Files)
        except msgspec.ValidationError as error:
            raise self._error(str(error)) from None
        split_globs = None if files.data_files is None else _split_globs(files)
        data_dir = "" if files.data_dir is None else str(files.data_dir)
        for path in [data_dir, *(glob for globs in (split_globs or {}).values() for glob in globs)]:
            if _LEADS_OUTSIDE.search(path):
                raise self._error(f"{inert(path)} is no plain path within the dataset")
        own_keys = ("config_name", "default", "data_files", "data_dir")
        return Config(
            name=_name_of(config),
            folder="".join(f"{part}/" for part in data_dir.split("/") if part not in ("", ".")),
            split_globs=split_globs,
            parameters={str(key): value for key, value in config.items() if key not in own_keys},
            features=self._features_of(_name_of(config)),
        )

    def _error(self, cause: str) -> UsageError:
        return UsageError(
            f"the card of {self.root} can't be followed: {cause}. Mend it, or name the files with a glob."
        )


def has_configs(card: bytes) -> bool:
    """Return whether the start of a README.md has the key that lists configs."""
    return bool(_CONFIGS_KEY.search(card))


def _read_fields(file: Location) -> dict[str, Any]:
    """Return the YAML of one of `CARD_FILES`. Any other README.md may start with YAML too, which is left unread."""
    content = file.read()
    if file.url.endswith(".md"):
        front_matter = _FRONT_MATTER.match(content)
        content = b"\n" + front_matter[1] if front_matter else b""  # The line end keeps the lines' numbers.
    if not _KEY_THAT_MATTERS.search(content):
        return {}
    try:
        fields = load_yaml(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = str(error).rstrip(".")
        raise UsageError(f"{file} can't be read: {cause}. Mend it, or name the files with a glob.") from None
    return fields if isinstance(fields, dict) else {}


def _name_of(config: dict[str, Any]) -> str:
    return str(config.get("config_name", "default"))


def _split_globs(files: _Files) -> SplitGlobs:
    """Return the globs of `data_files`, which has four forms."""
    items: list[str | _SplitFiles]
    if isinstance(files.data_files, dict):
        items = [_SplitFiles(split, path) for split, path in files.data_files.items()]
    elif isinstance(files.data_files, str):
        items = [files.data_files]
    else:
        items = files.data_files or []
    split_globs = defaultdict(list)
    for item in items:
        if isinstance(item, str):
            split_globs[TRAIN].append(item)
        else:
            split_globs[str(item.split)] += [item.path] if isinstance(item.path, str) else item.path
    return dict(split_globs)
