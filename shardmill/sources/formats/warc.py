"""Read web crawls through fastwarc: the text of each page of a WET file, or each response's body in a WARC file."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ColumnError, ShardmillError, SourceError, import_extra
from shardmill.format.receipt import Reject
from shardmill.records.batch import OriginFile, Origins, Records
from shardmill.sources.blocks import raw_reject, too_large
from shardmill.sources.columns import Parsed, ReadRequest, select_columns
from shardmill.sources.content import CHUNK, ChunkFile, Dialect, SourceBytes

_HEADER_OF_COLUMN = {
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "id": "WARC-Record-ID",
    "language": "WARC-Identified-Content-Language",
}
_COLUMNS_OF_FORMAT = {
    "wet": ["text", *_HEADER_OF_COLUMN],
    "warc": ["body", *_HEADER_OF_COLUMN, "status", "content_type"],
}
# Records of these types are pages. Those of other types only describe them.
_FORMAT_OF_TYPE = {"conversion": "wet", "response": "warc", "resource": "warc"}


class _WarcRecord(NamedTuple):
    number: int  # It counts from 1, over the records of all types.
    parsed: Any  # This is fastwarc's record, which is valid only until the next is read.
    payload: bytes  # What follows its headers, as far as --max-record-size allows.


class _Page(NamedTuple):
    number: int
    size: int
    columns: dict[str, Any]


def read_crawl(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield a record for each page of a whole file."""
    needs_text = any(column.need == "record" for column in request.wanted or ())
    if dialect.format == "warc" and needs_text:
        cause = "holds raw HTTP responses, not text. Pass a --transform that makes a text of each url and body"
        raise ColumnError({content.url: f"{cause}, or use the crawl's WET files."})
    paths = select_columns(content.url, request, _COLUMNS_OF_FORMAT[dialect.format])
    waiting: list[_Page] = []
    waiting_bytes = 0
    for page in _pages(content, dialect, request.record_limit):
        if isinstance(page, Reject):
            yield page
            continue
        waiting.append(page)
        waiting_bytes += page.size
        if waiting_bytes >= CHUNK:
            yield _as_records(waiting, content.url, paths)
            waiting = []
            waiting_bytes = 0
    if waiting:
        yield _as_records(waiting, content.url, paths)


def _as_records(pages: list[_Page], url: str, paths: dict[str, tuple[str, ...]]) -> Records:
    numbers = np.array([page.number for page in pages])
    sizes = np.array([page.size for page in pages])
    columns = {name: [page.columns[path[0]] for page in pages] for name, path in paths.items()}
    return Records(Origins.in_file(OriginFile(url, "record"), numbers, sizes), columns)


def _pages(content: SourceBytes, dialect: Dialect, limit: int) -> Iterator[_Page | Reject]:
    for record in _warc_records(content, dialect, limit):
        if record.parsed.headers.get("WARC-Type") not in _FORMAT_OF_TYPE:
            continue
        stored_size = record.parsed.content_length
        try:
            columns = _page_columns(record, dialect.format, limit)
        except (ValueError, OSError) as error:
            place = f"record {record.number}"
            yield raw_reject(content.url, place, str(error), content=record.payload, size=stored_size)
        else:
            decoded_size = len(columns.get("body", b""))
            yield _Page(record.number, size=max(stored_size, decoded_size), columns=columns)


def _page_columns(record: _WarcRecord, file_format: str, limit: int) -> dict[str, Any]:
    """Return a page's columns. For a bad page this raises a `ValueError` or an `OSError`, with the reason."""
    headers = record.parsed.headers
    record_type = headers.get("WARC-Type")
    if _FORMAT_OF_TYPE[record_type] != file_format:
        raise ValueError(f"a {record_type} record has no place in a {file_format.upper()} file")
    if record.parsed.content_length > limit:
        raise ValueError(too_large(record.parsed.content_length, limit))

    columns = {name: headers.get(header) for name, header in _HEADER_OF_COLUMN.items()}
    if columns["url"]:  # wget puts it in angle brackets.
        columns["url"] = columns["url"].removeprefix("<").removesuffix(">")
    if file_format == "wet":
        return columns | {"text": record.payload.decode()}
    if record.parsed.is_http:
        return columns | _response_columns(record, limit)
    return columns | {"body": record.payload, "status": None, "content_type": headers.get("Content-Type")}


def _response_columns(record: _WarcRecord, limit: int) -> dict[str, Any]:
    """Parse an HTTP response, and undo any transfer and content encoding of its body."""
    response = record.parsed
    response.set_bytes_content(record.payload)
    response.parse_http(auto_decode="all", quirks_mode=True)
    body = bytearray()
    while data := response.reader.read(CHUNK):
        body += data
        if len(body) > limit:
            raise ValueError(too_large(len(body), limit))
    headers = response.http_headers
    return {"body": bytes(body), "status": headers.status_code, "content_type": headers.get("Content-Type")}


def _warc_records(content: SourceBytes, dialect: Dialect, limit: int) -> Iterator[_WarcRecord]:
    warc = import_extra("fastwarc.warc", "warc", f"{content.url} is a web crawl")
    failures: list[ShardmillError] = []

    def chunks() -> Iterator[bytes]:
        try:
            yield from content.decompressed(content.chunks(), dialect.compression)
        except ShardmillError as error:  # On its way through fastwarc it would lose its type.
            failures.append(error)

    number = 0
    try:
        for parsed in warc.ArchiveIterator(ChunkFile(chunks()), parse_http=False, stream_detect=False):
            number += 1
            payload = parsed.reader.read(min(parsed.content_length, limit))
            # fastwarc takes a file that is cut off for a short one, so each record is measured.
            if not parsed.headers.get("Content-Length") or len(payload) + parsed.consume() != parsed.content_length:
                raise OSError("the record ends early")
            yield _WarcRecord(number, parsed, payload)
    except OSError as error:
        cause = f"is not valid WARC, or is cut off, at record {number}: {error}. Copy it again."
        failures.append(SourceError({content.url: cause}))
    if failures:
        raise failures[0]
