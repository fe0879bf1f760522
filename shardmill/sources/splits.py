"""Splits that files' names show, by the conventions of the Hugging Face Hub."""

import re

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.sources.files import stem_and_suffix
from shardmill.sources.kinds import TABLES

_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ANY = "|".join(_KEYWORDS)
_KEYWORD = re.compile(rf"(?<![^-._ =/0-9])({_ANY})(?![^-._ /0-9])", re.IGNORECASE)
_NOTHING_ELSE = re.compile(rf"(^|/|=)({_ANY})([-._ 0-9]|of)*(/|$)", re.IGNORECASE)
_SHARDED = re.compile(r"(?:data/)?(\w[\w.]*)-\d{5}-of-\d{5}[^/]*")


def splits_by_name(names: list[str], where: str, *, hub: bool = False) -> dict[str, str] | None:
    """Each file's split, or None if the names show no splits. On the Hub, a file in no split is left out."""
    sharded = {name: found[1] for name in names if (found := _SHARDED.fullmatch(name))}
    kinds = set(sharded.values())
    is_named_so = any(kind.startswith("train") for kind in kinds) or (hub and kinds & _KEYWORDS.keys())
    if is_named_so and (hub or (len(kinds) > 1 and len(sharded) == len(names))):
        return sharded

    named = {name: _KEYWORDS[word[1].lower()] for name in names if (word := _keyword(name))}
    splits, all_named = set(named.values()), len(named) == len(names)
    if not splits - {"train"} or (len(splits) == 1 and not (hub and all_named)):
        return None
    if all(stem_and_suffix(name)[1] not in TABLES for name in named):
        # Articles have such words in their titles. Files of splits differ in nothing else.
        rests = {re.sub(r"\d", "", _KEYWORD.sub("", name)) for name in named}
        in_folders = all(_NOTHING_ELSE.search(name.rpartition("/")[0]) for name in named)
        if not in_folders and (len(rests) > 1 or 2 * len(named) < len(names)):
            return None
    if all_named or (hub and "train" in splits):
        return named
    if len({split for name, split in named.items() if _is_plainly_named(name)}) < 2 and 2 * len(named) < len(names):
        return None
    held_out, rest = [name for name in named if named[name] != "train"], [name for name in names if name not in named]
    raise UsageError(
        f"in {where}, {listed(held_out, 3)} looks held out, but {listed(rest, 3)} names no split. Say which files are "
        "held out, with --split NAME=SOURCE, or leave some out with --exclude. --split train=SOURCE trains on them all."
    )


def may_be_held_out(names: list[str]) -> list[str]:
    """Of names that show no splits: those that are nothing but a held-out split's, or any if all name some split."""
    named = {name: _KEYWORDS[word[1].lower()] for name in names if (word := _keyword(name))}
    return [n for n, split in named.items() if split != "train" and (len(named) == len(names) or _is_plainly_named(n))]


def _keyword(name: str) -> re.Match[str] | None:
    """A folder that is named for a split counts first, then the file's own name, then any folder's."""
    folder, _, base = name.rpartition("/")
    plain = _NOTHING_ELSE.search(folder)
    return _KEYWORD.search(plain[0] if plain else base) or _KEYWORD.search(folder)


def _is_plainly_named(name: str) -> bool:
    return bool(_NOTHING_ELSE.search(stem_and_suffix(name)[0]))
