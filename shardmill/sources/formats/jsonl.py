"""JSON Lines. Arrow parses a block when that is sure to give what Python's `json` would."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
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
from shardmill.sources.blocks import Block, read_lines
from shardmill.sources.columns import Parsed, ReadRequest, match_path, unexpected_columns
from shardmill.sources.content import Dialect, SourceBytes

NO_FIELD = "no field"
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_SURROGATE = re.compile("[\ud800-\udfff]")
_ARROW_TYPES = (pa.string(), pa.int64(), pa.float64(), pa.bool_())
_SHALLOW = 500  # a line with fewer brackets than this can't nest too deeply for Python
_ABSENT = object()


class _BadRecord(Exception):
    pass


class _MissingField(_BadRecord):
    def __init__(self, reason: str, column: str) -> None:
        super().__init__(reason)
        self.column = column


class _NotUtf8(_BadRecord):
    pass


def read_jsonl(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    return parse_blocks(read_lines(content, dialect, start, end, request.record_limit), request)


def parse_blocks(blocks: Iterable[Block | Reject], request: ReadRequest) -> Parsed:
    parser = _Parser(request)
    for block in blocks:
        if isinstance(block, Reject):
            yield block
        elif len(block := block.without_empty_lines()):
            if records := parser.parse_at_once(block):
                yield records
            else:
                yield from parser.parse_each(block)


class _Parser:
    def __init__(self, request: ReadRequest) -> None:
        self._request = request
        self._wanted = request.wanted or ()
        self._flat = bool(self._wanted) and all(w.type in _ARROW_TYPES for w in self._wanted)
        self._names = comma_separated(request.options.columns)
        self._surrogates = 0

    def parse_at_once(self, block: Block) -> Records | None:
        if not self._flat or len(block.data) > 4 * MIB or not _is_plain(block):
            return None
        try:
            names = _FIELDS.decode(block.data[: block.edges[1]])
            paths = [match_path(wanted.name, names) or (wanted.name,) for wanted in self._wanted]
            if any(len(path) > 1 for path in paths):
                return None
            table = pyarrow.json.read_json(
                pa.BufferReader(block.data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.data) + 1),
                pyarrow.json.ParseOptions(
                    explicit_schema=pa.schema({p[0]: w.type for p, w in zip(paths, self._wanted, strict=True)}),
                    unexpected_field_behavior="error" if self._request.closed else "ignore",
                ),
            )
            table.validate(full=not _arrow_refuses_bad_text())
        except (msgspec.DecodeError, pa.ArrowException, UnicodeError):
            return None
        # Arrow gives null for a missing field too, and that may be an error or spelled another way.
        if table.num_rows != len(block) or any(column.null_count for column in table.columns):
            return None
        # It rounds a long integer to a float without a word.
        if any(c.type == pa.float64() and (abs(to_numpy(one_array(c))) >= 2**53).any() for c in table.columns):
            return None
        return block.records({w.name: one_array(table[p[0]]) for p, w in zip(paths, self._wanted, strict=True)})

    def parse_each(self, block: Block) -> Parsed:
        rows, found, self._surrogates = [], [], 0
        for row, line in enumerate(block.items()):
            if line.isspace():
                continue
            try:
                found.append(self._parse(line.removeprefix(b"\xef\xbb\xbf")))
                rows.append(row)
            except _NotUtf8:
                yield block.reject_not_utf8(row)
            except _MissingField as error:
                yield block.reject_missing_field(row, str(error), error.column)
            except _BadRecord as error:
                yield block.reject(row, str(error))
        if rows:
            names = dict.fromkeys(name for record in found for name in record)
            columns = {name: [record.get(name) for record in found] for name in names}
            yield block.records(columns, rows, self._surrogates)

    def _parse(self, line: bytes) -> dict[str, Any]:
        try:
            try:
                # Values stay unparsed until they are wanted, so the others cost no time or memory.
                return self._select(_FIELDS.decode(line))
            except msgspec.DecodeError:  # also for NaN and lone surrogates, which Python's json takes
                self._check_fits(line)
                fields = json.loads(line.decode().rstrip("\r\n"))
                if isinstance(fields, list) and len(fields) == len(self._names) > 0:
                    fields = dict(zip(self._names, fields, strict=True))
                if self._request.values_only:
                    fields = {"": fields}
                if not isinstance(fields, dict):
                    hint = (
                        f"; if it is a row, name its {len(fields)} values with --columns"
                        if isinstance(fields, list)
                        else ""
                    )
                    raise _BadRecord(f"not a JSON object{hint}") from None
                return {self._mend(name): self._mend(value) for name, value in self._select(fields).items()}
        except UnicodeDecodeError:
            raise _NotUtf8 from None
        except RecursionError:
            raise _BadRecord("nested too deeply") from None
        except json.JSONDecodeError as error:
            raise _BadRecord(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}") from None
        except ValueError as error:
            raise _BadRecord(f"not valid JSON: {error}") from None

    def _select(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self._request.wanted is None:
            return {name: self._decode(value) for name, value in fields.items()}
        record, used = {}, set()
        for wanted in self._wanted:
            path = (wanted.name,) if wanted.name in fields else match_path(wanted.name, fields)
            value = _ABSENT
            if path:
                used.add(path[0])
                value = self._decode(fields[path[0]])
                for name in path[1:]:
                    value = value.get(name, _ABSENT) if isinstance(value, dict) else value and _ABSENT
            if value is _ABSENT and wanted.need == "record":
                reason = f'{NO_FIELD} "{wanted.name}" among {listed(fields) or "none"}; see {wanted.flag}'
                raise _MissingField(reason, wanted.name)
            record[wanted.name] = None if value is _ABSENT else value
        if self._request.closed and len(used) < len(fields):
            raise _BadRecord(unexpected_columns(name for name in fields if name not in used))
        return record

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, msgspec.Raw):
            return value
        if len(value) > MIB and memoryview(value)[0] != ord('"'):
            self._check_fits(bytes(value))
        return msgspec.json.decode(value)

    def _check_fits(self, text: bytes) -> None:
        """Millions of tiny values take far more memory as objects than as text."""
        if len(text) > MIB and text.count(b",") * BYTES_PER_VALUE > 10 * self._request.record_limit:
            raise _BadRecord("holds too many values for --max-record-size")

    def _mend(self, value: Any) -> Any:
        if isinstance(value, str):
            value, count = _SURROGATE.subn("\ufffd", value)
            self._surrogates += count
        elif isinstance(value, list):
            value = [self._mend(item) for item in value]
        elif isinstance(value, dict):
            value = {self._mend(name): self._mend(item) for name, item in value.items()}
        return value


@cache
def _arrow_refuses_bad_text() -> bool:
    """Newer releases check UTF-8 as they parse, ten times as fast as `validate` does afterwards."""
    for text in (b"\xff", b"\xed\xa0\x80", rb"\ud800", rb"\udc00"):
        with suppress(pa.ArrowInvalid):
            pyarrow.json.read_json(pa.BufferReader(b'{"a": "%b"}' % text), pyarrow.json.ReadOptions(use_threads=False))
            return False
    return True


def _is_plain(block: Block) -> bool:
    """Whether each line is shallow, and starts and ends with a brace.

    Arrow ignores line ends. But no valid value holds a closing brace, white space and an opening one, so
    with as many rows as lines, each row is then one line.
    """
    view, edges = block.view, block.edges
    last = edges[1:] - 2
    last -= (view[last] == 13) | (view[last] == 32)
    if not ((view[edges[:-1]] == ord("{")).all() and (view[last] == ord("}")).all()):
        return False
    brackets = (view | 32) == ord("{")  # "[" differs from "{" in that one bit
    if np.count_nonzero(brackets) - len(block) < _SHALLOW:
        return True
    return bool(np.diff(np.searchsorted(np.flatnonzero(brackets), edges)).max() < _SHALLOW)
