"""Read a table that is one JSON object: as pandas writes it, or a list of records under one key.

The object is parsed whole. Its records are then written as JSON Lines and read again, so that the rules for columns,
limits and rejects are those of JSON Lines.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from shardmill.common.text import listed
from shardmill.errors import SourceError
from shardmill.options.budget import BYTES_PER_VALUE, PARSED_COPIES
from shardmill.sources.blocks import FilePosition
from shardmill.sources.columns import Parsed, ReadRequest, match_path
from shardmill.sources.content import CHUNK, Dialect, SourceBytes
from shardmill.sources.formats.json_array import UnbalancedError, as_lines, parse_record_lines
from shardmill.sources.formats.jsonl import parse_blocks
from shardmill.sources.formats.line_cutter import cut_lines

# A list of objects under one of these keys is taken for the records, even if they lack the text column.
_USUAL_KEYS = {"data", "records", "rows", "items", "results", "examples", "documents", "instances", "entries", "train"}


class _Table(NamedTuple):
    description: str  # How it is arranged, for the summary.
    records: Iterable[Any]


def read_json_table(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield the records of a whole file. If it turns out to hold no table, it is read as other JSON is."""
    url = content.url
    is_sure = request.options.format == "json-table"
    chunks = content.text(dialect)
    held, is_one_value = _hold_first_value(content, chunks)
    field = content.file.settings.field if content.file.settings else None
    if field:
        table = _table_in_field(_parse(held) if is_one_value else None, field, url, request.header_hints[0])
    else:
        table = _find_table(_parse(held), url, request.header_hints[0], is_sure) if is_one_value else None
    if table is not None:
        held.clear()
        content.describe(f"JSON, {table.description}")
        return parse_record_lines(_as_json_lines(table.records), url, request)
    if is_sure:
        raise SourceError({url: "is not one JSON object that holds a table. Check it, or leave out --format."})

    whole_file = chain(held, chunks)
    if dialect.fallback_format == "json":
        content.describe("JSON")
        return parse_record_lines(as_lines(whole_file, url), url, request)
    content.describe("JSON Lines")
    blocks = cut_lines(whole_file, FilePosition(url, "line"), request.record_limit, dialect.newline)
    return parse_blocks(blocks, request)


def _hold_first_value(content: SourceBytes, chunks: Iterator[bytes]) -> tuple[list[bytes], bool]:
    """Take chunks until a second value starts. Return them, and whether they are all of the file and just one value."""
    held: list[bytes] = []
    size = 0
    memory = 0

    def holding() -> Iterator[bytes]:
        nonlocal size, memory
        for chunk in chunks:
            size += len(chunk)
            memory += PARSED_COPIES * len(chunk) + BYTES_PER_VALUE * chunk.count(b",")
            # Once there is no room, the rest is only measured, for the error.
            if content.budget.has_room(memory):
                held.append(chunk)
            yield chunk

    try:
        is_one_value = _is_one_line(as_lines(holding(), content.url))
    except UnbalancedError:
        is_one_value = False  # The other reader will say what is wrong, record by record.
    content.check_fits("a JSON object", size=size, memory=memory, remedy="save it as JSON Lines")
    return held, is_one_value


def _is_one_line(chunks: Iterable[bytes]) -> bool:
    """Return whether only white space follows the first line end. This stops taking chunks as soon as it knows."""
    has_ended = False
    for chunk in chunks:
        rest = chunk
        if not has_ended:
            _, line_end, rest = chunk.partition(b"\n")
            has_ended = bool(line_end)
        if rest.strip():
            return False
    return has_ended


def _parse(chunks: list[bytes]) -> Any:
    try:
        return json.loads(b"".join(chunks).decode())
    except (ValueError, RecursionError):
        return None


def _table_in_field(value: Any, field: str, url: str, text_column: str) -> _Table | None:
    """Return the table under the key that a Hub dataset's card names."""
    inner = value.get(field) if isinstance(value, dict) else None
    if not isinstance(inner, list | dict):
        cause = f'has no records under the key "{listed([field])}", where the card of its dataset says that they are.'
        raise SourceError({url: f"{cause} Mend the card, or name the files with a glob."})
    if isinstance(inner, list):
        return _Table(f'with its records under "{listed([field])}"', inner)
    return _find_table(inner, url, text_column, is_sure=True)


