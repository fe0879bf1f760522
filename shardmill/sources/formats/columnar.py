"""What the readers of Parquet and Arrow share: the way from a batch of Arrow arrays to records."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa

from shardmill.errors import ColumnError, SourceError
from shardmill.format.arrays import row_bytes, running_total, without_views
from shardmill.records.batch import OriginFile, Origins, Records
from shardmill.sources.blocks import too_large
from shardmill.sources.columns import ColumnRequest, Parsed, ReadRequest, no_column, select_columns
from shardmill.sources.content import CHUNK, SourceBytes
from shardmill.sources.features import media_and_classes
from shardmill.sources.formats.json_columns import JsonColumn, feature_within, features_of, has_json
from shardmill.sources.formats.row_filter import RowFilter
from shardmill.sources.types import plain_type

# A fault of the store is a StorageError, which is none of these.
_DAMAGE = (pa.ArrowException, OSError, struct.error, IndexError)


@contextmanager
def damage_reported(url: str, format_name: str) -> Iterator[None]:
    """Report any fault in parsing as damage to the file."""
    try:
        yield
    except MemoryError:  # Arrow's is an ArrowException too.
        raise
    except _DAMAGE as error:
        first_line, _, _ = str(error).strip().partition("\n")
        cause = first_line.rstrip(".")
        raise SourceError({url: f"is not valid {format_name}, or is cut off: {cause}. Copy it again."}) from error


class ColumnSelection:
    """The requested columns of a file that has a schema. Making one refuses a file that lacks any that it must have.

    Attributes:
        paths: For each requested name, the file's column and then any fields within that. A path ends at any JSON.
    """

    def __init__(self, content: SourceBytes, request: ReadRequest, schema: pa.Schema) -> None:
        url = content.url
        self._url = url
        self._limit = request.record_limit
        settings = content.file.settings
        self._filter = RowFilter(url, settings.filters) if settings and settings.filters else None
        self.paths: dict[str, tuple[str, ...]] = {}
        self._json_columns: dict[str, JsonColumn] = {}
        self._features = media_and_classes(features_of(schema))
        wanted = {column.name: column for column in request.wanted or ()}
        for name, path in select_columns(url, request, schema.names).items():
            column = wanted.get(name) or ColumnRequest(name, "--keep")
            stored = _find_stored(schema, path)
            if stored is None:
                raise ColumnError({url: no_column(column, _leaf_names(schema))})
            self.paths[name], kind = stored
            if has_json(kind):
                self._json_columns[name] = JsonColumn(
                    kind,
                    reduce(feature_within, self.paths[name], features_of(schema)),
                    fields=path[len(self.paths[name]) :],
                    is_required=column.need == "record",
                    record_limit=self._limit,
                )

    @property
    def needed_paths(self) -> set[tuple[str, ...]]:
        """The columns and fields that each batch must have."""
        filtered_by = self._filter.columns if self._filter else []
        return {*self.paths.values(), *((column,) for column in filtered_by)}

    def records(self, batch: pa.RecordBatch, *, unit: str, first_position: int) -> Parsed:
        """Yield a batch's records about a chunk at a time, and a reject for each that is too large or not UTF-8."""
        columns = {name: _pick(batch, path) for name, path in self.paths.items()}
        sizes = sum(map(row_bytes, columns.values()), start=np.zeros(batch.num_rows, np.int64))
        positions = first_position + np.arange(batch.num_rows)
        file = OriginFile(self._url, unit, has_structs=True, features=self._features)
        records = Records(Origins.in_file(file, positions, sizes), columns)
        if self._filter:
            records = _with_offsets(records)[self._filter.rows(batch)]
            sizes = records.origins.sizes

        # Only a slice is decoded at a time, since a dictionary's values may be many times their stored size.
        bytes_before = running_total(sizes)
        start = 0
        while start < len(records):
            stop = min(int(np.searchsorted(bytes_before, bytes_before[start] + CHUNK)), len(records))
            yield from self._decode(records[start:stop])
            start = stop

    def _decode(self, records: Records) -> Parsed:
        sizes = records.origins.sizes
        oversized = np.flatnonzero(sizes > self._limit).tolist()
        reasons = {row: too_large(int(sizes[row]), self._limit) for row in oversized}
        records, rejects = _with_offsets(records).without(reasons)
        yield from rejects
        records = replace(records, columns={name: _as_plain_type(values) for name, values in records.columns.items()})
        records, rejects = records.without(_rows_not_utf8(records))
        yield from rejects
        for name, json_column in self._json_columns.items():
            values, faults, surrogates = json_column.parse(records.columns[name])
            columns = records.columns | {name: values}
            records = replace(records, columns=columns, surrogates=records.surrogates + surrogates)
            records, rejects = records.without({row: f'"{name}" {fault}' for row, fault in faults.items()})
            yield from rejects
        yield records


def _find_stored(schema: pa.Schema, path: tuple[str, ...]) -> tuple[tuple[str, ...], pa.DataType] | None:
    """Return as much of a path as the schema has, and the type there. Only within JSON may there be more to it."""
    kind = schema.field(path[0]).type
    for depth, name in enumerate(path[1:], 1):
        if isinstance(kind, pa.JsonType):
            return path[:depth], kind
        if not pa.types.is_struct(kind) or kind.get_field_index(name) < 0:
            return None
        kind = kind.field(name).type
    return path, kind


def _leaf_names(schema: pa.Schema | pa.StructType, prefix: str = "") -> list[str]:
    """Return the dotted name of each column and nested field that is not itself a struct."""
    names: list[str] = []
    for field in schema:
        if pa.types.is_struct(field.type):
            names.extend(_leaf_names(field.type, prefix=f"{prefix}{field.name}."))
        else:
            names.append(prefix + field.name)
    return names


def _pick(batch: pa.RecordBatch, path: tuple[str, ...]) -> pa.Array:
    column, *fields = path
    values = batch[column]
    for name in fields:
        # Unlike `field`, `flatten` gives a null wherever the struct itself is null.
        values = values.flatten()[values.type.get_field_index(name)]
    while isinstance(values, pa.ExtensionArray) and not isinstance(values, pa.FixedShapeTensorArray):
        values = values.storage
    return values


def _with_offsets(records: Records) -> Records:
    return replace(records, columns={name: without_views(values) for name, values in records.columns.items()})


def _as_plain_type(values: pa.Array) -> pa.Array:
    """Decode a dictionary, and narrow a large type. Tensors and nested values are left as they are."""
    if isinstance(values, pa.FixedShapeTensorArray) or values.type.num_fields:
        return values
    if values.type in (pa.large_string(), pa.large_binary()):
        # A slice's offsets may not fit the narrow type. Those of a copy start at 0.
        values = pa.concat_arrays([values])
    return values.cast(plain_type(values.type))


def _rows_not_utf8(records: Records) -> dict[int, str]:
    """Return the reason for each row that has invalid text. Neither format's reader checks that."""
    reasons = {}
    for name, values in records.columns.items():
        if _is_valid(values):
            continue
        for row in range(len(values)):
            if not _is_valid(pa.concat_arrays([values[row : row + 1]])):
                reasons[row] = f'column "{name}" is not valid UTF-8'
    return reasons


def _is_valid(values: pa.Array) -> bool:
    try:
        if values.type.num_fields:
            # A slice of a nested array would be checked with all of its children, and a copy has only its own.
            values = pa.concat_arrays([values])
        values.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
