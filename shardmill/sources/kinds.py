"""Which files of a folder or an archive are its data. Their names decide, and a doubtful case is put to the user."""

import re
from collections import Counter
from collections.abc import Iterable

from shardmill.common.text import inert, listed
from shardmill.errors import UsageError
from shardmill.sources.files import ARCHIVES, stem_and_suffix
from shardmill.sources.formats import FORMATS

_NEVER_DATA = re.compile(
    r"(^|/)(\.|_temporary/|_delta_log/|__MACOSX/|__pycache__/)"
    r"|(^|/)((readme|licen[cs]e|copying)(\.(md|txt|rst))?|_success|_(common_)?metadata|_(started|committed)_[^/]*"
    r"|thumbs\.db|desktop\.ini|~\$[^/]*|(md5|sha\d*|check)sums?(\.txt)?|requirements\.txt|dataset_infos?\.json"
    r"|(?-i:(README|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG|AUTHORS)([-_.][^/]*)?))$"
    r"|\.(md5|sha\d*|crc)(sums?)?(\.txt)?$|_\$folder\$$",
    re.IGNORECASE,
)
_DESCRIPTION = re.compile(r"(^|/)(config|metadata|manifest|stats|schema|croissant|datapackage)\.json$", re.IGNORECASE)
_PAPERWORK = re.compile(r"(^|/)(readme|licen[cs]e|notice|citation|changelog|makefile|dockerfile)[^/]*$", re.IGNORECASE)
TABLES = {*(suffix for found in FORMATS.values() for suffix in found.suffixes), *ARCHIVES}
_COMPANIONS = {
    *("py", "ipynb", "sh", "bat", "ps1", "r", "pl", "js", "sql", "yaml", "yml", "toml", "cfg", "ini", "lock", "dvc"),
    *("log", "tmp", "bak", "orig", "sig", "asc", "cff", "bib", "idx", "pdf", "png", "jpg", "jpeg", "gif", "svg"),
}
_DOCUMENTATION = {"md", "rst", "html"}
_MOST_COMPANIONS = 20
"""More than this, if they outnumber the data, may be the corpus itself."""


def is_never_data(name: str) -> bool:
    return bool(_NEVER_DATA.search(name))


def choose_data(names: Iterable[str], where: str, given_format: str) -> list[str]:
    """The data files, in the order given."""
    parts = {name: stem_and_suffix(name) for name in names if not is_never_data(name)}
    if given_format == "text":
        return list(parts)
    tables = {name for name, (_, suffix) in parts.items() if suffix in TABLES}
    companions = {
        name for name, (_, suffix) in parts.items() if suffix in _COMPANIONS or name.endswith(("~", "nohup.out"))
    }
    descriptions = {name for name in tables if _DESCRIPTION.search(name)}
    if len(descriptions) < len(parts) - len(companions):
        tables, companions = tables - descriptions, companions | descriptions
    if tables:
        others = parts.keys() - tables
        companions |= {name for name in others if parts[name][1] in _DOCUMENTATION or _PAPERWORK.search(name)}
    data = [name for name in parts if name not in companions]
    if not data:  # a corpus of code, say
        return list(parts)
    if len(companions) > max(_MOST_COMPANIONS, len(data)):
        raise _mixed(where, data, sorted(companions))
    if tables and len(tables) < len(data) and given_format == "auto":
        raise _mixed(where, sorted(tables), [name for name in data if name not in tables])
    _refuse_copies(where, {name: parts[name] for name in data})
    return data


def _mixed(where: str, some: list[str], others: list[str]) -> UsageError:
    suffix = Counter(stem_and_suffix(name)[1] for name in others).most_common(1)[0][0]
    pattern = f"*.{suffix}*" if suffix else others[0]
    return UsageError(
        f"{where} holds files of different kinds: {listed(some, 3)}, but also {listed(others, 3)}. Which are the "
        f"data? Leave the rest out, as with --exclude '{inert(pattern)}'. To read all, name each kind as a source of "
        "its own, with a glob, or pass --format."
    )


def _refuse_copies(where: str, parts: dict[str, tuple[str, str]]) -> None:
    """A download is often kept beside what it was unpacked or converted to."""
    seen: dict[str, str] = {}
    folders = {name.rpartition("/")[0] + "/" for name in parts}
    for name, (stem, suffix) in parts.items():
        other = seen.setdefault(stem if suffix in TABLES else f"{stem}.{suffix}", name)
        if suffix in ARCHIVES and other == name:
            other = next((f"{stem}/" for folder in folders if folder.startswith(f"{stem}/")), name)
        if other != name:
            raise UsageError(
                f"{where} holds both {inert(other)} and {inert(name)}, which may be the same records twice. "
                "Leave one out with --exclude. If they differ, name each as a source of its own."
            )
