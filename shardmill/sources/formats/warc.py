"""Read web crawls: the text of each page of a WET file, or each response's body in a WARC or ARC file."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ColumnError
from shardmill.format.receipt import Reject
from shardmill.records.batch import OriginFile, Origins, Records
from shardmill.sources.blocks import raw_reject, too_large
from shardmill.sources.columns import Pages, Parsed, ReadRequest, select_columns
from shardmill.sources.content import CHUNK, Dialect, SourceBytes
from shardmill.sources.formats.html import check_foreseen, response_columns, select_page_columns
from shardmill.sources.formats.http_response import parse_response
from shardmill.sources.formats.warc_records import CrawlRecord, crawl_records

_HEADER_OF_COLUMN = {
    "url": "warc-target-uri",
    "date": "warc-date",
    "id": "warc-record-id",
    "language": "warc-identified-content-language",
}
_COLUMNS_OF_RESPONSE = [*_HEADER_OF_COLUMN, "status", "content_type"]
# Records of these types are pages. Those of other types only describe them.
_FORMAT_OF_TYPE = {"conversion": "wet", "response": "warc", "resource": "warc"}
# Crawlers store their own look-ups, logs and screenshots as responses and resources, under these schemes.
_URL_OF_NOTE = re.compile(
    r"<?(dns|whois|ntp|urn|metadata|filedesc|warcinfo|screenshot|thumbnail|youtube-dl):", re.IGNORECASE
)


class _Page(NamedTuple):
    number: int
    size: int
    columns: dict[str, Any]


def read_crawl(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield a record for each page of a whole file."""
    paths = _select_columns(content.url, dialect.format, request)
    is_for_extraction = dialect.format == "warc" and request.pages is Pages.AS_TEXT
    waiting: list[_Page] = []
    waiting_bytes = 0
    for page in _pages(content, dialect, request.record_limit):
        if isinstance(page, Reject):
            yield page
            continue
        if is_for_extraction:
            page.columns.update(response_columns(page.columns, request.options.text_column))
        waiting.append(page)
        waiting_bytes += page.size
        if waiting_bytes >= CHUNK:
            yield _as_records(waiting, content.url, paths)
            waiting = []
            waiting_bytes = 0
    if waiting:
        yield _as_records(waiting, content.url, paths)


def _select_columns(url: str, file_format: str, request: ReadRequest) -> dict[str, tuple[str, ...]]:
    if file_format == "wet":
        return select_columns(url, request, ["text", *_HEADER_OF_COLUMN])
    check_foreseen(url, request, is_crawl=True)
    if request.pages is Pages.AS_TEXT:
        return select_page_columns(url, request, others=_COLUMNS_OF_RESPONSE)
    if any(column.need == "record" for column in request.wanted or ()):
        cause = "holds raw HTTP responses, not text. Leave out --extract none, or pass a --transform that makes a text"
        raise ColumnError({url: f"{cause} of each body."})
    return select_columns(url, request, ["body", *_COLUMNS_OF_RESPONSE])


def _as_records(pages: list[_Page], url: str, paths: dict[str, tuple[str, ...]]) -> Records:
    numbers = np.array([page.number for page in pages])
    sizes = np.array([page.size for page in pages])
    columns = {name: [page.columns[path[0]] for page in pages] for name, path in paths.items()}
    return Records(Origins.in_file(OriginFile(url, "record"), numbers, sizes), columns)


def _pages(content: SourceBytes, dialect: Dialect, limit: int) -> Iterator[_Page | Reject]:
    chunks = content.decompressed(content.chunks(), dialect.compression)
    for record in filter(_is_page, crawl_records(chunks, content.url, limit)):
        try:
            columns = _page_columns(record, dialect.format, limit)
        except ValueError as error:
            place = f"record {record.number}"
            yield raw_reject(content.url, place, str(error), content=record.payload, size=record.size)
        else:
            decoded_size = len(columns.get("body", b""))
            yield _Page(record.number, size=max(record.size, decoded_size), columns=columns)


def _is_page(record: CrawlRecord) -> bool:
    if record.headers.get("warc-type") not in _FORMAT_OF_TYPE:
        return False
    return not _URL_OF_NOTE.match(record.headers.get("warc-target-uri", ""))


def _page_columns(record: CrawlRecord, file_format: str, limit: int) -> dict[str, Any]:
    """Return a page's columns. For a bad page this raises a `ValueError`, with the reason."""
    headers = record.headers
    record_type = headers["warc-type"]
    if _FORMAT_OF_TYPE[record_type] != file_format:
        raise ValueError(f"a {record_type} record has no place in a {file_format.upper()} file")
    if record.size > limit:
        raise ValueError(too_large(record.size, limit))
    if "warc-segment-number" in headers:
        raise ValueError("it is only the first segment of a page that is stored in several")

    columns: dict[str, Any] = {name: headers.get(header) for name, header in _HEADER_OF_COLUMN.items()}
    if columns["url"]:  # wget puts it in angle brackets.
        columns["url"] = columns["url"].removeprefix("<").removesuffix(">")
    if file_format == "wet":
        return columns | {"text": record.payload.decode()}
    if record_type == "response" or headers.get("content-type", "").startswith("application/http"):
        response = parse_response(record.payload, limit=limit, is_truncated="warc-truncated" in headers)
        if response:
            return columns | response._asdict()
    return columns | {"body": record.payload, "status": None, "content_type": headers.get("content-type")}
