"""Find the user's own modules that a function imports, so that editing one changes the shards' keys.

A module is the user's *own* if its file lies in a folder of the import path that is not Python's or a package
installer's. Import statements are read, and not run, so those within functions count too.
"""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path

from shardmill.pipeline.transform_imports import is_library_file


def digest_of_own_modules(names: Iterable[str], import_root: str) -> str:
    """Return a hash of the user's own among these modules, and of their own imports in turn. It is "" for none."""
    folders = [Path(folder).absolute() for folder in (*sys.path, import_root)]
    own_folders = [folder for folder in folders if not is_library_file(str(folder))]
    digests = []
    seen = set()
    unread = list(names)
    while unread:
        name = unread.pop()
        if not name or name in seen or name.partition(".")[0] == "shardmill":
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        unread.append(parent)  # Importing a module runs its packages too.
        file = _file_of(name, own_folders)
        if file:
            source = file.read_bytes()
            digests.append(f"{name} {hashlib.sha256(source).hexdigest()}")
            unread += imported_names(source, package=name if file.name == "__init__.py" else parent)
    return hashlib.sha256("\n".join(sorted(digests)).encode()).hexdigest() if digests else ""


def imported_names(source: bytes, package: str) -> Iterator[str]:
    """Yield the full name of all that a file imports. Some of those, as in `from a import b`, may be no modules."""
    try:
        statements = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # Importing the file will say so.
        return
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            with suppress(ImportError):  # A relative import that leaves the package finds nothing.
                module = resolve_name("." * statement.level + (statement.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in statement.names)


def _file_of(name: str, folders: list[Path]) -> Path | None:
    for folder in folders:
        path = folder.joinpath(*name.split("."))
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file():
                return file
    return None
