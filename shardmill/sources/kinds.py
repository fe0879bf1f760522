"""Which files of a folder or an archive are its data. Their names decide, and a doubtful case is put to the user.

A *table* is a file whose suffix is that of a known format or of an archive. A *companion* is a file of a kind that
often lies beside data, such as a script or a picture.
"""

import re
from collections import Counter
from collections.abc import Iterable

from shardmill.common.text import inert, listed
from shardmill.errors import UsageError
from shardmill.sources.files import ARCHIVES, stem_and_suffix
from shardmill.sources.formats import FORMATS
from shardmill.sources.formats.html import PAGE_SUFFIXES

TABLES = {*(suffix for source_format in FORMATS.values() for suffix in source_format.suffixes), *ARCHIVES}

_NEVER_DATA = re.compile(
    r"""
    (^|/) (\. | _temporary/ | _delta_log/ | __MACOSX/ | __pycache__/)  # Hidden files, and tools' own folders
    | (^|/) (
        (readme|licen[cs]e|copying) (\.(md|txt|rst))?
        | _success | _(common_)?metadata | _(started|committed)_[^/]*  # Spark's and Hadoop's markers
        | thumbs\.db | desktop\.ini | ~\$[^/]*  # What Windows and Office leave
        | (md5|sha\d*|check)sums?(\.txt)? | requirements\.txt | dataset_infos?\.json
        | (?-i: (README|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG|AUTHORS) ([-_.][^/]*)? )  # Only in capitals
    ) $
    | \.(md5|sha\d*|crc)(sums?)?(\.txt)? $  # Another file's checksum
    | _\$folder\$ $  # EMR's marker of a folder
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DESCRIPTION = re.compile(r"(^|/)(config|metadata|manifest|stats|schema|croissant|datapackage)\.json$", re.IGNORECASE)
_PAPERWORK = re.compile(r"(^|/)(readme|licen[cs]e|notice|citation|changelog|makefile|dockerfile)[^/]*$", re.IGNORECASE)
_COMPANION_SUFFIXES = {
    *("py", "ipynb", "sh", "bat", "ps1", "r", "pl", "js", "sql", "yaml", "yml", "toml", "cfg", "ini", "lock", "dvc"),
    *("log", "tmp", "bak", "orig", "sig", "asc", "cff", "bib", "idx", "pdf", "png", "jpg", "jpeg", "gif", "svg"),
}
_COMPANION_ENDINGS = ("~", "nohup.out")
_DOCUMENTATION_SUFFIXES = {"md", "rst", "html"}
_SUFFIXES_OF_PAGES_PARTS = {
    "css",
    "mjs",
    "map",
    "ico",
    "webp",
    "avif",
    "woff",
    "woff2",
    "ttf",
    "otf",
    "eot",
    "download",
}
_MOST_COMPANIONS = 20
"""More companions than this, if they outnumber the data, may be the corpus itself."""


def is_never_data(name: str) -> bool:
    return bool(_NEVER_DATA.search(name))


def is_description(name: str) -> bool:
    """Return whether a file is one such as metadata.json, which describes any other data beside it."""
    return bool(_DESCRIPTION.search(name))


def without_companions(names: list[str]) -> list[str]:
    """Return the names that may be data, or all of them if there are only companions."""
    _, companions = _tables_and_companions({name: stem_and_suffix(name)[1] for name in names})
    return [name for name in names if name not in companions] or names


def choose_data(names: Iterable[str], where: str, given_format: str) -> list[str]:
    """Return the names of the data files, in the order given. Raise `UsageError` if the choice is in doubt.

    `where` is the folder or the archive, for messages. `given_format` is the value of --format.
    """
    candidates = {name: stem_and_suffix(name) for name in names if not is_never_data(name)}
    if given_format == "text":
        return list(candidates)

    tables, companions = _tables_and_companions({name: suffix for name, (_, suffix) in candidates.items()})
    data = [name for name in candidates if name not in companions]
    if not data:  # There are only companions, as in a corpus of code.
        return list(candidates)
    if len(companions) > max(_MOST_COMPANIONS, len(data)):
        raise _mixed_kinds_error(where, data, sorted(companions))
    if tables and len(tables) < len(data) and given_format == "auto":
        raise _mixed_kinds_error(where, sorted(tables), [name for name in data if name not in tables])
    _refuse_copies(where, {name: candidates[name] for name in data})
    return data


def _tables_and_companions(suffixes: dict[str, str]) -> tuple[set[str], set[str]]:
    """Return the names of the tables and those of the companions, given each name's suffix. Some are neither."""
    tables = {name for name, suffix in suffixes.items() if suffix in TABLES}
    companions = {
        name for name, suffix in suffixes.items() if suffix in _COMPANION_SUFFIXES or name.endswith(_COMPANION_ENDINGS)
    }

    if any(suffix in PAGE_SUFFIXES for suffix in suffixes.values()):
        companions |= {name for name, suffix in suffixes.items() if suffix in _SUFFIXES_OF_PAGES_PARTS}

    # A file such as metadata.json describes the data, unless there is no other.
    descriptions = {name for name in tables if is_description(name)}
    has_other_data = len(descriptions) < len(suffixes) - len(companions)
    if has_other_data:
        tables -= descriptions
        companions |= descriptions

    # Documents are companions of tables. Where there are no tables, they may be the corpus.
    if tables:
        others = suffixes.keys() - tables
        companions |= {name for name in others if suffixes[name] in _DOCUMENTATION_SUFFIXES or _PAPERWORK.search(name)}
    return tables, companions


def _mixed_kinds_error(where: str, some: list[str], others: list[str]) -> UsageError:
    other_suffixes = Counter(stem_and_suffix(name)[1] for name in others)
    commonest_suffix, _ = other_suffixes.most_common(1)[0]
    pattern = f"*.{commonest_suffix}*" if commonest_suffix else others[0]
    return UsageError(
        f"{where} holds files of different kinds: {listed(some, 3)}, but also {listed(others, 3)}. Which are the "
        f"data? Leave the rest out, as with --exclude '{inert(pattern)}'. To read all, name each kind as a source of "
        "its own, with a glob, or pass --format."
    )


def _refuse_copies(where: str, stems_and_suffixes: dict[str, tuple[str, str]]) -> None:
    """Raise if a file seems to lie beside what it was unpacked or converted to, as a download often does."""
    folders = {name.rpartition("/")[0] + "/" for name in stems_and_suffixes}
    first_with_content: dict[str, str] = {}
    for name, (stem, suffix) in stems_and_suffixes.items():
        # a.csv and a.parquet may hold the same records. Other files match only but for their compression.
        content = stem if suffix in TABLES else f"{stem}.{suffix}"
        first = first_with_content.setdefault(content, name)
        if first != name:
            raise _copies_error(where, first, name)
        unpacked_folder = f"{stem}/"
        if suffix in ARCHIVES and any(folder.startswith(unpacked_folder) for folder in folders):
            raise _copies_error(where, unpacked_folder, name)


def _copies_error(where: str, first: str, second: str) -> UsageError:
    return UsageError(
        f"{where} holds both {inert(first)} and {inert(second)}, which may be the same records twice. "
        "Leave one out with --exclude. If they differ, name each as a source of its own."
    )
