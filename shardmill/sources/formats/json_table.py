"""A table in one JSON object: as pandas writes it, or a list of records under one key. It is parsed whole."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from shardmill.common.text import listed
from shardmill.errors import SourceError
from shardmill.options.budget import BYTES_PER_VALUE, PARSED_COPIES
from shardmill.sources.blocks import cut_lines
from shardmill.sources.columns import Parsed, ReadRequest, match_path
from shardmill.sources.content import CHUNK, Dialect, SourceBytes
from shardmill.sources.formats.json_array import UnbalancedError, as_lines
from shardmill.sources.formats.jsonl import parse_blocks

_WRAPPERS = {"data", "records", "rows", "items", "results", "examples", "documents", "instances", "entries", "train"}
Table = tuple[str, Iterable[Any]]  # how it is laid out, and its records


def read_json_table(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    url, limit, chunks = content.url, request.record_limit, content.text(dialect)
    held, is_one_value = _first_value(content, chunks)
    if table := _table(_parse(held), request, url) if is_one_value else None:
        held.clear()
        content.describe(f"JSON, {table[0]}")
        return parse_blocks(cut_lines(_as_json_lines(table[1]), url, "record", 1, limit), request)
    if request.options.format == "json-table":
        raise SourceError({url: "is not one JSON object that holds a table. Check it, or leave out --format."})
    content.describe("JSON" if dialect.otherwise == "json" else "JSON Lines")
    if dialect.otherwise == "json":
        return parse_blocks(cut_lines(as_lines(chain(held, chunks), url), url, "record", 1, limit), request)
    return parse_blocks(cut_lines(chain(held, chunks), url, "line", 1, limit, dialect.newline), request)


def _first_value(content: SourceBytes, chunks: Iterator[bytes]) -> tuple[list[bytes], bool]:
    """The chunks taken, and whether they are all of the file and hold just one value."""
    held: list[bytes] = []
    size = memory = 0

    def holding() -> Iterator[bytes]:
        nonlocal size, memory
        for chunk in chunks:
            size += len(chunk)
            memory += PARSED_COPIES * len(chunk) + BYTES_PER_VALUE * chunk.count(b",")
            if content.budget.has_room(memory):
                held.append(chunk)  # past that it is only measured
            yield chunk

    ended = False
    try:
        for lines in as_lines(holding(), content.url):
            rest = lines if ended else lines.partition(b"\n")[2]
            ended |= b"\n" in lines
            if rest.strip():
                ended = False
                break
    except UnbalancedError:
        ended = False  # the other reader will say what is wrong, record by record
    content.check_fits("a JSON object", size, memory, "save it as JSON Lines")
    return held, ended


def _parse(chunks: list[bytes]) -> Any:
    try:
        return json.loads(b"".join(chunks).decode())
    except (ValueError, RecursionError):
        return None


def _table(value: Any, request: ReadRequest, url: str) -> Table | None:
    """None if the object is one record."""
    if not isinstance(value, dict) or not value:
        return None
    name, is_sure = request.header_hints[0], request.options.format == "json-table"
    names, rows = value.get("columns"), value.get("data")
    if isinstance(names, list) and _all_are(list, rows) and value.keys() <= {"columns", "index", "data"}:
        names = list(map(str, names))
        if len(set(names)) < len(names):
            raise SourceError({url: f"has two columns of one name among {listed(names)}. Rename one."})
        return "as pandas' split", (
            dict(zip(names, row, strict=True)) if len(row) == len(names) else row for row in rows or []
        )

    path, cells = match_path(name, value), list(value.values())
    if _all_are(dict, cells):
        inner = dict.fromkeys(key for cell in cells for key in cell)
        if not (path and len(path) > 1) and (path or _are_numbers(inner)) and not _are_numbers(value):
            return "an object for each column", ({column: value[column].get(key) for column in value} for key in inner)
        if not path and (_are_numbers(value) or match_path(name, inner)):
            return "an object for each record", cells
        if not path and len(cells) > 1 and (is_sure or all(cell.keys() == inner.keys() for cell in cells)):
            cause = f"may have the columns {listed(value, 3)}, or the columns {listed(inner, 3)}."
            raise SourceError({url: f"{cause} Name one with --text-column, or pass --format json to read one record."})

    lists = [key for key in value if value[key] and isinstance(value[key], list) and isinstance(value[key][0], dict)]
    tables = [key for key in lists if is_sure or key.lower() in _WRAPPERS or match_path(name, value[key][0])]
    if tables and not path:
        if others := [
            key
            for key in lists
            if key != tables[0] and (key in tables or value[key][0].keys() == value[tables[0]][0].keys())
        ]:
            raise SourceError(
                {url: f"has records under both {listed([tables[0]])} and {listed(others)}. Save each as a file."}
            )
        return f'the records under "{tables[0]}"', value[tables[0]]
    if (
        _all_are(list, cells)
        and len(set(map(len, cells))) == 1
        and (is_sure or (path and _all_are(str | None, value[path[0]])))
    ):
        return "a list for each column", (dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True))
    return None


def _all_are(kind: Any, values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _are_numbers(keys: Iterable[str]) -> bool:
    return bool(keys) and all(key.removeprefix("-").isdigit() for key in keys)


def _as_json_lines(records: Iterable[Any]) -> Iterator[bytes]:
    """So that the rules for columns, limits and rejects are those of JSON Lines."""
    block = bytearray()
    for record in records:
        block += json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        if len(block) >= CHUNK:
            yield bytes(block)
            block.clear()
    yield bytes(block)
