"""Cut a WARC file, or one in the older ARC format, into its records.

Lines may end in CRLF or LF, and anything else between records is damage. fastwarc can't do both: it either loses the
record after a header that ends in LF, or passes over damage.
"""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from shardmill.errors import SourceError
from shardmill.sources.content import CHUNK, HEAD

WARC_START = re.compile(rb"WARC/[01]\.\d+\r?\n")
ARC_START = re.compile(rb"filedesc://[^\n]* \d+\r?\n[12] \d")

_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_END_OF_LINE = re.compile(rb"\n")
_NOT_LINE_END = re.compile(rb"[^\r\n]")
_FOLDED_LINE = re.compile(r"\r?\n[ \t]+")
_LENGTH = re.compile(r"[0-9]{1,18}")
# Version 2 has five more fields before the length. A URL may have spaces.
_ARC_HEADER = re.compile(r"(?P<url>.+?) \S+ (?P<date>\d{12,})(?: (?P<type>\S*).*)? (?P<length>\d+)\s*")


class CrawlRecord(NamedTuple):
    """One record of any type. That of an ARC file has the headers that a WARC file would give it."""

    number: int  # It counts from 1.
    headers: dict[str, str]  # By their names in lower case.
    size: int  # The bytes that follow the headers.
    payload: bytes  # Those bytes, as far as the limit allows.


def crawl_records(chunks: Iterator[bytes], url: str, limit: int) -> Iterator[CrawlRecord]:
    """Yield the records of a whole file, each with up to `limit` bytes of its payload."""
    reader = _Reader(chunks)
    read_headers = _read_arc_header if reader.starts_with(ARC_START) else _read_warc_headers
    number = 0
    while reader.skip_line_ends():
        number += 1
        try:
            headers = read_headers(reader)
            if not _LENGTH.fullmatch(headers.get("content-length", "")):
                raise ValueError("it has no Content-Length")
            size = int(headers["content-length"])
            payload = reader.take(size, kept=limit)
        except ValueError as error:
            cause = f"is not valid WARC, or is cut off, at record {number}: {error}. Copy it again."
            raise SourceError({url: cause}) from error
        yield CrawlRecord(number=number, headers=headers, size=size, payload=payload)


def parse_headers(head: str) -> dict[str, str]:
    """Return the first value of each header of a WARC record or an HTTP response, by its name in lower case."""
    if "\n " in head or "\n\t" in head:
        head = _FOLDED_LINE.sub(" ", head)
    headers = {}
    for line in reversed(head.split("\n")):
        name, _, value = line.partition(":")
        headers[name.strip().lower()] = value.strip()
    return headers


class _Reader:
    """Hands out the bytes of some chunks in order. It raises `ValueError` if they end too soon."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._data = b""
        self._position = 0

    def starts_with(self, pattern: re.Pattern[bytes]) -> bool:
        self._look_ahead()
        return bool(pattern.match(self._data, self._position))

    def skip_line_ends(self) -> bool:
        """Pass over any line ends, and return whether something follows them."""
        while not (found := _NOT_LINE_END.search(self._data, self._position)):
            if not self._next_chunk():
                return False
        self._position = found.start()
        return True

    def take_header(self, end: re.Pattern[bytes]) -> str:
        self._look_ahead()
        found = end.search(self._data, self._position, self._position + HEAD)
        if not found:
            raise ValueError("its header has no end")
        header = self._data[self._position : found.start()]
        self._position = found.end()
        return header.decode(errors="replace")

    def take(self, size: int, *, kept: int) -> bytes:
        """Pass over `size` bytes, and return the first `kept` of them."""
        taken = io.BytesIO()
        while size:
            if self._position == len(self._data) and not self._next_chunk():
                raise ValueError("the record ends early")
            piece = self._data[self._position : self._position + min(size, CHUNK)]
            taken.write(piece[: kept - taken.tell()])
            self._position += len(piece)
            size -= len(piece)
        return taken.getvalue()

    def _next_chunk(self) -> bool:
        self._data = next(self._chunks, b"")
        self._position = 0
        return bool(self._data)

    def _look_ahead(self) -> None:
        """Have the longest header's worth of bytes at hand, if that many are left."""
        while len(self._data) - self._position < HEAD and (chunk := next(self._chunks, None)):
            self._data = self._data[self._position :] + chunk
            self._position = 0


def _read_warc_headers(reader: _Reader) -> dict[str, str]:
    if not reader.starts_with(WARC_START):
        raise ValueError("it doesn't start with a line such as WARC/1.0")
    return parse_headers(reader.take_header(_END_OF_HEADERS))


def _read_arc_header(reader: _Reader) -> dict[str, str]:
    fields = _ARC_HEADER.fullmatch(reader.take_header(_END_OF_LINE))
    if not fields:
        raise ValueError("it doesn't start with an ARC header")
    date = fields["date"].ljust(len("YYYYMMDDhhmmss"), "0")
    return {
        "warc-type": "response",
        "warc-target-uri": fields["url"],
        "warc-date": f"{date[:4]}-{date[4:6]}-{date[6:8]}T{date[8:10]}:{date[10:12]}:{date[12:14]}Z",
        "content-type": fields["type"] or "",
        "content-length": fields["length"],
    }
