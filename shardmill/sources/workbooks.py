"""Open the sheets of an Excel workbook. Each is turned into CSV, so that the rules for CSV files apply to it."""

import csv
import datetime
import io
from dataclasses import replace
from typing import Any

from shardmill.errors import SourceError, import_extra
from shardmill.sources.columns import ReadRequest
from shardmill.sources.content import SourceBytes
from shardmill.sources.members import Member, Members, not_excluded
from shardmill.sources.splits import splits_by_name

_CSV_OPTIONS = {"format": "csv", "delimiter": ",", "no_quotes": False, "encoding": None}


def open_sheets(workbook: SourceBytes, data: bytes, request: ReadRequest) -> Members:
    """Yield each worksheet of the workbook whose bytes are `data`. Sheets' names may show splits, as files' do."""
    calamine = import_extra("python_calamine", "xlsx", f"{workbook.url} is a workbook")
    csv_request = replace(request, options=request.options.model_copy(update=_CSV_OPTIONS))
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
        names = not_excluded(workbook, names)
        splits = splits_by_name(names, workbook.url) if workbook.file.may_hold_splits else None
        for name in names:
            text = _as_csv(book.get_sheet_by_name(name).to_python())
            split = splits[name] if splits else workbook.file.split
            sheet = Member(workbook, name=name, split=split, size=len(text), read=io.BytesIO(text).read, is_sheet=True)
            yield sheet, csv_request
    except calamine.CalamineError as error:
        raise SourceError({workbook.url: f"can't be read as a workbook: {error}. Save it again, or as CSV."}) from None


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
