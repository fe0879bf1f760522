"""Put our part into a README.md, and leave all that a user has written there as it is.

Our part is the config `default` in the YAML at its top, and one section between two comments. The first comment has a
hash of the section, which shows whether anyone has edited it.
"""

import hashlib
import re
from typing import Any

import yaml

README = "README.md"

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(?P<yaml>.*?)^---[ \t]*(\n|\Z)", re.DOTALL | re.MULTILINE)
_SECTION = re.compile(
    r"^<!-- shardmill (?P<hash>[0-9a-f]{12}):[^\n]*-->\n(?P<text>.*?)^<!-- end of shardmill's section -->$\n?",
    re.DOTALL | re.MULTILINE,
)
_CONFIG = "default"
_ITEM = "    - "  # This is how the YAML library starts the line of a data file.
_LONG_LIST = re.compile(rf"(?:^{_ITEM}data/[\w./-]+\.parquet\n){{1000,}}+", re.MULTILINE)


class BadFrontMatter(Exception):
    """The YAML at the top of a README can't be added to. The message says why."""


class _LongLists:
    """Keeps long lists of data files away from the YAML library, which needs a kilobyte for each line.

    Folding puts one marker in the place of such a list. Equal lists get equal markers.
    """

    def __init__(self) -> None:
        self._folded: dict[str, str] = {}  # the lines of each list, by its marker

    def fold(self, paths: list[str]) -> list[str]:
        lines = "".join(f"{_ITEM}{path}\n" for path in paths)
        return [self._marker_for(lines)] if _LONG_LIST.fullmatch(lines) else paths

    def fold_within(self, text: str) -> str:
        return _LONG_LIST.sub(lambda found: f"{_ITEM}{self._marker_for(found[0])}\n", text)

    def unfold(self, text: str) -> str:
        for marker, lines in self._folded.items():
            # It may have been written again with another indent.
            for item in set(re.findall(rf"(?m)^( *- ){marker}$", text)):
                text = text.replace(f"\n{item}{marker}\n", "\n" + lines.replace(_ITEM, item))
        return text

    def _marker_for(self, lines: str) -> str:
        marker = f"files-{hashlib.sha256(lines.encode()).hexdigest()}"
        self._folded[marker] = lines
        return marker


def with_our_part(readme: str, files_by_split: dict[str, list[str]], text: str) -> str:
    """Return a README with these files as its default config, and this text as our section."""
    line_end = "\r\n" if "\r\n" in readme else "\n"
    readme = readme.replace("\r\n", "\n")
    found = _FRONT_MATTER.match(readme)
    front_matter, body = (found["yaml"], readme[found.end() :]) if found else ("", f"\n{readme}")
    long_lists = _LongLists()
    data_files = [{"split": split, "path": long_lists.fold(paths)} for split, paths in files_by_split.items()]
    ours = {"config_name": _CONFIG, "data_files": data_files}
    front_matter = long_lists.unfold(_with_config(long_lists.fold_within(front_matter), ours))
    return f"---\n{front_matter}---\n{_with_section(body, text)}".replace("\n", line_end)


def _with_config(front_matter: str, ours: dict[str, Any]) -> str:
    """Write the key `configs` anew, and leave the other lines, with their comments."""
    try:
        fields = yaml.load(front_matter, _LOADER) or {}
        tree: Any = yaml.compose(front_matter, _LOADER)
    except yaml.YAMLError as error:
        raise BadFrontMatter(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(fields, dict) or (fields and tree.flow_style):
        raise BadFrontMatter("it must have one key on each line")
    given = fields.get("configs")
    theirs = [one for one in (given if isinstance(given, list) else []) if isinstance(one, dict)]
    others = [config for config in theirs if config.get("config_name") != _CONFIG]
    if given == [ours, *others]:
        return front_matter
    lines = front_matter.split("\n")[:-1]
    start = end = len(lines)
    for key, value in tree.value if fields else ():
        if key.value == "configs":
            start = key.start_mark.line
            end = value.end_mark.line + (value.end_mark.column > 0)
    while end > start and lines[end - 1].lstrip().startswith("#"):  # These comments belong to the next key.
        end -= 1
    configs = yaml.dump({"configs": [ours, *others]}, Dumper=_DUMPER, sort_keys=False, allow_unicode=True)
    return "\n".join([*lines[:start], *configs.splitlines(), *lines[end:]]) + "\n"


def _with_section(body: str, text: str) -> str:
    notice = "each build writes this section anew. Your own words can go above or below it."
    section = f"<!-- shardmill {_hash(text)}: {notice} -->\n\n{text}\n\n<!-- end of shardmill's section -->\n"
    found = _SECTION.search(body)
    if found is None:
        return f"{body.rstrip()}\n\n{section}" if body.strip() else f"\n{section}"
    if found["hash"] == _hash(text):  # It is current, even if it has been edited.
        return body
    # A section that was edited becomes the user's own words, and the new one follows it.
    is_edited = found["hash"] != _hash(found["text"])
    kept = found["text"].strip() + "\n\n" if is_edited else ""
    return body[: found.start()] + kept + section + body[found.end() :]


def _hash(text: str) -> str:
    """Editors change white space unasked, so that doesn't count."""
    return hashlib.sha256("".join(text.split()).encode()).hexdigest()[:12]
