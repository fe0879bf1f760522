"""Turn a workbook's sheets into CSV. This runs in a child process, so it imports little."""

import csv
import datetime
import io
from typing import Any

import python_calamine as calamine


class UnreadableWorkbook(Exception):
    """The library's own errors can't be pickled, so this one takes their place."""


def sheet_names(workbook: bytes) -> list[str]:
    """Return the names of the worksheets, without those of charts and macros."""
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(workbook))
    except calamine.CalamineError as error:
        raise UnreadableWorkbook(str(error)) from None
    return [sheet.name for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]


def sheets_as_csv(workbook: bytes, names: list[str]) -> list[bytes]:
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(workbook))
        return [_as_csv(book.get_sheet_by_name(name).to_python()) for name in names]
    except calamine.CalamineError as error:
        raise UnreadableWorkbook(str(error)) from None


def _as_csv(rows: list[list[Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        cells = [_cell_text(cell) for cell in row]
        writer.writerow(cells if any(cells) else [])  # An empty row becomes an empty line, and not a line of commas.
    return text.getvalue().encode()


def _cell_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**63:  # A workbook has no integers.
        return str(int(cell))
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return str(cell)
