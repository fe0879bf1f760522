"""The user's batched function: found once by the flow, shipped as source, and run on the workers."""

import hashlib
import importlib.util
import os
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from linecache import cache as source_lines
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError, UsageError
from shardmill.sources.records import Records, Values, Wanted, match_name, match_path, no_column, unexpected_columns


@dataclass(frozen=True)
class Transform:
    path: str
    source: bytes
    function: str
    module: str | None
    root: str
    """The folder from which its own imports are found."""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    def apply(self, records: Records) -> Records:
        """As with `datasets.map`, a result with as many rows as the input keeps the input's other columns."""
        where = f"{records.url}, {records.place(0)} to {records.positions[-1]}"
        batch = {name: list(values) for name, values in records.columns.items()}
        function = load(self)
        try:
            result = function(batch)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise ShardmillError(f"the transform failed on {where}:\n{_own_traceback(error)}") from None
        columns = _as_columns(result)
        lengths = {len(values) for values in (columns or {}).values()}
        if columns is None or len(lengths) > 1:
            raise ShardmillError(
                f"the transform {self.function} didn't return a dict of lists of one length, on {where}."
            )
        rows = lengths.pop() if lengths else 0
        if rows == len(records):
            return Records(records.url, records.unit, records.positions, records.sizes, records.columns | columns)
        unit = f"transformed batch from {records.unit}"
        sizes = np.full(rows, records.sizes.sum() // max(rows, 1))
        return Records(records.url, unit, np.full(rows, records.positions[0]), sizes, columns)


def find_transform(name: str) -> Transform:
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
    transform = Transform(str(path), path.read_bytes(), function, module, root)
    load(transform)
    return transform


@cache
def load(transform: Transform) -> Callable[[dict[str, list[Any]]], Any]:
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


def pick_columns(records: Records, wanted: tuple[Wanted, ...], closed: bool = False) -> Records:
    """The wanted columns of a transform's result."""
    columns, names = {}, list(records.columns)
    where = f"the transform's result for {records.url}, {records.place(0)},"
    for column in wanted:
        path = match_path(column.name, names)
        if path is None and column.need != "none":
            raise UsageError(f"{where} {no_column(column, names)}")
        if path:
            values = records.columns[path[0]]
            for step in path[1:]:
                values = [value.get(step) if isinstance(value, dict) else None for value in values]
            columns[column.name] = values
    if closed and (extra := [name for name in names if match_name(name, columns) is None]):
        raise UsageError(f"{where} {unexpected_columns(extra)}.")
    return replace(records, columns=columns)


def _as_columns(result: Any) -> dict[str, Values] | None:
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
