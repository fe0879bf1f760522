"""The *keywords* in the names of files and folders, such as "train" and "dev", and the split that each stands for."""

import re

from shardmill.format.splits import TEST, TRAIN, VALIDATION
from shardmill.sources.files import stem_and_suffix

_SPLIT_OF_KEYWORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
_ANY_KEYWORD = "|".join(_SPLIT_OF_KEYWORD)
# A keyword stands between separators or digits, as in "wiki.train.txt" but not in "restrain.txt".
KEYWORD = re.compile(rf"(?<![^-._ =/0-9])({_ANY_KEYWORD})(?![^-._ /0-9])", re.IGNORECASE)
# A folder or a stem is a keyword and nothing else but numbering, as "split=test" and "train-1-of-2" are.
BARE_KEYWORD = re.compile(rf"(^|/|=)({_ANY_KEYWORD})([-._ 0-9]|of)*(/|$)", re.IGNORECASE)


def keyword_splits(names: list[str]) -> dict[str, str]:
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
    split_folder = BARE_KEYWORD.search(folders)
    return KEYWORD.search(split_folder[0] if split_folder else file_name) or KEYWORD.search(folders)


def is_bare_keyword(name: str) -> bool:
    stem, _ = stem_and_suffix(name)
    return bool(BARE_KEYWORD.search(stem))


def split_of_folder(folder: str) -> str | None:
    """Return the split that a folder's path shows beyond doubt, as "data/test" does and "Turing test" doesn't."""
    return keyword_splits([f"{folder}/"]).get(f"{folder}/") if BARE_KEYWORD.search(folder) else None
