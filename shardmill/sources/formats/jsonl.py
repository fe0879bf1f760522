"""Read JSON Lines.

Arrow parses a whole block when that is sure to give what Python's `json` would. Any other block is parsed line by line,
so that a bad record costs only itself.
"""

import codecs
import json
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from shardmill.common.text import MIB, listed
from shardmill.format.arrays import one_array, to_numpy
from shardmill.format.receipt import Reject
from shardmill.options import comma_separated
from shardmill.options.budget import BYTES_PER_VALUE
from shardmill.records.batch import Records
from shardmill.sources.blocks import CR, Block
from shardmill.sources.columns import ColumnRequest, Parsed, ReadRequest, match_path, unexpected_columns
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.formats.line_cutter import read_lines

CASE_BIT = 32  # A bracket differs from a brace only in lacking this bit, so one comparison can find both.

# This leaves values unparsed, so that those which aren't wanted cost no time or memory.
_TOP_LEVEL_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
SURROGATE = re.compile("[\ud800-\udfff]")
ABSENT = object()

_TYPES_FOR_ARROW = (pa.string(), pa.int64(), pa.float64(), pa.bool_())
_LARGEST_BLOCK_FOR_ARROW = 4 * MIB
_SHALLOW = 500  # A line with fewer brackets than this can't nest too deeply for Python.
_EXACT_IN_A_FLOAT = 2**53
# As Python objects, a record's values may take this many times --max-record-size.
MOST_GROWTH = 10


class _BadRecord(Exception):
    """A line is to be rejected. The message is the reason."""


class _MissingField(_BadRecord):
    def __init__(self, reason: str, column: str) -> None:
        super().__init__(reason)
        self.column = column


class _NotUtf8(_BadRecord):
    pass


