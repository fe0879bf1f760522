"""The batch of records that every stage takes and gives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, from_numpy, to_python
from shardmill.format.receipt import Reject
from shardmill.records.tokens import Tokens

SHOWN_CONTENT = 1000
PAIR = "pair"  # the second text of a pair, until it is joined to the first

Values = Any  # a column of a batch: an Arrow array, or a Python list where the source has no types
Rows = slice | Array


@dataclass(frozen=True, eq=False)
class OriginFile:
    url: str
    unit: str  # what positions in it count: line, byte, row or record


@dataclass(frozen=True)
class Origins:
    """Each record's OriginFile, its position there, and its size in bytes."""

    files: Array
    positions: Array
    sizes: Array
    numbers: Array  # The positions again, but where those count bytes, the line within the shard's range.

    @classmethod
    def in_file(cls, url: str, unit: str, positions: Array, sizes: Array, numbers: Array | None = None) -> "Origins":
        files = np.full(len(positions), OriginFile(url, unit), object)
        return cls(files, positions, sizes, positions if numbers is None else numbers)

    @classmethod
    def join(cls, parts: Sequence["Origins"]) -> "Origins":
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, rows: Rows) -> "Origins":
        return Origins(self.files[rows], self.positions[rows], self.sizes[rows], self.numbers[rows])

    def url(self, row: int) -> str:
        return str(self.files[row].url)

    def place(self, row: int) -> str:
        return f"{self.files[row].unit} {self.positions[row]}"


@dataclass(frozen=True)
class Records:
    origins: Origins
    columns: dict[str, Values]  # As they were read. From the types stage on, only those to be stored.
    inputs: dict[str, Values] = field(default_factory=dict)
    """From the types stage on, the columns that stages need. One may be stored too, with another type."""
    tokens: Tokens | None = None
    others: dict[str, Tokens] = field(default_factory=dict)  # a record's second sequence: by its column, or PAIR
    split: str = "train"
    row_edges: Array | None = None
    """Once packed, the record at which each row starts, and where the last ends. Until then a record is a row."""
    surrogates: int = 0  # lone surrogates that the reader replaced

    def __len__(self) -> int:
        return len(self.origins.positions)

    def __getitem__(self, rows: Rows) -> "Records":
        """A slice of the records, or those that an array numbers."""
        return replace(
            self,
            origins=self.origins[rows],
            columns={name: _take(values, rows) for name, values in self.columns.items()},
            inputs={name: _take(values, rows) for name, values in self.inputs.items()},
            tokens=None if self.tokens is None else self.tokens[rows],
            others={name: tokens[rows] for name, tokens in self.others.items()},
        )

    @property
    def token_edges(self) -> Array:
        """The running total of all of the records' tokens."""
        assert self.tokens is not None
        return sum((tokens.edges for tokens in self.others.values()), self.tokens.edges)

    def where(self, mask: Array) -> "Records":
        return self if mask.all() else self[np.flatnonzero(mask)]

    def without(self, reasons: Mapping[int, str]) -> tuple["Records", list[Reject]]:
        """The other records, and a reject for each row that has a reason."""
        if not reasons:
            return self, []
        mask = np.ones(len(self), np.bool_)
        mask[list(reasons)] = False
        return self.where(mask), [self._reject(row, reasons[row]) for row in sorted(reasons)]

    def _reject(self, row: int, reason: str) -> Reject:
        # Conversations, which stay Python lists, go last, so that they don't crowd out a kept id.
        columns = sorted([*self.inputs.items(), *self.columns.items()], key=lambda item: isinstance(item[1], list))
        cells = (f"{name}: {_shorten(values[row])}" for name, values in columns)
        origins, content = self.origins, ", ".join(cells)[:SHOWN_CONTENT]
        return Reject(origins.url(row), origins.place(row), reason, int(origins.sizes[row]), content)


Batches = Iterator[Records]


def _take(values: Values, rows: Rows) -> Values:
    if isinstance(rows, slice):
        return values[rows]
    return [values[row] for row in rows] if isinstance(values, list) else values.take(from_numpy(rows))


def as_list(values: Values) -> list[Any]:
    if isinstance(values, pa.FixedShapeTensorArray):
        return list(values.to_numpy_ndarray())
    return values if isinstance(values, list) else to_python(values)


def _shorten(value: Any) -> str:
    if isinstance(value, pa.Scalar):
        try:
            value = value.values[:50].to_pylist() if isinstance(value, pa.ListScalar) else value.as_py()
        except (ValueError, AttributeError, OverflowError):
            value = "?"
    try:
        return repr(value[:SHOWN_CONTENT] if isinstance(value, str | bytes | list) else value)
    except RecursionError:
        return "…"
