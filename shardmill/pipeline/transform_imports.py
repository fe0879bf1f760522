"""Keep track of the modules that a transform imports, so that a worker that outlives a build sees later edits."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class _ImportedFile(NamedTuple):
    path: str
    state: object  # its size and times when it was imported


_imported: dict[str, _ImportedFile] = {}  # by the module's name


def is_library_file(path: str) -> bool:
    """Return whether a file belongs to Python or to an installed package, and so is not the user's own."""
    return path.startswith(_LIBRARY_FOLDERS)


def allow_imports_from(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


@contextmanager
def imports_noted() -> Iterator[None]:
    """Take note of the modules that are first imported within the block."""
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            # Asking a lazy module for an attribute that it lacks may import more, so this reads its dict.
            path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(path, str) and path.endswith(".py"):
                _imported[name] = _ImportedFile(path, _state_of(path))


def forget_edited_imports() -> bool:
    """Unload any noted module that has been edited, with all that may hold parts of it. Return whether one was."""
    noted = dict(_imported)
    edited = {name: file for name, file in noted.items() if _state_of(file.path) != file.state}
    for file in edited.values():
        # Python would trust the compiled copy after an edit that kept the size and came within the same second.
        with suppress(OSError):
            os.unlink(importlib.util.cache_from_source(file.path))
    importlib.invalidate_caches()
    if not edited:
        return False
    edited_packages = {_package_of(name) for name in edited}
    for name, file in noted.items():
        if _package_of(name) in edited_packages or not is_library_file(file.path):
            sys.modules.pop(name, None)
            _imported.pop(name, None)
    return True


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _state_of(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
