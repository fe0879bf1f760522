"""The catalog of Parquet files that shardmill didn't write. They have no index, so each one's footer is read."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import KIB, listed
from shardmill.common.threads import map_ahead
from shardmill.errors import DatasetError, UsageError
from shardmill.format.arrays import Array, is_list, running_total
from shardmill.format.columns import INPUT_IDS
from shardmill.format.tensors import describe_tensor, tensor_of_type
from shardmill.reader.io.catalog import Catalog, ParquetFile
from shardmill.storage import Location
from shardmill.storage.patterns import expand

# Most footers come with the first request, for this many bytes at the end of the file.
_TAIL_BYTES = 64 * KIB
# A Parquet file ends with the length of its metadata, in four bytes, and then with four magic bytes.
_TRAILER_BYTES = 8
_MAGIC = b"PAR1"
# Writers leave such files beside their data.
_HIDDEN_PREFIXES = (".", "_")
_OTHER_SUFFIXES = (".md", ".json", ".txt", ".crc", "_$folder$")
# A decoded value of any other physical type takes at least four bytes.
_VALUE_BYTES = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8, "INT96": 8}


class _Listed(NamedTuple):
    location: Location
    size: int


class _Survey(NamedTuple):
    """What one file's footer says."""

    file: ParquetFile
    schema: pa.Schema
    groups: Array  # It has a row for each row group, with its rows, tokens and decoded bytes.


def catalog_of_parquet(
    patterns: Sequence[Location], shapes: Mapping[str, tuple[Any, Sequence[int]]], pad_id: int
) -> Catalog:
    """Return the catalog of the files that some paths or globs match.

    `shapes` has the dtype and shape of each column that holds a tensor as bytes or lists.
    """
    found = [file for pattern in patterns for file in _list_files(pattern)]
    files: list[ParquetFile] = []
    groups_by_file = []
    schema = pa.schema([])
    for survey in map_ahead(_survey, found):
        if files and not survey.schema.equals(schema):
            raise DatasetError(
                f"{survey.file.location} has other columns or types than {files[0].location}. "
                "Leave it out, or bring them to one schema with shardmill build --no-tokenize."
            )
        schema = survey.schema
        files.append(survey.file)
        groups_by_file.append(survey.groups)

    root = patterns[0]
    tensors = {field.name: tensor for field in schema if (tensor := tensor_of_type(field.type))}
    for name, (dtype, shape) in shapes.items():
        if name not in schema.names:
            raise UsageError(f'{root} has no column "{name}". Its columns: {listed(schema.names)}.')
        tensors[name] = describe_tensor(name, dtype, shape)

    content = "".join(f"{file.size}:{file.footer_sha256}" for file in files)
    rows, tokens, sizes = np.concatenate(groups_by_file).T
    return Catalog(
        root=root,
        split="train",
        manifest=None,
        digest=hashlib.sha256(content.encode()).hexdigest(),
        columns=schema.names,
        tensors=tensors,
        pad_id=pad_id,
        files=files,
        first_groups=running_total(np.array([len(groups) for groups in groups_by_file])),
        rows=rows,
        tokens=tokens,
        sizes=sizes,
    )


def _list_files(pattern: Location) -> list[_Listed]:
    folder, entries, _ = expand(pattern)
    names = [name for name in sorted(entries) if _may_be_data(name)]
    if not names:
        raise UsageError(f"{pattern} matches no Parquet file. Check the path.")
    # The name is empty if the pattern is itself a file.
    return [_Listed(folder / name if name else folder, entries[name].size) for name in names]


def _may_be_data(path: str) -> bool:
    is_hidden = any(name.startswith(_HIDDEN_PREFIXES) for name in path.split("/"))
    return not is_hidden and not path.lower().endswith(_OTHER_SUFFIXES)


def _survey(listed_file: _Listed) -> _Survey:
    location, size = listed_file
    tail = location.read_range(max(size - _TAIL_BYTES, 0), size)
    footer_size = int.from_bytes(tail[-_TRAILER_BYTES : -len(_MAGIC)], "little") + _TRAILER_BYTES
    try:
        if not tail.endswith(_MAGIC) or footer_size > size:
            raise OSError("it has no footer")
        footer = tail[-footer_size:] if footer_size <= len(tail) else location.read_range(size - footer_size, size)
        parquet = pq.ParquetFile(pa.BufferReader(footer))
        schema = parquet.schema_arrow
    except (pa.ArrowException, OSError) as error:
        raise DatasetError(
            f"{location} is not Parquet, or is cut off: {error}. Copy it again, or leave it out."
        ) from error
    file = ParquetFile(location, size, footer_size, footer_sha256=hashlib.sha256(footer).hexdigest())
    return _Survey(file, schema, groups=_measure_groups(parquet, schema))


def _measure_groups(parquet: pq.ParquetFile, schema: pa.Schema) -> Array:
    # Parquet stores a nested column as several leaves. These are the names of the columns that the leaves belong to.
    leaves = [path[0] for path in parquet.reader.column_paths]
    has_tokens = INPUT_IDS in leaves and is_list(schema.field(INPUT_IDS).type)
    measures = np.zeros((parquet.num_row_groups, 3), np.int64)
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        chunks = [group.column(leaf) for leaf in range(len(leaves))]
        tokens = _count_tokens(chunks[leaves.index(INPUT_IDS)]) if has_tokens else 0
        measures[number] = (group.num_rows, tokens, sum(map(_decoded_size, chunks)))
    return measures


def _count_tokens(ids: pq.ColumnChunkMetaData) -> int:
    # An empty list takes up a value too, which the statistics count as a null.
    nulls = ids.statistics.null_count if ids.statistics else None
    return int(ids.num_values - (nulls or 0))


def _decoded_size(chunk: pq.ColumnChunkMetaData) -> int:
    # A footer gives the size before compression but after encoding, which for numbers may be far less.
    value_bytes = _VALUE_BYTES.get(chunk.physical_type, 4)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * value_bytes))
