"""Find the splits that names show in a plain folder or an archive. The words are the Hub's, applied with more caution.

This only gives each file a split's name. Whether a split is trained on is decided in `format/splits.py`.
"""

import re

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.splits import TRAIN
from shardmill.sources.files import ARCHIVES, stem_and_suffix
from shardmill.sources.kinds import TABLES
from shardmill.sources.split_keywords import BARE_KEYWORD, KEYWORD, is_bare_keyword, keyword_splits

# The Hub's own files are named as "data/train_sft-00000-of-00003.parquet" is. The split may have any name.
_NUMBERED_FILE = re.compile(r"(?:data/)?(?P<split>\w[\w.]*)-\d{5}-of-\d{5}[^/]*")


def splits_by_name(names: list[str], where: str) -> dict[str, str] | None:
    """Return each file's split, or None if the names show no splits. Raise `UsageError` if only some show one.

    `where` is the folder or the archive, for messages.
    """
    return _splits_of_numbered_files(names) or _splits_by_keyword(names, where)


def may_be_held_out(names: list[str]) -> list[str]:
    """Return the files that look held out and deserve a warning, where `splits_by_name` took their names for titles.

    If every name has a keyword, those are the ones whose keyword means validation or test. Otherwise the keyword must
    also be bare: "test.txt" counts, and "Turing test.txt" doesn't.
    """
    splits = keyword_splits(names)
    held_out = [name for name, split in splits.items() if split != TRAIN]
    if len(splits) == len(names):
        return held_out
    return [name for name in held_out if is_bare_keyword(name)]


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
    splits = keyword_splits(names)
    split_names = set(splits.values())
    all_have_keywords = len(splits) == len(names)
    few_have_keywords = 2 * len(splits) < len(names)
    held_out = [name for name, split in splits.items() if split != TRAIN]
    without_split = [name for name in names if name not in splits]

    plainly_held_out = [name for name in held_out if is_bare_keyword(name)]  # "test.txt", but not "Turing test.txt"
    may_be_titles = _look_like_titles(plainly_held_out, few_have_keywords=few_have_keywords)
    if plainly_held_out and without_split and not may_be_titles:
        raise _unclear_splits(where, plainly_held_out, without_split)
    if len(split_names) < 2:  # Files that are all "test" are what the user chose to train on.
        return None
    if _look_like_titles(list(splits), few_have_keywords=few_have_keywords):
        return None
    if all_have_keywords:
        return splits

    if few_have_keywords:  # The keywords are there by chance.
        return None
    raise _unclear_splits(where, held_out, without_split)


def _unclear_splits(where: str, held_out: list[str], without_split: list[str]) -> UsageError:
    if stem_and_suffix(where)[1] in ARCHIVES:  # --split can't name what lies within one file.
        remedy = "Put the word train in the names of those to train on, or unpack it and pass --split NAME=FILE"
    else:
        name, split = next(iter(keyword_splits(held_out).items()))
        remedy = f"Say which files are held out, as with --split {split}={where}/{name}"
    return UsageError(
        f"in {where}, {listed(held_out, 3)} looks held out, but {listed(without_split, 3)} names no split. {remedy}. "
        f"Or leave some out with --exclude, or train on them all with --split train={where}."
    )


def _look_like_titles(names: list[str], *, few_have_keywords: bool) -> bool:
    """Return whether names with keywords are those of articles, such as "Night train.txt" and "Turing test.txt".

    The files of real splits have the suffix of a table or an archive, or lie in folders that are named for the splits,
    or have names that differ only in the keyword and in digits.
    """
    if any(stem_and_suffix(name)[1] in TABLES for name in names):
        return False
    if all(BARE_KEYWORD.search(name.rpartition("/")[0]) for name in names):
        return False
    remainders = {re.sub(r"\d", "", KEYWORD.sub("", name)) for name in names}
    return len(remainders) > 1 or few_have_keywords
