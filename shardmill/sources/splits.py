"""Find the splits that names show in a plain folder or an archive. The words are the Hub's, applied with more caution.

This only gives each file a split's name. Whether a split is trained on is decided in `format/splits.py`.
"""

import re

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.splits import TEST, TRAIN, VALIDATION
from shardmill.sources.files import stem_and_suffix
from shardmill.sources.kinds import TABLES

_SPLIT_OF_KEYWORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
_ANY_KEYWORD = "|".join(_SPLIT_OF_KEYWORD)
# A keyword stands between separators or digits, as in "wiki.train.txt" but not in "restrain.txt".
_KEYWORD = re.compile(rf"(?<![^-._ =/0-9])({_ANY_KEYWORD})(?![^-._ /0-9])", re.IGNORECASE)
# A folder or a stem is a keyword and nothing else but numbering, as "split=test" and "train-1-of-2" are.
_BARE_KEYWORD = re.compile(rf"(^|/|=)({_ANY_KEYWORD})([-._ 0-9]|of)*(/|$)", re.IGNORECASE)
# The Hub's own files are named as "data/train_sft-00000-of-00003.parquet" is. The split may have any name.
_NUMBERED_FILE = re.compile(r"(?:data/)?(?P<split>\w[\w.]*)-\d{5}-of-\d{5}[^/]*")


def splits_by_name(names: list[str], where: str) -> dict[str, str] | None:
    """Return each file's split, or None if the names show no splits. Raise `UsageError` if only some show one.

    `where` is the folder or the archive, for messages.
    """
    return _splits_of_numbered_files(names) or _splits_by_keyword(names, where)


def may_be_held_out(names: list[str]) -> list[str]:
    """Return the files that look held out and deserve a warning, where `splits_by_name` has found no splits.

    If every name has a keyword, those are the ones whose keyword means validation or test. Otherwise the keyword must
    also be bare: "test.txt" counts, and "Turing test.txt" doesn't.
    """
    splits = _keyword_splits(names)
    held_out = [name for name, split in splits.items() if split != TRAIN]
    if len(splits) == len(names):
        return held_out
    return [name for name in held_out if _is_bare_keyword(name)]


def _splits_of_numbered_files(names: list[str]) -> dict[str, str] | None:
    """Return the splits of files that are numbered in the Hub's way, if what precedes the numbers is a split's name."""
    splits = {}
    for name in names:
        found = _NUMBERED_FILE.fullmatch(name)
        if found:
            splits[name] = found["split"]
    split_names = set(splits.values())
    has_train_prefix = any(split.startswith(TRAIN) for split in split_names)
    are_splits = has_train_prefix and len(split_names) > 1 and len(splits) == len(names)
    return splits if are_splits else None


def _splits_by_keyword(names: list[str], where: str) -> dict[str, str] | None:
    """Return the splits that words such as "train" and "dev" give, or None if those seem to mean something else."""
    splits = _keyword_splits(names)
    split_names = set(splits.values())
    all_have_keywords = len(splits) == len(names)
    few_have_keywords = 2 * len(splits) < len(names)

    if len(split_names) < 2:  # Files that are all "test" are what the user chose to train on.
        return None
    if _look_like_titles(list(splits), few_have_keywords=few_have_keywords):
        return None
    if all_have_keywords:
        return splits

    bare_splits = {split for name, split in splits.items() if _is_bare_keyword(name)}
    if few_have_keywords and len(bare_splits) < 2:  # The keywords are there by chance.
        return None
    held_out = [name for name, split in splits.items() if split != TRAIN]
    without_split = [name for name in names if name not in splits]
    raise UsageError(
        f"in {where}, {listed(held_out, 3)} looks held out, but {listed(without_split, 3)} names no split. Say which "
        "files are held out, with --split NAME=SOURCE, or leave some out with --exclude. --split train=SOURCE trains "
        "on them all."
    )


def _look_like_titles(names: list[str], *, few_have_keywords: bool) -> bool:
    """Return whether names with keywords are those of articles, such as "Night train.txt" and "Turing test.txt".

    The files of real splits have the suffix of a table or an archive, or lie in folders that are named for the splits,
    or have names that differ only in the keyword and in digits.
    """
    if any(stem_and_suffix(name)[1] in TABLES for name in names):
        return False
    if all(_BARE_KEYWORD.search(name.rpartition("/")[0]) for name in names):
        return False
    remainders = {re.sub(r"\d", "", _KEYWORD.sub("", name)) for name in names}
    return len(remainders) > 1 or few_have_keywords


def _keyword_splits(names: list[str]) -> dict[str, str]:
    """Return the split of each name that has a keyword."""
    splits = {}
    for name in names:
        keyword = _find_keyword(name)
        if keyword:
            splits[name] = _SPLIT_OF_KEYWORD[keyword[1].lower()]
    return splits


def _find_keyword(name: str) -> re.Match[str] | None:
    """Find a name's keyword. A folder that is named for a split counts first, then the file, and then any folder."""
    folders, _, file_name = name.rpartition("/")
    split_folder = _BARE_KEYWORD.search(folders)
    return _KEYWORD.search(split_folder[0] if split_folder else file_name) or _KEYWORD.search(folders)


def _is_bare_keyword(name: str) -> bool:
    stem, _ = stem_and_suffix(name)
    return bool(_BARE_KEYWORD.search(stem))
