"""Read one row of a media folder's metadata, with the bytes of the files that it names."""

from typing import Any

import msgspec

from shardmill.format.receipt import Reject
from shardmill.sources.blocks import too_large
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.features import Feature
from shardmill.sources.files import ListedRow, SourceFile
from shardmill.sources.formats.samples import Sample, as_records, is_wanted, reject_sample
from shardmill.sources.media import media_value
from shardmill.storage import Location


def read_listed_row(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield the one record that a listed file stands for."""
    assert content.file.row
    yield from as_records([_read_sample(content, content.file.row, request)], content.url, request)


def rows_without_files(files: list[SourceFile], request: ReadRequest) -> Parsed:
    """Yield the rows that these files carry, with nothing in place of the files' bytes. This reads no file."""
    samples = []
    for number, file in enumerate(files, start=1):
        assert file.row
        columns = _values_of(file.row) | dict.fromkeys(file.row.file_columns)
        features = _features_of(file.row)
        samples.append(Sample(number=number, name=file.name, size=0, columns=columns, features=features))
    return as_records(samples, files[0].url, request)


def _values_of(row: ListedRow) -> dict[str, Any]:
    """Return a row's columns. Those of `row.file_columns` still hold the files' names."""
    return msgspec.msgpack.decode(row.values, type=dict[str, Any])


def _features_of(row: ListedRow) -> dict[str, Feature]:
    return msgspec.json.decode(row.features, type=dict[str, Feature])


def _read_sample(content: SourceBytes, row: ListedRow, request: ReadRequest) -> Sample | Reject:
    sizes = {row.own_name: content.file.size} | {other.name: other.size for other in row.others}
    folder = Location(content.url.removesuffix(row.own_name), content.location.options)
    columns = _values_of(row)
    wanted = [column for column in row.file_columns if is_wanted(column, request)]

    size = len(row.values) + sum(sizes[name] for column in wanted for name in names_in(columns[column]))
    if size > request.record_limit:
        reason = too_large(size, request.record_limit)
        return reject_sample(content.url, number=1, name=row.own_name, size=size, reason=reason)

    def load(cell: str | list[Any] | None) -> Any:
        if cell is None:
            return None
        if isinstance(cell, list):
            return [load(name) for name in cell]
        if cell == row.own_name:
            return media_value(b"".join(content.chunks()), cell)
        return media_value((folder / cell).read_range(0, sizes[cell]), cell)

    columns |= {column: load(columns[column]) for column in wanted}
    return Sample(number=1, name=row.own_name, size=size, columns=columns, features=_features_of(row))


def names_in(cell: str | list[str | None] | None) -> list[str]:
    """Return the files that a cell names."""
    names = cell if isinstance(cell, list) else [cell]
    return [name for name in names if name is not None]
