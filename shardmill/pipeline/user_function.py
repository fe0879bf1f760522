"""The user's batched function: found once by the flow, shipped as source, and run on the workers."""

import hashlib
import importlib.util
import os
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from linecache import cache as source_lines
from pathlib import Path
from typing import Any, cast

import pyarrow as pa

from shardmill.errors import ShardmillError, UsageError
from shardmill.options import FUNCTIONS
from shardmill.pipeline.pickled_function import LIBRARIES, pickle_function

_imported: dict[str, tuple[str, object]] = {}  # the file of each module that a transform imported, and its state then


@dataclass(frozen=True)
class UserFunction:
    path: str
    source: bytes
    function: str
    module: str | None
    root: str  # the folder from which its own imports are found
    version: str
    digest: str | None = None  # set if `source` is a pickled function

    @property
    def sha256(self) -> str:
        return self.digest or hashlib.sha256(self.source).hexdigest()

    def __call__(self, batch: dict[str, list[Any]], where: str) -> dict[str, list[Any]]:
        function = _load(self)
        try:
            with _imports_noted():
                result = function(batch)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise ShardmillError(f"the transform failed on {where}:\n{_own_traceback(error)}") from None
        columns = _as_columns(result)
        if columns is None or len({len(values) for values in columns.values()}) > 1:
            raise ShardmillError(
                f"the transform {self.function} didn't return a dict of lists of one length, on {where}."
            )
        return columns


def find_transform(name: str, version: str) -> UserFunction:
    if given := FUNCTIONS.get(name):
        pickled, digest = pickle_function(given)
        return UserFunction(name, pickled, name.split()[1], None, os.getcwd(), version, digest)
    target, _, function = name.rpartition(":")
    if not target or not function:
        raise UsageError(f"--transform {name} names no function. Write MODULE:FN or FILE.py:FN.")
    if target.endswith(".py"):
        path = Path(target).expanduser().absolute()
        module, root = None, str(path.parent)
    else:
        module, root = target, os.getcwd()
        _allow_imports_from(root)
        try:
            with _imports_noted():
                spec = importlib.util.find_spec(target)
        except (ImportError, ValueError):
            spec = None
        path = Path(spec.origin if spec and spec.origin else target)
    if path.suffix != ".py" or not path.is_file():
        raise UsageError(f"--transform {name}: can't find {target}. Check the name and the working folder.")
    transform = UserFunction(str(path), path.read_bytes(), function, module, root, version)
    _forget_edited_imports()
    _load(transform)
    return transform


@cache
def _load(transform: UserFunction) -> Callable[[dict[str, list[Any]]], Any]:
    """Run the very bytes that were fingerprinted, whatever the file holds by now."""
    _forget_edited_imports()
    _allow_imports_from(transform.root)
    if transform.digest:
        try:
            with _imports_noted():
                return cast(Callable[..., Any], pickle.loads(transform.source))
        except Exception as error:
            raise UsageError(
                f"a worker can't load the transform {transform.function}: {error}. Give it the same packages."
            ) from None
    module = types.ModuleType(f"shardmill_transform_{transform.sha256[:12]}")
    module.__file__, module.__package__ = transform.path, (transform.module or "").rpartition(".")[0]
    sys.modules[module.__name__] = module
    lines = transform.source.decode(errors="replace").splitlines(keepends=True)
    source_lines[transform.path] = (len(transform.source), None, lines, transform.path)
    try:
        with _imports_noted():
            exec(compile(transform.source, transform.path, "exec"), module.__dict__)
    except Exception as error:
        raise UsageError(f"the transform {transform.path} can't be loaded:\n{_own_traceback(error)}") from None
    function: Callable[..., Any] | None = getattr(module, transform.function, None)
    if not callable(function):
        raise UsageError(f"{transform.path} has no function {transform.function}. Check --transform.")
    return function


@contextmanager
def _imports_noted() -> Iterator[None]:
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(path, str) and path.endswith(".py"):
                _imported[name] = (path, _state(path))


def _forget_edited_imports() -> None:
    """A worker may outlive a build. If a helper was edited since, it goes, with all that may hold parts of it."""
    noted = dict(_imported)
    edited = {name: path for name, (path, state) in noted.items() if _state(path) != state}
    for path in edited.values():
        with suppress(OSError):  # Python would trust it after an edit of the same size within the same second
            os.unlink(importlib.util.cache_from_source(path))
    importlib.invalidate_caches()
    if not edited:
        return
    packages = {name.partition(".")[0] for name in edited}
    for name, (path, _) in noted.items():
        if name.partition(".")[0] in packages or not path.startswith(LIBRARIES):
            sys.modules.pop(name, None)
            _imported.pop(name, None)
    _load.cache_clear()


def _state(path: str) -> object:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _as_columns(result: Any) -> dict[str, list[Any]] | None:
    if not isinstance(result, Mapping):
        return None
    columns = {}
    for name, values in result.items():
        if isinstance(values, pa.Array | pa.ChunkedArray):
            values = values.to_pylist()
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            return None
        columns[str(name)] = list(values)
    return columns


def _allow_imports_from(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _own_traceback(error: BaseException) -> str:
    """The traceback without shardmill's frame."""
    below = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, below)).rstrip()
