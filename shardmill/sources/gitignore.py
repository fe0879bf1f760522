"""Say which files git ignores, from the content of a repository's .gitignore files."""

import glob
import re
from collections.abc import Mapping
from typing import NamedTuple

FILE_NAME = ".gitignore"

_TRAILING_SPACES = re.compile(r"(?<!\\) +$")
_ESCAPED_CHARACTER = re.compile(r"\\(.)")
_STARS = re.compile(r"\*+")


class _Rule(NamedTuple):
    pattern: re.Pattern[str]  # It matches a path from the folder of its .gitignore.
    is_for_folders: bool
    ignores: bool  # Otherwise it takes back what an earlier rule ignored.


class GitIgnore:
    """The rules of a repository. `files` has the content of each .gitignore, by its path."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._rules = {path.removesuffix(FILE_NAME): _parse(content) for path, content in files.items()}
        self._ignored_folders = {"": False}

    def ignores(self, path: str, *, is_folder: bool = False) -> bool:
        folder = _folder_above(path)
        if folder not in self._ignored_folders:
            self._ignored_folders[folder] = self.ignores(folder.removesuffix("/"), is_folder=True)
        if self._ignored_folders[folder]:
            return True
        # The last rule that matches decides, and those of a deeper folder come later.
        while True:
            for rule in reversed(self._rules.get(folder, [])):
                if (is_folder or not rule.is_for_folders) and rule.pattern.match(path.removeprefix(folder)):
                    return rule.ignores
            if not folder:
                return False
            folder = _folder_above(folder.removesuffix("/"))


def _folder_above(path: str) -> str:
    """Return the start of a path, up to and with its last slash."""
    above, slash, _ = path.rpartition("/")
    return above + slash


def _parse(content: bytes) -> list[_Rule]:
    rules = []
    for line in content.decode("utf-8-sig", errors="replace").splitlines():
        text = _TRAILING_SPACES.sub("", line).removeprefix("!")
        if text.strip("/") and not line.startswith("#"):
            pattern = _compile(text.removesuffix("/"))
            rules.append(_Rule(pattern=pattern, is_for_folders=text.endswith("/"), ignores=not line.startswith("!")))
    return rules


def _compile(text: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    from_folder = text.removeprefix("/") if "/" in text else f"**/{text}"  # A bare name matches at any depth.
    segments = [segment if segment == "**" else _STARS.sub("*", segment) for segment in from_folder.split("/")]
    as_glob = _ESCAPED_CHARACTER.sub(lambda found: glob.escape(found[1]), "/".join(segments).replace("[^", "[!"))
    return re.compile(glob_translate(as_glob))
