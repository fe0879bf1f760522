"""The user's batched function: found once by the flow, shipped as source, and run on the workers."""

import hashlib
import importlib.util
import os
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from linecache import cache as source_lines
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardmill.errors import ShardmillError, UsageError


@dataclass(frozen=True)
class UserFunction:
    path: str
    source: bytes
    function: str
    module: str | None
    root: str  # the folder from which its own imports are found

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    def __call__(self, batch: dict[str, list[Any]], where: str) -> dict[str, list[Any]]:
        function = _load(self)
        try:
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


def find_transform(name: str) -> UserFunction:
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
            spec = importlib.util.find_spec(target)
        except (ImportError, ValueError):
            spec = None
        path = Path(spec.origin if spec and spec.origin else target)
    if path.suffix != ".py" or not path.is_file():
        raise UsageError(f"--transform {name}: can't find {target}. Check the name and the working folder.")
    transform = UserFunction(str(path), path.read_bytes(), function, module, root)
    _load(transform)
    return transform


@cache
def _load(transform: UserFunction) -> Callable[[dict[str, list[Any]]], Any]:
    """Run the very bytes that were fingerprinted, whatever the file holds by now."""
    _allow_imports_from(transform.root)
    module = types.ModuleType(f"shardmill_transform_{transform.sha256[:12]}")
    module.__file__, module.__package__ = transform.path, (transform.module or "").rpartition(".")[0]
    sys.modules[module.__name__] = module
    lines = transform.source.decode(errors="replace").splitlines(keepends=True)
    source_lines[transform.path] = (len(transform.source), None, lines, transform.path)
    try:
        exec(compile(transform.source, transform.path, "exec"), module.__dict__)
    except Exception as error:
        raise UsageError(f"the transform {transform.path} can't be loaded:\n{_own_traceback(error)}") from None
    function: Callable[..., Any] | None = getattr(module, transform.function, None)
    if not callable(function):
        raise UsageError(f"{transform.path} has no function {transform.function}. Check --transform.")
    return function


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