def _find_table(value: Any, url: str, text_column: str, is_sure: bool) -> _Table | None:
    """Return the table that a JSON value holds, or None if it is one record. `is_sure` says that it must hold one."""
    if not isinstance(value, dict) or not value:
        return None
    return (
        _as_pandas_split(value, url)
        or _as_nested_objects(value, url, text_column, is_sure)
        or _as_records_under_a_key(value, url, text_column, is_sure)
        or _as_column_lists(value, text_column, is_sure)
    )


def _as_pandas_split(value: dict[str, Any], url: str) -> _Table | None:
    """Read {"columns": ["id", "text"], "index": [0], "data": [[1, "a"]]}."""
    if not value.keys() <= {"columns", "index", "data"}:
        return None
    if not isinstance(value.get("columns"), list) or not _is_list_of(list, value.get("data")):
        return None
    names = [str(name) for name in value["columns"]]
    if len(set(names)) < len(names):
        raise SourceError({url: f"has two columns of one name among {listed(names)}. Rename one."})
    # A row of the wrong length stays a list, and is rejected later.
    records = (dict(zip(names, row, strict=True)) if len(row) == len(names) else row for row in value["data"])
    return _Table("as pandas' split", records)


def _as_nested_objects(value: dict[str, Any], url: str, text_column: str, is_sure: bool) -> _Table | None:
    """Read {"text": {"0": "a", "1": "b"}}, which is by column, or {"0": {"text": "a"}}, which is by record."""
    objects = list(value.values())
    if not _is_list_of(dict, objects):
        return None
    inner_keys = dict.fromkeys(key for inner in objects for key in inner)
    text_path = match_path(text_column, value)

    if text_path:
        # A dotted name, such as meta.body, says that the object is one record with nested fields.
        is_by_column = len(text_path) == 1 and not _are_numbers(value)
    else:
        is_by_column = _are_numbers(inner_keys) and not _are_numbers(value)
    if is_by_column:
        records = ({name: column.get(key) for name, column in value.items()} for key in inner_keys)
        return _Table("an object for each column", records)
    if text_path:
        return None

    if _are_numbers(value) or match_path(text_column, inner_keys):
        return _Table("an object for each record", objects)
    if len(objects) > 1 and (is_sure or all(inner.keys() == inner_keys.keys() for inner in objects)):
        cause = f"may have the columns {listed(value, 3)}, or the columns {listed(inner_keys, 3)}."
        raise SourceError({url: f"{cause} Name one with --text-column, or pass --format json to read one record."})
    return None


def _as_records_under_a_key(value: dict[str, Any], url: str, text_column: str, is_sure: bool) -> _Table | None:
    """Read {"version": 1, "data": [{"text": "a"}]}."""
    if match_path(text_column, value):
        return None
    first_records = {key: items[0] for key, items in value.items() if _starts_with_an_object(items)}
    likely_keys = [
        key
        for key, record in first_records.items()
        if is_sure or key.lower() in _USUAL_KEYS or match_path(text_column, record)
    ]
    if not likely_keys:
        return None
    chosen = likely_keys[0]
    rivals = [
        key
        for key, record in first_records.items()
        if key != chosen and (key in likely_keys or record.keys() == first_records[chosen].keys())
    ]
    if rivals:
        cause = f"has records under both {listed([chosen])} and {listed(rivals)}."
        raise SourceError({url: f"{cause} Save each as a file."})
    return _Table(f'the records under "{chosen}"', value[chosen])


def _as_column_lists(value: dict[str, Any], text_column: str, is_sure: bool) -> _Table | None:
    """Read {"id": [1, 2], "text": ["a", "b"]}."""
    columns = list(value.values())
    if not _is_list_of(list, columns) or len({len(column) for column in columns}) > 1:
        return None
    text_path = match_path(text_column, value)
    has_texts = text_path is not None and _is_list_of(str | None, value[text_path[0]])
    if not (is_sure or has_texts):
        return None
    records = (dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True))
    return _Table("a list for each column", records)


def _is_list_of(kind: Any, values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _starts_with_an_object(items: Any) -> bool:
    return isinstance(items, list) and len(items) > 0 and isinstance(items[0], dict)


def _are_numbers(keys: dict[str, Any]) -> bool:
    return bool(keys) and all(key.removeprefix("-").isdigit() for key in keys)


def _as_json_lines(records: Iterable[Any]) -> Iterator[bytes]:
    chunk = bytearray()
    for record in records:
        # A lone surrogate goes back to being an escape.
        chunk += json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        if len(chunk) >= CHUNK:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