def read_jsonl(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield the records whose lines start in [start, end)."""
    return parse_blocks(read_lines(content, dialect, start, end, request.record_limit), request)


def parse_blocks(blocks: Iterable[Block | Reject], request: ReadRequest) -> Parsed:
    """Yield the records in blocks of JSON Lines, and a reject for each bad one. Blank lines are passed over."""
    line_parser = _LineParser(request)
    may_use_arrow = bool(request.wanted) and all(column.type in _TYPES_FOR_ARROW for column in request.wanted or ())
    for item in blocks:
        if isinstance(item, Reject):
            yield item
            continue
        block = item.without_empty_lines()
        if len(block) == 0:
            continue
        if may_use_arrow and (records := _parse_with_arrow(block, request)):
            yield records
        else:
            yield from line_parser.parse_block(block)


def _parse_with_arrow(block: Block, request: ReadRequest) -> Records | None:
    """Parse a whole block, or return None if the result may not be what Python would give."""
    if len(block.data) > _LARGEST_BLOCK_FOR_ARROW or not _has_one_shallow_object_per_line(block):
        return None
    wanted = request.wanted or ()
    try:
        # The first record shows how the wanted names are spelled.
        first_record = _TOP_LEVEL_FIELDS.decode(block.data[: block.edges[1]])
        field_names = {}
        for column in wanted:
            field_name, *nested = match_path(column.name, first_record) or (column.name,)
            if nested:
                return None
            field_names[column.name] = field_name
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.data) + 1)
        parsing = pyarrow.json.ParseOptions(
            explicit_schema=pa.schema({field_names[column.name]: column.type for column in wanted}),
            unexpected_field_behavior="error" if request.closed else "ignore",
        )
        table = pyarrow.json.read_json(pa.BufferReader(block.data), reading, parsing)
        table.validate(full=not _arrow_refuses_bad_text())
    except (msgspec.DecodeError, pa.ArrowException, UnicodeError):
        return None
    essential = [table[field_names[column.name]] for column in wanted if not column.is_for_lookup]
    if table.num_rows != len(block) or any(map(_is_doubtful, essential)):
        return None
    return block.records({name: one_array(table[field_name]) for name, field_name in field_names.items()})


def _is_doubtful(column: pa.ChunkedArray) -> bool:
    """Return whether Python may have read other values than Arrow did."""
    # Arrow gives null for a missing field too, and that may be an error, or be spelled in another way.
    if column.null_count:
        return True
    # It rounds a long integer to a float without a word.
    return column.type == pa.float64() and bool((abs(to_numpy(one_array(column))) >= _EXACT_IN_A_FLOAT).any())


def _has_one_shallow_object_per_line(block: Block) -> bool:
    """Return whether each line is shallow, and starts and ends with a brace.

    Arrow ignores line ends. But no valid value holds a closing brace, white space and an opening one. So if Arrow then
    finds as many rows as there are lines, each row is one line.
    """
    view = block.view
    firsts = block.edges[:-1]
    lasts = block.edges[1:] - 2  # This is the byte before each line feed.
    has_trailing_space = (view[lasts] == CR) | (view[lasts] == ord(" "))
    lasts[has_trailing_space] -= 1
    if (view[firsts] != ord("{")).any() or (view[lasts] != ord("}")).any():
        return False
    opens = (view | CASE_BIT) == ord("{")
    opens_beyond_first_of_each_line = np.count_nonzero(opens) - len(block)
    if opens_beyond_first_of_each_line < _SHALLOW:
        return True
    opens_by_line = np.diff(np.searchsorted(np.flatnonzero(opens), block.edges))
    return bool(opens_by_line.max() < _SHALLOW)


@cache
def _arrow_refuses_bad_text() -> bool:
    """Return whether Arrow checks UTF-8 as it parses. Newer releases do, ten times as fast as `validate` afterwards."""
    for bad_text in (b"\xff", b"\xed\xa0\x80", rb"\ud800", rb"\udc00"):
        record = pa.BufferReader(b'{"a": "%b"}' % bad_text)
        try:
            pyarrow.json.read_json(record, pyarrow.json.ReadOptions(use_threads=False))
        except pa.ArrowInvalid:
            continue
        return False
    return True


class _LineParser:
    """A parser of one line at a time, into Python values. It uses msgspec, and `json` for what msgspec refuses."""

    def __init__(self, request: ReadRequest) -> None:
        self._request = request
        self._names_for_lists = comma_separated(request.options.columns)
        self._surrogates = 0  # The lone surrogates that were replaced in the current block.
        self._paths_among = lru_cache(1)(self._match_paths)  # Neighbouring records mostly have the same fields.

    def parse_block(self, block: Block) -> Parsed:
        self._surrogates = 0
        rows = []
        records = []
        for row, line in enumerate(block.items()):
            if line.isspace():
                continue
            try:
                # Files that were joined end to end may have a BOM on any line.
                records.append(self._parse_line(line.removeprefix(codecs.BOM_UTF8)))
                rows.append(row)
            except _NotUtf8:
                yield block.reject_not_utf8(row)
            except _MissingField as error:
                yield block.reject_missing_field(row, str(error), error.column)
            except _BadRecord as error:
                yield block.reject(row, str(error))
        if rows:
            names = dict.fromkeys(name for record in records for name in record)
            columns = {name: [record.get(name) for record in records] for name in names}
            yield block.records(columns, rows, self._surrogates)

    def _parse_line(self, line: bytes) -> dict[str, Any]:
        try:
            try:
                return self._select(_TOP_LEVEL_FIELDS.decode(line))
            except msgspec.DecodeError:
                return self._parse_leniently(line)
        except UnicodeDecodeError:
            raise _NotUtf8 from None
        except RecursionError:
            raise _BadRecord("nested too deeply") from None
        except json.JSONDecodeError as error:
            raise _BadRecord(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}") from None
        except ValueError as error:
            raise _BadRecord(f"not valid JSON: {error}") from None

    def _parse_leniently(self, line: bytes) -> dict[str, Any]:
        """Parse a line with `json`, which also takes NaN, lone surrogates and values that are not objects."""
        self._check_fits(line)
        value = json.loads(line.decode().rstrip("\r\n"))
        names = self._names_for_lists
        if names and isinstance(value, list) and len(value) == len(names):
            value = dict(zip(names, value, strict=True))
        if self._request.values_only:  # Names don't matter then, so any value can be a record.
            value = {"": value}
        if isinstance(value, list):
            raise _BadRecord(f"not a JSON object; if it is a row, name its {len(value)} values with --columns")
        if not isinstance(value, dict):
            raise _BadRecord("not a JSON object")
        record: dict[str, Any] = self._without_surrogates(self._select(value))
        return record

    def _select(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the requested columns of a record, parsed."""
        request = self._request
        if request.wanted is None:
            return {name: self._parsed(value) for name, value in fields.items()}
        record = {}
        used = set()
        for column, path in self._paths_among(tuple(fields)):
            value = ABSENT
            if path:
                used.add(path[0])
                value = self._parsed_for(column, fields[path[0]])
                for name in path[1:]:
                    value = nested_field(value, name)
            if value is ABSENT and column.need == "record":
                reason = f'no field "{column.name}" among {listed(fields) or "none"}; see {column.flag}'
                raise _MissingField(reason, column.name)
            record[column.name] = None if value is ABSENT else value
        if request.closed and len(used) < len(fields):  # A closed request allows no field but the wanted ones.
            raise _BadRecord(unexpected_columns(name for name in fields if name not in used))
        return record

    def _match_paths(self, names: tuple[str, ...]) -> list[tuple[ColumnRequest, tuple[str, ...] | None]]:
        """Return each wanted column, with its path in a record whose fields have these names."""
        return [(column, match_path(column.name, names)) for column in self._request.wanted or ()]

    def _parsed_for(self, column: ColumnRequest, value: Any) -> Any:
        try:
            return self._parsed(value)
        except (UnicodeDecodeError, msgspec.DecodeError, RecursionError, _BadRecord):
            if column.is_for_lookup:
                return None
            raise

    def _parsed(self, value: Any) -> Any:
        if not isinstance(value, msgspec.Raw):
            return value
        if len(value) > MIB and memoryview(value)[0] != ord('"'):
            self._check_fits(bytes(value))
        return msgspec.json.decode(value)

    def _check_fits(self, text: bytes) -> None:
        """Refuse millions of tiny values, which take far more memory as objects than as text."""
        if len(text) > MIB and text.count(b",") * BYTES_PER_VALUE > MOST_GROWTH * self._request.record_limit:
            raise _BadRecord("holds too many values for --max-record-size")

    def _without_surrogates(self, value: Any) -> Any:
        """Return a value with U+FFFD for each lone surrogate, which UTF-8 can't hold, and count those."""
        if isinstance(value, str):
            mended, count = SURROGATE.subn("\ufffd", value)
            self._surrogates += count
            return mended
        if isinstance(value, list):
            return [self._without_surrogates(item) for item in value]
        if isinstance(value, dict):
            return {self._without_surrogates(name): self._without_surrogates(item) for name, item in value.items()}
        return value


def nested_field(value: Any, name: str) -> Any:
    """Return a field of an object. A null or empty value stands for its own fields, and any other value has none."""
    if isinstance(value, dict):
        return value.get(name, ABSENT)
    return ABSENT if value else value
