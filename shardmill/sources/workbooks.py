"""Open the sheets of an Excel workbook. Each is turned into CSV, so that the rules for CSV files apply to it.

The library holds a sheet as a full grid up to its farthest cell, with a copy of each shared text. So a tiny file can
take gigabytes, and it is parsed in a child process whose memory is watched.
"""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from shardmill.common.child import ChildDied, ChildTooLarge, call_in_child
from shardmill.common.text import format_size
from shardmill.errors import SourceError, TooLargeError, import_extra
from shardmill.sources.columns import ReadRequest
from shardmill.sources.content import SourceBytes
from shardmill.sources.members import Member, Members, not_excluded
from shardmill.sources.splits import splits_by_name

T = TypeVar("T")

_CSV_OPTIONS = {"format": "csv", "delimiter": ",", "no_quotes": False, "encoding": None}


def open_sheets(workbook: SourceBytes, data: bytes, request: ReadRequest) -> Members:
    """Yield each worksheet of the workbook whose bytes are `data`. Sheets' names may show splits, as files' do."""
    import_extra("python_calamine", "xlsx", f"{workbook.url} is a workbook")
    from shardmill.sources import sheets

    try:
        names = not_excluded(workbook, _parse(workbook, partial(sheets.sheet_names, data)))
        texts = _parse(workbook, partial(sheets.sheets_as_csv, data, names))
    except sheets.UnreadableWorkbook as error:
        remedy = "Delete any stray cell far from the data, and save it again, or as CSV."
        raise SourceError({workbook.url: f"can't be read as a workbook: {error}. {remedy}"}) from None

    csv_request = replace(request, options=request.options.model_copy(update=_CSV_OPTIONS))
    splits = splits_by_name(names, workbook.url) if workbook.file.may_hold_splits else None
    splits = splits or dict.fromkeys(names, workbook.file.split)
    workbook.splits.update(splits.values())
    for name, text in zip(names, texts, strict=True):
        read = io.BytesIO(text).read
        yield Member(workbook, name=name, split=splits[name], size=len(text), read=read, is_sheet=True), csv_request


def _parse(workbook: SourceBytes, function: Callable[[], T]) -> T:
    room = workbook.budget.room
    try:
        return call_in_child(function, "a workbook's parser", memory=room)
    except (ChildTooLarge, ChildDied):  # The library aborts where the system refuses it memory.
        cause = f"takes more than the {format_size(room)} that --worker-memory leaves for reading it."
        hint = "One stray cell far from the data is enough for that, and Ctrl+End in a spreadsheet finds it."
        remedy = "Delete any such cell, save the sheets as CSV, or raise --worker-memory."
        raise TooLargeError({workbook.url: f"{cause} {hint} {remedy}"}) from None
