"""The batch of records that readers give and that every stage takes and passes on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, from_numpy, to_python
from shardmill.format.receipt import Reject
from shardmill.format.splits import TRAIN
from shardmill.records.tokens import Tokens

SHOWN_CONTENT = 1000
"""The characters of a record that are stored when it is rejected or dropped."""
_SHOWN_LIST_ITEMS = 50

PAIR = "pair"
"""The name in `Records.others` of a pair's second text, until it is joined to the first."""

NEW_SPLIT = "the new split"
"""The name in `Records.inputs` of the split that --split-by has chosen for each record."""

TRANSFORMED = "transformed batch from "
"""Stored origins have this before their unit, for records that can't be matched to a source's one by one."""

Values = Any
"""A column of a batch: an Arrow array, or a Python list where the source has no types."""
Rows = slice | Array


@dataclass(frozen=True, eq=False)
class OriginFile:
    """The file that records came from."""

    url: str
    unit: str  # what positions in it count: such as line, byte, row or record
    has_structs: bool = False  # whether it is Parquet or Arrow, where a nested value has every key that any row has
    is_transformed: bool = False  # whether a transform made its records from a batch that starts at their position
    features: Mapping[str, Any] = field(default_factory=dict)  # by column; see `sources/features.py`

    @property
    def described_unit(self) -> str:
        return TRANSFORMED + self.unit if self.is_transformed else self.unit


@dataclass(frozen=True)
class Origins:
    """Where each record of a batch was read. Each array has one item for each record."""

    files: Array  # of OriginFile
    positions: Array
    sizes: Array  # in bytes
    numbers: Array  # The positions again, except that where those count bytes, these count lines within the range.
    # In a curated build, these have each record's URL and id, or "". See `pipeline/lookup.py`.
    urls: Array | None = None
    ids: Array | None = None

    @classmethod
    def in_file(cls, file: OriginFile, positions: Array, sizes: Array, numbers: Array | None = None) -> "Origins":
        files = np.full(len(positions), file, object)
        return cls(files, positions, sizes, positions if numbers is None else numbers)

    @classmethod
    def join(cls, origins: Sequence["Origins"]) -> "Origins":
        arrays = {name: [vars(one)[name] for one in origins] for name in vars(origins[0])}
        return cls(
            **{name: np.concatenate(parts) for name, parts in arrays.items() if all(p is not None for p in parts)}
        )

    def __getitem__(self, rows: Rows) -> "Origins":
        return Origins(**{name: array[rows] for name, array in vars(self).items() if array is not None})

    def url(self, row: int) -> str:
        return str(self.files[row].url)

    def place(self, row: int) -> str:
        """Return a record's position as people read it, such as "line 7"."""
        return f"{self.files[row].described_unit} {self.positions[row]}"


@dataclass(frozen=True)
class Records:
    """Some records of one split, column by column. A stage makes a changed copy with `dataclasses.replace`."""

    origins: Origins
    columns: dict[str, Values]
    """The columns as they were read. From the `Types` stage on, these are only the columns to be stored."""
    inputs: dict[str, Values] = field(default_factory=dict)
    """From the `Types` stage on, the columns that stages need. One may be stored too, with another type."""
    tokens: Tokens | None = None
    """From the `Encode` stage on, each record's ids."""
    others: dict[str, Tokens] = field(default_factory=dict)
    """Any second sequence of ids, by the column that will store it, or under PAIR."""
    split: str = TRAIN
    for_validation: Array | None = None
    """Whether --validation-fraction takes each record. It is noted here if the texts that decide it are let go."""
    row_edges: Array | None = None
    """Once packed, the record at which each row starts, and where the last ends. Until then a record is a row."""
    surrogates: int = 0
    """How many lone surrogates the reader replaced."""
    source_format: str = ""
    """The name of the format that the reader found, such as "jsonl"."""
    lent: tuple[str, ...] = ()
    """The columns that a transform is given, but that are stored only if --keep names them."""

    def __len__(self) -> int:
        return len(self.origins.positions)

    def __getitem__(self, rows: Rows) -> "Records":
        """Return a slice of the records, or those that an array numbers."""
        return replace(
            self,
            origins=self.origins[rows],
            columns={name: _take(values, rows) for name, values in self.columns.items()},
            inputs={name: _take(values, rows) for name, values in self.inputs.items()},
            tokens=None if self.tokens is None else self.tokens[rows],
            others={name: tokens[rows] for name, tokens in self.others.items()},
            for_validation=None if self.for_validation is None else self.for_validation[rows],
        )

    @property
    def token_edges(self) -> Array:
        """The running total of the records' tokens, over all of their sequences. It starts with 0."""
        assert self.tokens is not None
        edges = self.tokens.edges
        for other in self.others.values():
            edges = edges + other.edges
        return edges

    def where(self, mask: Array) -> "Records":
        """Return the records for which the mask is true."""
        return self if mask.all() else self[np.flatnonzero(mask)]

    def without(self, reasons: Mapping[int, str]) -> tuple["Records", list[Reject]]:
        """Return the records that have no reason against them, and a reject for each row that has one."""
        if not reasons:
            return self, []
        is_kept = np.ones(len(self), np.bool_)
        is_kept[list(reasons)] = False
        return self.where(is_kept), [self._reject(row, reasons[row]) for row in sorted(reasons)]

    def _reject(self, row: int, reason: str) -> Reject:
        columns = [*self.inputs.items(), *self.columns.items()]
        # Conversations, which stay Python lists, go last, so that they don't crowd out a kept id.
        columns.sort(key=lambda column: isinstance(column[1], list))
        # A column such as `tools` is read for every record, though few have it.
        present = [(name, values[row]) for name, values in columns if values[row] is not None]
        content = ", ".join(f"{name}: {_shortened(value)}" for name, value in present)
        return Reject(
            file=self.origins.url(row),
            position=self.origins.place(row),
            reason=reason,
            size=int(self.origins.sizes[row]),
            content=content[:SHOWN_CONTENT],
            line_in_range=int(self.origins.numbers[row]) if self.origins.files[row].described_unit == "byte" else None,
        )


Batches = Iterator[Records]


def as_list(values: Values) -> list[Any]:
    """Return a column as Python values."""
    if isinstance(values, pa.FixedShapeTensorArray):
        return list(values.to_numpy_ndarray())
    return values if isinstance(values, list) else to_python(values)


def values_at(records: Records, path: tuple[str, ...]) -> Values:
    """Return a column, or a field that is nested in it. A record that lacks the field gives None."""
    top, *fields = path
    values = records.columns[top]
    for name in fields:
        values = [value.get(name) if isinstance(value, dict) else None for value in as_list(values)]
    return values


def _take(values: Values, rows: Rows) -> Values:
    if isinstance(rows, slice):
        return values[rows]
    if isinstance(values, list):
        return [values[row] for row in rows]
    return values.take(from_numpy(rows))


def _shortened(value: Any) -> str:
    """Return the start of a value as text. The value may be the very one that can't be converted or printed."""
    if isinstance(value, pa.Scalar):
        value = _scalar_to_python(value)
    if isinstance(value, str | bytes | list):
        value = value[:SHOWN_CONTENT]
    try:
        return repr(value)
    except RecursionError:
        return "…"


def _scalar_to_python(value: pa.Scalar) -> Any:
    try:
        if isinstance(value, pa.ListScalar):
            return value.values[:_SHOWN_LIST_ITEMS].to_pylist()
        return value.as_py()
    except (ValueError, AttributeError, OverflowError):
        return "?"
