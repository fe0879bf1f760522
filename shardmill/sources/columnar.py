"""What Parquet and Arrow sources share: from Arrow batches to records."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.errors import ColumnError, SourceError
from shardmill.format.arrays import row_bytes, running_total
from shardmill.records.batch import Origins, Records
from shardmill.sources.blocks import too_large
from shardmill.sources.columns import ColumnRequest, Parsed, ReadRequest, no_column, select_columns
from shardmill.sources.content import CHUNK
from shardmill.sources.types import plain_type


@contextmanager
def damage_reported(url: str, format_name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (
        pa.ArrowException,
        OSError,
        struct.error,
        IndexError,
    ) as error:  # storage faults are StorageErrors, and pass through
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise SourceError({url: f"is not valid {format_name}, or is cut off: {cause}. Copy it again."}) from error


def leaf_names(schema: pa.Schema | pa.StructType, prefix: str = "") -> list[str]:
    names: list[str] = []
    for field in schema:
        nested = pa.types.is_struct(field.type)
        names += leaf_names(field.type, f"{prefix}{field.name}.") if nested else [prefix + field.name]
    return names


class Selection:
    """The requested columns of a file with a schema."""

    def __init__(self, url: str, request: ReadRequest, schema: pa.Schema) -> None:
        self._url, self._limit = url, request.record_limit
        self.paths = select_columns(url, request, schema.names)
        wanted = {column.name: column for column in request.wanted or ()}
        for name, path in self.paths.items():
            kind = schema.field(path[0]).type
            for step in path[1:]:
                if not pa.types.is_struct(kind) or kind.get_field_index(step) < 0:
                    raise ColumnError(
                        {url: no_column(wanted.get(name, ColumnRequest(name, "--keep")), leaf_names(schema))}
                    )
                kind = kind.field(step).type

    def records(self, batch: pa.RecordBatch, unit: str, first: int) -> Parsed:
        columns = {name: _pick(batch, path) for name, path in self.paths.items()}
        sizes = sum(map(row_bytes, columns.values()), np.zeros(batch.num_rows, np.int64))
        records = Records(Origins.in_file(self._url, unit, first + np.arange(batch.num_rows), sizes), columns)
        total, start = running_total(sizes), 0
        while start < len(records):
            stop = min(int(np.searchsorted(total, total[start] + CHUNK)), len(records))
            over = np.flatnonzero(sizes[start:stop] > self._limit).tolist()
            part, rejects = records[start:stop].without(
                {r: too_large(int(sizes[start + r]), self._limit) for r in over}
            )
            yield from rejects
            # Only a slice is decoded, since a dictionary's values may be many times their stored size.
            part = replace(part, columns={name: _decoded(values) for name, values in part.columns.items()})
            part, rejects = part.without(_invalid_rows(part))
            yield from rejects
            yield part
            start = stop


def _pick(batch: pa.RecordBatch, path: tuple[str, ...]) -> pa.Array:
    values = batch[path[0]]
    for step in path[1:]:
        values = values.flatten()[values.type.get_field_index(step)]
    while isinstance(values, pa.ExtensionArray) and not isinstance(values, pa.FixedShapeTensorArray):
        values = values.storage
    return values


def _decoded(values: pa.Array) -> pa.Array:
    if isinstance(values, pa.FixedShapeTensorArray) or values.type.num_fields:
        return values
    if values.type in (pa.large_string(), pa.large_binary()):
        values = pa.concat_arrays([values])  # a slice's offsets may not fit the narrow type
    return values.cast(plain_type(values.type))


def _invalid_rows(records: Records) -> dict[int, str]:
    """Neither format's reader checks that strings are UTF-8."""
    reasons: dict[int, str] = {}
    for name, values in records.columns.items():
        if not _is_valid(values):
            rows = (row for row in range(len(values)) if not _is_valid(pa.concat_arrays([values[row : row + 1]])))
            reasons |= dict.fromkeys(rows, f'column "{name}" is not valid UTF-8')
    return reasons


def _is_valid(values: pa.Array) -> bool:
    try:
        # A slice of a nested array would be checked with all of its children.
        (pa.concat_arrays([values]) if values.type.num_fields else values).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
