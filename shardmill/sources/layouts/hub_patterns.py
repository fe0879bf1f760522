"""Find a Hub dataset's files and splits by the patterns that `datasets.load_dataset` uses.

These are pure functions of the files' paths. A card's `data_files` has globs of its own. Without those, the first
convention that any file follows gives the splits, and the files that don't follow it are no part of the dataset.
"""

import re
from collections import Counter
from collections.abc import Iterable

from fsspec.utils import glob_translate

from shardmill.common.text import inert
from shardmill.errors import UsageError
from shardmill.format.splits import TEST, TRAIN, VALIDATION
from shardmill.sources.files import ARCHIVES, stem_and_suffix
from shardmill.sources.kinds import TABLES, choose_data, is_description, is_never_data, without_companions
from shardmill.storage.patterns import is_glob

SplitGlobs = dict[str, list[str]]
"""The globs of each split. Their order is that of the split's rows."""

_NUMBERING = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*"
_NUMBERED_FILE = re.compile(r"data/(?P<split>[^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*")
_KEYWORDS = {
    TRAIN: ("train", "training"),
    VALIDATION: ("validation", "valid", "dev", "val"),
    TEST: ("test", "testing", "eval", "evaluation"),
}
_GAP = "[-._ 0-9]"
_IN_A_FOLDERS_NAME = ("**/{word}/**", "**/{word}{gap}*/**", "**/*{gap}{word}/**", "**/*{gap}{word}{gap}*/**")
_IN_A_FILES_NAME = ("**/{word}{gap}*", "**/*{gap}{word}{gap}*")

# The Hub reads one kind of file. Of suffixes that are equally common, the first here wins.
_KIND_OF_SUFFIX = {
    "parquet": "parquet",
    "arrow": "arrow",
    "jsonl": "json",
    "json": "json",
    "csv": "csv",
    "zip": "zip",
    "txt": "text",
    "tsv": "csv",
    "tar": "tar",
    "ndjson": "json",
}


def kind_of(name: str) -> str | None:
    """Return the kind of a file, such as "json", or None if it is none that both the Hub and shardmill read."""
    return _KIND_OF_SUFFIX.get(stem_and_suffix(name)[1])


def files_by_convention(names: list[str], where: str, given_format: str) -> dict[str, str]:
    """Return the split of each data file, in row order, for a dataset whose card lists no files.

    `where` is the folder, for messages. `given_format` is the value of --format.
    """
    candidates = [name for name in match_glob("**", names) if not is_never_data(name)]
    # A script such as train.py shows no split.
    split_globs = _globs_by_convention(without_companions(candidates))
    files: dict[str, str] = {}
    for split, globs in split_globs.items():
        matched = _match_any(globs, candidates)
        _enter(files, _of_commonest_kind(matched, where, given_format), split, where)
    return files


def files_by_globs(split_globs: SplitGlobs, names: list[str], where: str, given_format: str) -> dict[str, str]:
    """Return the split of each data file that a card's globs match, in row order."""
    files: dict[str, str] = {}
    for split, globs in split_globs.items():
        named = {normal_glob(glob) for glob in globs if not is_glob(glob)}
        matched = _match_any(globs, names)
        data = named.union(_data_among([name for name in matched if name not in named], where, given_format))
        _enter(files, [name for name in matched if name in data], split, where)
    return files


def match_glob(glob: str, names: Iterable[str]) -> list[str]:
    """Return the paths that a glob matches, sorted. `*` stays within one folder, and `**` doesn't.

    Hidden files, and folders such as __pycache__, match only where the glob spells out their first characters.
    """
    glob = normal_glob(glob)
    if is_glob(glob):
        matched = list(filter(re.compile(glob_translate(glob)).match, names))
    else:
        matched = [name for name in names if name == glob or name.startswith(f"{glob}/")]
    hidden_parts = _count_hidden_parts(glob)
    return sorted(name for name in matched if _count_hidden_parts(name) == hidden_parts)


def normal_glob(glob: str) -> str:
    """Return one of a card's globs as fsspec takes it. The Hub lets ** stand within a name, which fsspec doesn't."""
    glob = "/".join(part for part in glob.split("/") if part not in ("", "."))
    glob = re.sub(r"\*\*(?=[^/])", "**/*", glob)  # "**.csv" becomes "**/*.csv".
    return re.sub(r"(?<=[^/])\*\*", "*", glob) or "**"  # "train**" becomes "train*".


def _count_hidden_parts(path: str) -> tuple[int, int]:
    parts = path.split("/")
    hidden = [part for part in parts if part.startswith(".")]
    tools_folders = [part for part in parts[:-1] if part.startswith("__")]
    return len(hidden), len(tools_folders)


def _match_any(globs: list[str], names: list[str]) -> list[str]:
    """Return the matches of each glob in turn. A file that two globs match comes once."""
    return list(dict.fromkeys(name for glob in globs for name in match_glob(glob, names)))


def _globs_by_convention(names: list[str]) -> SplitGlobs:
    """Return the globs of the first convention that any file follows.

    Those are names such as data/SPLIT-00000-of-00001.parquet, a keyword in a folder's name, and a keyword in a file's.
    """
    numbered = {found["split"] for found in map(_NUMBERED_FILE.fullmatch, names) if found}
    if numbered:
        return {split: [f"data/{split}{_NUMBERING}"] for split in sorted(numbered)}
    for templates in (_IN_A_FOLDERS_NAME, _IN_A_FILES_NAME):
        split_globs = {}
        for split, words in _KEYWORDS.items():
            globs = [template.format(word=word, gap=_GAP) for word in words for template in templates]
            if _match_any(globs, names):
                split_globs[split] = globs
        if split_globs:
            return split_globs
    return {TRAIN: ["**"]}


def _of_commonest_kind(names: list[str], where: str, given_format: str) -> list[str]:
    """Return the files of the kind that most have. If the Hub reads no such kind, choose as in a plain folder."""
    likely = without_companions(names)
    counts = Counter(stem_and_suffix(name)[1] for name in likely)
    commonest = max(_KIND_OF_SUFFIX, key=lambda suffix: counts[suffix])
    are_mostly_others = counts[commonest] < max(counts.values(), default=1)
    if are_mostly_others or commonest in ARCHIVES:
        return choose_data(names, where, given_format)
    kinds = (_KIND_OF_SUFFIX[commonest], "zip")
    chosen = [name for name in likely if kind_of(name) in kinds]
    # This asks only if the files are copies of each other, or far fewer than the pictures and the like beside them.
    companions = sorted(set(names).difference(likely))
    return choose_data([*chosen, *companions], where, given_format="auto")


def _data_among(matched: list[str], where: str, given_format: str) -> list[str]:
    """Return the data among the files that a card's wildcards match. Those with no format's suffix seldom are."""
    candidates = [name for name in matched if not is_never_data(name.rpartition("/")[2].lstrip("."))]
    readable = [name for name in candidates if kind_of(name) or stem_and_suffix(name)[1] in TABLES]
    undescribed = [name for name in readable if not is_description(name)] or readable
    if len({kind_of(name) for name in undescribed} - {"zip"}) == 1:
        return undescribed
    return choose_data(undescribed or candidates, where, given_format)


def _enter(files: dict[str, str], names: list[str], split: str, where: str) -> None:
    for name in names:
        first_split = files.setdefault(name, split)
        if first_split != split:
            raise UsageError(
                f"the Hub dataset {where} has {inert(name)} in both {first_split} and {split}, so its records "
                "would be doubled. Name the files of each split, with --split NAME=SOURCE."
            )
