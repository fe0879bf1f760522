"""Read CSV and TSV. Every cell is text. Arrow parses regular blocks, and Python's `csv` parses the others."""

import codecs
import csv
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from shardmill.common.text import plural
from shardmill.errors import ColumnError, SourceError
from shardmill.format.arrays import one_array
from shardmill.format.receipt import Reject
from shardmill.records.batch import Records
from shardmill.sources.blocks import Block, Blocks, FilePosition, PositionUnit, cut_every_byte
from shardmill.sources.columns import Parsed, ReadRequest, no_column, select_columns
from shardmill.sources.content import Dialect, Header, SourceBytes, skip_bytes
from shardmill.sources.formats.csv_cutter import CsvCutter
from shardmill.sources.formats.csv_scan import CsvSyntax

_NO_FIELD_SIZE_LIMIT = 2**31 - 1


def read_csv(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield the records from `start` to `end`. Within the file, those must be cuts that `find_cuts` gave."""
    header = dialect.header
    assert header is not None
    quoted = not request.options.no_quotes
    parser = _Parser(
        header, _find_columns(content.url, header, request), quoted=quoted, takes_any_row=request.values_only
    )
    for item in _blocks(content, dialect, request, start=start, end=end, unit="byte" if start else "line"):
        if isinstance(item, Reject):
            yield item
            continue
        block = item.without_empty_lines()
        if len(block) == 0:
            continue
        if quoted and not content.warning:
            content.warning = _warning_of_rows_in_a_cell(block, header)
        if records := parser.parse_at_once(block):
            yield records
        else:
            yield from parser.parse_each(block)


def find_cuts(content: SourceBytes, dialect: Dialect, request: ReadRequest, offsets: Sequence[int]) -> list[int]:
    """Return, for each of some rising offsets, where the first record at or after it starts.

    This reads the whole file, because the bytes near an offset can't tell whether it is within quotes.
    """
    request = request.for_file(content.file)
    size = content.file.size
    cuts = [0] * offsets.count(0)  # The first range has the header too.
    try:
        for block in _blocks(content, dialect, request, start=0, end=size, unit="byte"):
            if isinstance(block, Reject):
                continue
            while len(cuts) < len(offsets) and offsets[len(cuts)] <= block.positions[-1]:
                row = np.searchsorted(block.positions, offsets[len(cuts)])
                cuts.append(int(block.positions[row]))
    except SourceError:
        # Read in this way it fails again, but names the line rather than the byte.
        for _ in _blocks(content, dialect, request, start=0, end=size, unit="line"):
            pass
        raise
    return cuts + [size] * (len(offsets) - len(cuts))


def _find_columns(url: str, header: Header, request: ReadRequest) -> dict[str, int]:
    """Return the number of the cell that holds each requested column."""
    try:
        paths = select_columns(url, request, list(header.names))
    except ColumnError as error:
        hint = "" if request.options.columns else " If its first row is a record, name the columns with --columns A,B."
        raise ColumnError({file: cause + hint for file, cause in error.causes.items()}) from None
    for wanted in request.wanted or ():
        is_nested_field = len(paths.get(wanted.name, ())) > 1
        if is_nested_field:
            raise ColumnError({url: no_column(wanted, header.names)})
    numbers = {name: number for number, name in enumerate(header.names)}
    return {name: numbers[column] for name, (column,) in paths.items()}


def _blocks(
    content: SourceBytes, dialect: Dialect, request: ReadRequest, *, start: int, end: int, unit: PositionUnit
) -> Blocks:
    header = dialect.header
    assert header is not None
    chunks = content.chunks(start, end)
    content.lines.passed = 0
    position = FilePosition(content.url, unit, start if unit == "byte" else 1, content.lines)
    if start == 0:
        chunks = skip_bytes(content.text(dialect, chunks), header.size)
        position.advance(size=dialect.bom + header.size, lines=header.lines)
    syntax = CsvSyntax(delimiter=header.delimiter.encode(), quoted=not request.options.no_quotes, spaced=header.spaced)
    cutter = CsvCutter(syntax, position, newline=dialect.newline, limit=request.record_limit)
    return cut_every_byte(chunks, content.url, cutter.blocks)


def _warning_of_rows_in_a_cell(block: Block, header: Header) -> str | None:
    """Look for two stray quotes that have made one valid cell of the rows between them.

    A line within a record looks like a row if it starts with a number, or in a TSV file if it has a tab.
    """
    if len(header.names) < 2 or b'"' not in block.data:
        return None
    if header.delimiter == "\t":
        like_a_row = rb"\n[^\t\n]*\t"
    else:
        like_a_row = rb"\n\d+" + re.escape(header.delimiter.encode()) + rb"[^\d ]"
    line_starts = np.array([match.start() + 1 for match in re.finditer(like_a_row, block.data)], np.int64)
    within_records = line_starts[~np.isin(line_starts, block.edges)]
    rows = np.searchsorted(block.edges, within_records) - 1
    rows_with_several = rows[1:][rows[1:] == rows[:-1]]
    if len(rows_with_several) == 0:
        return None
    return (
        f"{block.url}, {block.place(rows_with_several[0])}, has a quoted cell that holds what look like further rows. "
        "If quotes are ordinary text in this file, pass --no-quotes."
    )


class _Parser:
    """The parser of one file's blocks. `columns` has the number of the cell that holds each requested column.

    With `takes_any_row`, a row with too few cells is filled up, and the cells that are too many stay in its last one.
    """

    def __init__(self, header: Header, columns: dict[str, int], *, quoted: bool, takes_any_row: bool = False) -> None:
        self._takes_any_row = takes_any_row
        self._header = header
        self._columns = columns
        self._quoted = quoted

    def parse_at_once(self, block: Block) -> Records | None:
        """Parse a block with Arrow, or return None if that may not give what Python would."""
        # Arrow would take a U+FEFF at the start of a block for a BOM.
        if self._header.spaced or block.data.startswith(codecs.BOM_UTF8):
            return None
        names = [str(number) for number in range(len(self._header.names))]
        # It must be one of Arrow's blocks, since Arrow drops the LF of a quoted CRLF that falls between two.
        reading = pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block.data) + 1)
        try:
            parsing = pyarrow.csv.ParseOptions(
                delimiter=self._header.delimiter, quote_char='"' if self._quoted else False, newlines_in_values=True
            )
            converting = pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[number] for number in set(self._columns.values())],
            )
            table = pyarrow.csv.read_csv(pa.BufferReader(block.data), reading, parsing, converting)
        except pa.ArrowInvalid:
            return None
        if table.num_rows != len(block):
            return None
        return block.records({name: one_array(table[names[number]]) for name, number in self._columns.items()})

    def parse_each(self, block: Block) -> Parsed:
        """Parse a block record by record, so that a bad one costs only itself."""
        csv.field_size_limit(_NO_FIELD_SIZE_LIMIT)
        header = self._header
        width = len(header.names)
        texts = [item.decode(errors="surrogateescape") for item in block.items()]
        quoting: Any = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        reader = csv.reader(texts, delimiter=header.delimiter, quoting=quoting, skipinitialspace=header.spaced)
        good_rows = []
        good_cells = []
        for row, cells in enumerate(reader):
            is_blank_line = len(cells) != width and not "".join(cells).strip()
            if is_blank_line:
                continue
            if self._takes_any_row:
                cells = [*cells, *[""] * (width - len(cells))]
                cells[width - 1 :] = [header.delimiter.join(cells[width - 1 :])]
            # Further cells are let pass if they are empty.
            if len(cells) < width or any(cells[width:]):
                yield block.reject(row, f"has {plural(len(cells), 'cell')} where the header has {width}")
                continue
            try:
                good_cells.append([cells[number].encode() for number in self._columns.values()])
                good_rows.append(row)
            except UnicodeEncodeError:
                yield block.reject_not_utf8(row)
        if good_rows:
            arrays = [pa.array(values, pa.string()) for values in zip(*good_cells, strict=True)]
            yield block.records(dict(zip(self._columns, arrays, strict=True)), good_rows)
