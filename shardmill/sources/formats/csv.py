"""CSV and TSV. Every cell is text. Arrow parses regular blocks, and Python's `csv` the others."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from shardmill.common.text import plural
from shardmill.errors import ColumnError, SourceError
from shardmill.format.arrays import one_array
from shardmill.format.receipt import Reject
from shardmill.records.batch import Records
from shardmill.sources.blocks import Block, accounted
from shardmill.sources.columns import Parsed, ReadRequest, no_column, select_columns
from shardmill.sources.content import Dialect, Header, SourceBytes, drop
from shardmill.sources.formats.csv_cutter import CsvCutter


def read_csv(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """The records from `start` to `end`, which must be cuts that `find_cuts` gave."""
    header = dialect.header
    assert header is not None
    try:
        paths = select_columns(content.url, request, list(header.names))
    except ColumnError as error:
        hint = "" if request.options.columns else " If its first row is a record, name the columns with --columns A,B."
        raise ColumnError({url: cause + hint for url, cause in error.causes.items()}) from None
    for wanted in request.wanted or ():
        if len(paths.get(wanted.name, ())) > 1:
            raise ColumnError({content.url: no_column(wanted, header.names)})
    numbers = {name: number for number, name in enumerate(header.names)}
    places = {name: numbers[path[0]] for name, path in paths.items()}
    quoted = not request.options.no_quotes
    for block in _blocks(content, dialect, request, start, end, "byte" if start else "line"):
        if isinstance(block, Reject):
            yield block
        elif len(block := block.without_empty_lines()):
            if quoted and not content.warning and (place := _rows_in_a_cell(block, header)):
                content.warning = (
                    f"{content.url}, {place}, has a quoted cell that holds what look like further rows. If quotes are "
                    "ordinary text in this file, pass --no-quotes."
                )
            if records := _parse_at_once(block, header, places, quoted):
                yield records
            else:
                yield from _parse_each(block, header, places, quoted)


def find_cuts(content: SourceBytes, dialect: Dialect, request: ReadRequest, offsets: Sequence[int]) -> list[int]:
    """For each ascending offset, where a record starts at or after it.

    This reads the whole file: whether a byte is within quotes can't be told from the bytes near it.
    """
    cuts = [0] * offsets.count(0)
    try:
        for block in _blocks(content, dialect, request, 0, content.file.size, "byte"):
            while isinstance(block, Block) and len(cuts) < len(offsets) and block.positions[-1] >= offsets[len(cuts)]:
                cuts.append(int(block.positions[np.searchsorted(block.positions, offsets[len(cuts)])]))
    except SourceError:  # it fails again, and names the line rather than the byte
        deque(_blocks(content, dialect, request, 0, content.file.size, "line"), maxlen=0)
        raise
    return cuts + [content.file.size] * (len(offsets) - len(cuts))


def _blocks(
    content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int, unit: str
) -> Iterator[Block | Reject]:
    header = dialect.header
    assert header is not None
    chunks = content.chunks(start, end)
    if start == 0:
        chunks = drop(content.text(dialect, chunks), header.size)
    position = (start or dialect.bom + header.size) if unit == "byte" else header.lines + 1
    delimiter, quoted = header.delimiter.encode(), not request.options.no_quotes
    content.lines.passed = 0 if start else header.lines
    cutter = CsvCutter(
        content.url,
        delimiter,
        quoted,
        header.spaced,
        request.record_limit,
        unit,
        position,
        dialect.newline,
        content.lines,
    )
    return accounted(chunks, content.url, cutter.blocks)


def _rows_in_a_cell(block: Block, header: Header) -> str | None:
    """Two stray quotes make one valid cell of the rows between them. Such lines start with a number, or have tabs."""
    if len(header.names) < 2 or b'"' not in block.data:
        return None
    delimiter = re.escape(header.delimiter.encode())
    start = rb"\n[^\t\n]*\t" if header.delimiter == "\t" else rb"\n\d+" + delimiter + rb"[^\d ]"
    found = np.array([line.start() + 1 for line in re.finditer(start, block.data)], np.int64)
    rows = np.searchsorted(block.edges, found[~np.isin(found, block.edges)]) - 1
    rows = rows[1:][rows[1:] == rows[:-1]]
    return f"{block.unit} {block.positions[rows[0]]}" if len(rows) else None


def _parse_at_once(block: Block, header: Header, places: dict[str, int], quoted: bool) -> Records | None:
    if header.spaced or block.data.startswith(b"\xef\xbb\xbf"):  # Arrow would take that character for a BOM
        return None
    names = [str(place) for place in range(len(header.names))]
    try:
        # One block, since Arrow drops the LF of a quoted CRLF that falls on the edge between two.
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block.data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block.data) + 1),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, quote_char=quoted and '"', newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[place] for place in set(places.values())],
            ),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != len(block):
        return None
    return block.records({name: one_array(table[names[place]]) for name, place in places.items()})


def _parse_each(block: Block, header: Header, places: dict[str, int], quoted: bool) -> Parsed:
    csv.field_size_limit(2**31 - 1)
    width = len(header.names)
    lines = [item.decode(errors="surrogateescape") for item in block.items()]
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=header.spaced)
    rows, found = [], []
    for row, cells in enumerate(reader):
        if len(cells) != width and not "".join(cells).strip():
            continue
        if len(cells) < width or any(cells[width:]):
            yield block.reject(row, f"has {plural(len(cells), 'cell')} where the header has {width}")
            continue
        try:
            found.append([cells[place].encode() for place in places.values()])
            rows.append(row)
        except UnicodeEncodeError:
            yield block.reject_not_utf8(row)
    if rows:
        columns = (pa.array(values, pa.string()) for values in zip(*found, strict=True))
        yield block.records(dict(zip(places, columns, strict=True)), rows)
