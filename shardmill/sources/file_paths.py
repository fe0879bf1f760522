"""The column `path`, which --keep path gives the records of any file that has no such column of its own."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from shardmill.options import ReadOptions, comma_separated
from shardmill.records.batch import Records, as_list
from shardmill.sources.columns import match_name
from shardmill.sources.content import HEAD, Dialect, SourceBytes, first_bytes

PATH = "path"
_FORMATS_WITHOUT_HEADER = ("jsonl", "json", "json-table", "webdataset", "listed-row")


def keeps_path(options: ReadOptions) -> bool:
    return any(item.partition(":")[0] == PATH for item in comma_separated(options.keep))


def path_of(content: SourceBytes, dialect: Dialect) -> str | None:
    """Return the value for a file's records, or None if it isn't kept, or if the file's first lines have their own."""
    file = content.file
    if file.path is None or (dialect.format == "jsonl" and _lines_have_path(content, dialect)):
        return None
    if file.path:
        return file.path
    # The source is this very file. A URL's query may hold a signature.
    return file.name.partition("?")[0] if content.location.is_web else file.name


def with_path(records: Records, path: str, file_format: str) -> Records:
    """Add the column, unless the file's header has it. JSON has no header, so there each record decides."""
    name = match_name(PATH, records.columns)
    values: list[Any]
    if name is None:
        values = [path] * len(records)
    elif file_format in _FORMATS_WITHOUT_HEADER:
        values = [path if value is None else value for value in as_list(records.columns[name])]
    else:
        return records
    return replace(records, columns=records.columns | {name or PATH: values})


def _lines_have_path(content: SourceBytes, dialect: Dialect) -> bool:
    for line in first_bytes(content.text(dialect, content.peek()), HEAD - dialect.bom).splitlines():
        with suppress(ValueError, RecursionError):
            if match_name(PATH, msgspec.json.decode(line, type=dict[str, msgspec.Raw])):
                return True
    return False
