"""What a reader is asked for, and the batches of records that it yields."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from shardmill.config import ReadOptions
from shardmill.errors import ColumnError, SourceError
from shardmill.format.arrays import Array, from_numpy
from shardmill.format.receipt import Reject
from shardmill.text import format_size, listed, parse_size

SHOWN_CONTENT = 1000
NOT_UTF8 = "not valid UTF-8; if the file has a legacy encoding, pass it with --encoding (such as cp1252)"

Values = Any
"""A column of a batch: an Arrow array, or a Python list where the source has no types."""


@dataclass(frozen=True)
class Wanted:
    name: str
    flag: str
    """The option that asked for it."""
    type: pa.DataType | None = None
    need: Literal["record", "file", "none"] = "file"
    """Whether every record must have it, or just every file with a header or schema."""


@dataclass(frozen=True)
class Request:
    options: ReadOptions
    wanted: tuple[Wanted, ...] | None
    """None asks for every column, as it is."""
    memory: int
    closed: bool = False
    """Whether the wanted columns should be all there are, so that leaving one out would lose data."""
    header_hints: tuple[str, ...] = ()
    """Column names that help to find a header row."""

    @cached_property
    def record_limit(self) -> int:
        return parse_size(self.options.max_record_size)


@dataclass(frozen=True)
class Records:
    """Consecutive records of one file."""

    url: str
    unit: str
    """What the positions count: line, byte, row or record."""
    positions: Array
    sizes: Array
    columns: dict[str, Values]
    surrogates: int = 0

    def __len__(self) -> int:
        return len(self.positions)

    def place(self, row: int) -> str:
        return f"{self.unit} {self.positions[row]}"

    def slice(self, start: int, stop: int) -> "Records":
        columns = {name: values[start:stop] for name, values in self.columns.items()}
        return Records(self.url, self.unit, self.positions[start:stop], self.sizes[start:stop], columns)

    def where(self, mask: Array) -> "Records":
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        columns = {
            name: [values[row] for row in rows] if isinstance(values, list) else values.take(from_numpy(rows))
            for name, values in self.columns.items()
        }
        return replace(self, positions=self.positions[rows], sizes=self.sizes[rows], columns=columns)

    def without(self, reasons: Mapping[int, str]) -> tuple["Records", list[Reject]]:
        """The other records, and a reject for each row that has a reason."""
        if not reasons:
            return self, []
        mask = np.ones(len(self), np.bool_)
        mask[list(reasons)] = False
        rejects = [
            Reject(self.url, self.place(row), reasons[row], int(self.sizes[row]), self._show(row))
            for row in sorted(reasons)
        ]
        return self.where(mask), rejects

    def _show(self, row: int) -> str:
        cells = (f"{name.lstrip(chr(0))}: {_shorten(values[row])}" for name, values in self.columns.items())
        return ", ".join(cells)[:SHOWN_CONTENT]


Batches = Iterator[Records | Reject]


def as_list(values: Values) -> list[Any]:
    if isinstance(values, pa.FixedShapeTensorArray):
        return list(values.to_numpy_ndarray())
    return values if isinstance(values, list) else list(values.to_pylist())


def _shorten(value: Any) -> str:
    if isinstance(value, pa.Scalar):
        try:
            value = value.values[:50].to_pylist() if isinstance(value, pa.ListScalar) else value.as_py()
        except (ValueError, AttributeError, OverflowError):
            value = "?"
    return repr(value[:SHOWN_CONTENT] if isinstance(value, str | bytes | list) else value)


def raw_reject(url: str, place: str, reason: str, content: bytes, size: int | None = None) -> Reject:
    shown = content[:SHOWN_CONTENT].rstrip(b"\r\n").decode(errors="backslashreplace")
    return Reject(url, place, reason, len(content) if size is None else size, shown)


def too_large(size: int, limit: int) -> str:
    return f"{format_size(size)} is over --max-record-size {format_size(limit)}"


def match_name(name: str, names: Iterable[str]) -> str | None:
    """The name itself, or else the only one that equals it but for case and outer spaces."""
    names = list(names)
    if name in names:
        return name
    close = [other for other in names if other.strip().casefold() == name.strip().casefold()]
    return close[0] if len(close) == 1 else None


def match_path(name: str, names: Iterable[str]) -> tuple[str, ...] | None:
    """A top-level column and the nested fields below it. A column with dots in its name comes first."""
    names = list(names)
    if (whole := match_name(name, names)) is not None:
        return (whole,)
    first, *rest = name.split(".")
    top = match_name(first, names)
    return None if top is None else (top, *rest)


def no_column(wanted: Wanted, names: Iterable[str]) -> str:
    """The end of a sentence that starts with a file's name."""
    names = list(names)
    likely = [name for name in names if any(w in name.casefold() for w in (wanted.name.casefold(), "content", "body"))]
    example = listed(likely[:1] or (names if len(names) == 1 else ["NAME"]))
    return f'has no column "{wanted.name}". Its columns: {listed(names)}.\nPass {wanted.flag} {example}.'


def unexpected_columns(extra: Iterable[str]) -> str:
    return f"has columns that the first records lack ({listed(extra)}); list the columns to store with --keep"


def select_columns(url: str, request: Request, names: list[str]) -> dict[str, tuple[str, ...]]:
    """Where each requested column is in a file with a header or a schema."""
    if request.wanted is None:
        paths: dict[str, tuple[str, ...]] = {name: (name,) for name in names}
    else:
        paths = {}
        for wanted in request.wanted:
            if path := match_path(wanted.name, names):
                paths[wanted.name] = path
            elif wanted.need != "none":
                raise ColumnError({url: no_column(wanted, names)})
    used = {path[0] for path in paths.values()}
    if request.closed and (extra := [name for name in names if name not in used]):
        raise SourceError({url: unexpected_columns(extra) + "."})
    if doubled := [name for name in used if names.count(name) > 1]:
        raise SourceError({url: f'has two columns named "{listed(doubled[:1])}". Rename one.'})
    return paths
