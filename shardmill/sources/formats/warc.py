"""Web crawls, through fastwarc: the text of each page of a WET file, or the body of each response of a WARC file."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.errors import ColumnError, ShardmillError, SourceError, import_extra
from shardmill.format.receipt import Reject
from shardmill.records.batch import Origins, Records
from shardmill.sources.blocks import raw_reject, too_large
from shardmill.sources.columns import Parsed, ReadRequest, select_columns
from shardmill.sources.content import CHUNK, ChunkFile, Dialect, SourceBytes

_HEADERS = {
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "id": "WARC-Record-ID",
    "language": "WARC-Identified-Content-Language",
}
_COLUMNS = {"wet": ["text", *_HEADERS], "warc": ["body", *_HEADERS, "status", "content_type"]}
_PAGES = {"conversion": "wet", "response": "warc", "resource": "warc"}  # records of other types only describe these


def read_crawl(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    if dialect.format == "warc" and any(column.need == "record" for column in request.wanted or ()):
        cause = "holds raw HTTP responses, not text. Pass a --transform that makes a text of each url and body"
        raise ColumnError({content.url: f"{cause}, or use the crawl's WET files."})
    paths = select_columns(content.url, request, _COLUMNS[dialect.format])
    pages: list[tuple[int, int, dict[str, Any]]] = []
    size = 0

    def records() -> Records:
        numbers, sizes, values = zip(*pages, strict=True)
        columns = {name: [page[path[0]] for page in values] for name, path in paths.items()}
        return Records(Origins.in_file(content.url, "record", np.array(numbers), np.array(sizes)), columns)

    for page in _pages(content, dialect, request.record_limit):
        if isinstance(page, Reject):
            yield page
            continue
        pages.append(page)
        if (size := size + page[1]) >= CHUNK:
            yield records()
            pages, size = [], 0
    if pages:
        yield records()


def _pages(content: SourceBytes, dialect: Dialect, limit: int) -> Iterator[tuple[int, int, dict[str, Any]] | Reject]:
    """Each page's number among the file's records, its size and its columns."""
    for number, record, block in _records(content, dialect, limit):
        if not (kind := _PAGES.get(record.headers.get("WARC-Type"))):
            continue
        page, size = {name: record.headers.get(header) for name, header in _HEADERS.items()}, record.content_length
        page["url"] = page["url"] and page["url"].removeprefix("<").removesuffix(">")  # as wget writes it
        try:
            if kind != dialect.format:
                raise ValueError(
                    f"a {record.headers.get('WARC-Type')} record has no place in a {dialect.format.upper()} file"
                )
            if size > limit:
                raise ValueError(too_large(size, limit))
            page |= {"text": block.decode()} if kind == "wet" else _response(record, block, limit)
        except (ValueError, OSError) as error:
            yield raw_reject(content.url, f"record {number}", str(error), block, size)
        else:
            yield number, max(size, len(page.get("body", b""))), page


def _records(content: SourceBytes, dialect: Dialect, limit: int) -> Iterator[tuple[int, Any, bytes]]:
    """fastwarc takes a file that is cut off for a short one, so each record is measured."""
    warc = import_extra("fastwarc.warc", "warc", f"{content.url} is a web crawl")
    failures: list[ShardmillError] = []

    def chunks() -> Iterator[bytes]:
        try:
            yield from content.decompressed(content.chunks(), dialect.compression)
        except ShardmillError as error:  # on its way through fastwarc it would lose its type
            failures.append(error)

    number = 0
    try:
        for number, record in enumerate(
            warc.ArchiveIterator(ChunkFile(chunks()), parse_http=False, stream_detect=False), 1
        ):
            block = record.reader.read(min(record.content_length, limit))
            if not record.headers.get("Content-Length") or len(block) + record.consume() != record.content_length:
                raise OSError("the record ends early")
            yield number, record, block
    except OSError as error:
        failures.append(
            SourceError({content.url: f"is not valid WARC, or is cut off, at record {number}: {error}. Copy it again."})
        )
    if failures:
        raise failures[0]


def _response(record: Any, block: bytes, limit: int) -> dict[str, Any]:
    if not record.is_http:
        return {"body": block, "status": None, "content_type": record.headers.get("Content-Type")}
    record.set_bytes_content(block)
    record.parse_http(auto_decode="all", quirks_mode=True)
    body = bytearray()
    while data := record.reader.read(CHUNK):
        body += data
        if len(body) > limit:
            raise ValueError(too_large(len(body), limit))
    headers = record.http_headers
    return {"body": bytes(body), "status": headers.status_code, "content_type": headers.get("Content-Type")}
