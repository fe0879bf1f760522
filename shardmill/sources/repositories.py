"""Choose the files of a *repository*: a folder or an archive of source code that is read with --text-unit file.

Each of its text files is one record, a README and a .json file too. Names decide here what is no part of its content,
or may be a secret. `detect` then tells its text files from its binary ones.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress

from shardmill.common.text import MIB
from shardmill.errors import UsageError
from shardmill.format.splits import TRAIN
from shardmill.options import ReadOptions
from shardmill.sources import gitignore
from shardmill.sources.files import stem_and_suffix
from shardmill.sources.kinds import TABLES, is_never_data
from shardmill.sources.media import media_kind
from shardmill.sources.splits import splits_by_name

WHY_PASSED_OVER = "hidden, ignored by git, or named as secrets are"
LARGEST_IGNORE_FILE = MIB

_VERSION_CONTROL = re.compile(r"(^|/)\.(git|hg|svn|gitignore)(/|$)")
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/|__pycache__/)")
_SECRET = re.compile(
    r"""
    \.(env|pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|ovpn|tfvars|tfstate) (\.(bak|backup|local|json))? $
    | (^|/) (id_(rsa|dsa|ecdsa|ed25519)(_sk)? | _netrc | htpasswd | kubeconfig) $
    | (^|/) ([^/]*[-_.])? (secrets?|credentials?|passwords?|api[-_]?keys?) (\.(json|ya?ml|toml|ini|cfg|txt|csv|xml))? $
    | (^|/) client_secret[^/]*\.json $
    """,
    re.IGNORECASE | re.VERBOSE,
)
_BUILD_FILE = re.compile(r"(^|/)(makefile|dockerfile|gemfile|rakefile|jenkinsfile)$", re.IGNORECASE)
_PLAIN_TEXT_SUFFIXES = {"txt", "text", ""}
_DOCUMENT_SUFFIXES = {"md", "rst", "html"}
_LEFTOVER_SUFFIXES = {"log", "tmp", "bak", "out", "pdf"}
_SMALL_TABLE_SUFFIXES = {"json", "csv", "tsv"}  # Projects keep settings and fixtures in these.
_TEXTS_PER_SCRIPT = 10  # With more, the scripts only accompany a corpus.


def reads_whole_files(options: ReadOptions) -> bool:
    """Return whether these options have a folder of code read as a repository."""
    return options.text_unit == "file" and options.format in ("auto", "text")


def is_repository(names: Collection[str]) -> bool:
    """Return whether these files are a project, and not a corpus that a script or a README lies beside."""
    kinds = Counter(_kind_of(name) for name in names if not is_never_data(name))
    if any(map(is_version_control, names)):
        return bool(kinds["code"] or kinds["document"])
    return kinds["code"] > kinds["large table"] and kinds["code"] * _TEXTS_PER_SCRIPT >= kinds["text"]


def is_version_control(name: str) -> bool:
    """Return whether a file belongs to git or its like."""
    return bool(_VERSION_CONTROL.search(name))


def is_ignore_file(name: str) -> bool:
    return posixpath.basename(name) == gitignore.FILE_NAME


def choose_content(names: list[str], ignore_files: Mapping[str, bytes]) -> list[str]:
    """Return the files of a repository that may be published. `ignore_files` has each .gitignore, by its name."""
    git = gitignore.GitIgnore(ignore_files)
    return [name for name in names if not (_HIDDEN.search(name) or _SECRET.search(name) or git.ignores(name))]


def splits_of_content(names: list[str], where: str) -> dict[str, str] | None:
    """Return each file's split, if all lie in top folders such as train/ and test/. A project's test/ is no split."""
    folder_of = {name: name.partition("/")[0] for name in names}
    folders = set(folder_of.values())
    if not any(folder.lower().startswith(TRAIN) for folder in folders) or folders & folder_of.keys():
        return None
    with suppress(UsageError):  # Only some of the folders name a split.
        splits = splits_by_name([f"{folder}/file" for folder in sorted(folders)], where)
        if splits and len(splits) == len(folders):
            return {name: splits[f"{folder}/file"] for name, folder in folder_of.items()}
    return None


def _kind_of(name: str) -> str:
    _, suffix = stem_and_suffix(name)
    if _BUILD_FILE.search(name):
        return "code"
    if suffix in _PLAIN_TEXT_SUFFIXES:
        return "text"
    if suffix in _DOCUMENT_SUFFIXES:
        return "document"
    if suffix in _SMALL_TABLE_SUFFIXES or suffix in _LEFTOVER_SUFFIXES or media_kind(suffix):
        return "other"
    return "large table" if suffix in TABLES else "code"
