"""Parse an HTTP response as a crawler stored it, and undo the encodings of its body.

Some crawlers store a body decoded, and leave the headers that say it is encoded. So a header only says what to try,
and the body's own bytes decide.
"""

import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from shardmill.errors import import_extra
from shardmill.sources.blocks import too_large
from shardmill.sources.compression import find_compression, zstd
from shardmill.sources.formats.warc_records import parse_headers

_STATUS_LINE = re.compile(rb"\s*HTTP/[\d.]+[ \t]+(\d{3})?", re.IGNORECASE)
# Such as "100 Continue", with any headers of their own, before the response itself.
_INTERIM_RESPONSES = re.compile(rb"(\s*HTTP/[\d.]+[ \t]+1\d\d[^\n]*\n([^\r\n][^\n]*\n)*+\r?\n(?=HTTP/))+")
_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_CHUNK_HEADER = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(;[^\n]*)?\r?\n")
_CHUNK_END = re.compile(rb"\r?\n")
_CUT_OFF_CHUNK_HEADER = re.compile(rb"[0-9A-Fa-f]*[ \t]*(;[^\n]*)?\r?")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_BYTES_JUDGED = 256  # Compressed data of this length is all but sure to have a control byte.
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_COMPRESS_MAGIC = b"\x1f\x9d"


class Response(NamedTuple):
    """These are named as the columns of a WARC file are."""

    body: bytes
    status: int | None
    content_type: str | None


def parse_response(stored: bytes, *, limit: int, is_truncated: bool) -> Response | None:
    """Return the response, or None if these bytes don't start as one. Raise `ValueError` if its body is bad.

    `limit` is the largest body to decode. `is_truncated` says that the crawler stopped before the response's end.
    Of a body that is cut off, this gives the start.
    """
    if interim := _INTERIM_RESPONSES.match(stored):
        stored = stored[interim.end() :]
    status_line = _STATUS_LINE.match(stored)
    if not status_line:
        return None
    end = _END_OF_HEADERS.search(stored, status_line.end())
    head = stored[: end.start()] if end else stored
    headers = parse_headers(head.decode("latin-1"))
    body = stored[end.end() :] if end else b""

    # Encodings are listed in the order in which they were applied.
    encodings = headers.get("content-encoding", "") + "," + headers.get("transfer-encoding", "")
    for encoding in reversed(encodings.lower().split(",")):
        body = _decode(body, encoding.strip(), limit=limit, is_truncated=is_truncated)
        if len(body) > limit:
            raise ValueError(too_large(len(body), limit))
    status = int(status_line[1]) if status_line[1] else None
    return Response(body=body, status=status, content_type=headers.get("content-type"))


def _decode(body: bytes, encoding: str, *, limit: int, is_truncated: bool) -> bytes:
    """Undo one encoding, if the body has it. Servers also send names that mean none, such as "utf-8"."""
    if encoding == "chunked":
        return _join_chunks(body, is_truncated=is_truncated)
    if encoding in ("gzip", "x-gzip") and find_compression(body) == "gzip":
        return _decompress_members(body, "gzip", limit)
    if encoding == "zstd" and find_compression(body) == "zstd":
        return _decompress_members(body, "zstd", limit)
    # These two have no magic bytes, and text can pass for the start of either.
    if encoding == "deflate" and not _is_text(body):
        return _inflate(body, limit=limit, is_truncated=is_truncated)
    if encoding == "br" and not _is_text(body):
        return _unbrotli(body, limit=limit, is_truncated=is_truncated)
    if encoding in ("compress", "x-compress") and body.startswith(_COMPRESS_MAGIC):
        raise ValueError("its body has the encoding compress, which can't be undone")
    return body


def _join_chunks(body: bytes, *, is_truncated: bool) -> bytes:
    joined = bytearray()
    position = 0
    while header := _CHUNK_HEADER.match(body, position):
        size = int(header[1], 16)
        is_first = position == 0
        if size == 0:
            is_page_that_starts_with_zero = is_first and not body.endswith((b"\n\r\n", b"\n\n"))
            return body if is_page_that_starts_with_zero else bytes(joined)
        data_end = min(header.end() + size, len(body))
        chunk_end = _CHUNK_END.match(body, data_end)
        if is_first and not chunk_end and not is_truncated:
            return body  # Its first line only looks like a chunk's size, as "2024" does.
        joined += body[header.end() : data_end]
        position = chunk_end.end() if chunk_end else data_end
    if position == 0:
        return body
    if not _CUT_OFF_CHUNK_HEADER.fullmatch(body, position):
        raise ValueError("the chunks of its body are damaged")
    return bytes(joined)


def _decompress_members(body: bytes, codec: str, limit: int) -> bytes:
    """Decompress gzip or zstd, up to one byte past the limit. As in a browser, junk after the end is ignored."""
    decoded = bytearray()
    while find_compression(body) == codec and len(decoded) <= limit:
        member = zlib.decompressobj(_GZIP_WINDOW) if codec == "gzip" else zstd.ZstdDecompressor()
        try:
            decoded += member.decompress(body, limit + 1 - len(decoded))
        except (zlib.error, zstd.ZstdError) as error:
            raise ValueError(f"its body is not valid {codec}: {error}") from error
        body = member.unused_data
    return bytes(decoded)


def _is_text(body: bytes) -> bool:
    if _CONTROL_BYTE.search(body, 0, _BYTES_JUDGED):
        return False
    return len(body) >= _BYTES_JUDGED or body.decode(errors="ignore").encode() == body


def _inflate(body: bytes, *, limit: int, is_truncated: bool) -> bytes:
    """Decompress Deflate, which servers send both with zlib's header and without. Return other bytes as they are."""
    with suppress(zlib.error):
        return zlib.decompressobj().decompress(body, limit + 1)
    with suppress(zlib.error):
        headless = zlib.decompressobj(-zlib.MAX_WBITS)
        decoded = headless.decompress(body, limit + 1)
        is_whole = headless.eof and not headless.unused_data
        if is_whole or is_truncated or len(decoded) > limit:
            return decoded
    return body


def _unbrotli(body: bytes, *, limit: int, is_truncated: bool) -> bytes:
    """Decompress Brotli, to a little past the limit. Return other bytes as they are."""
    brotli = import_extra("brotli", "warc", "a crawled page is compressed with Brotli")
    with suppress(brotli.error):
        decompressor = brotli.Decompressor()
        decoded: bytes = decompressor.process(body, output_buffer_limit=limit + 1)
        if decompressor.is_finished() or is_truncated or len(decoded) > limit:
            return decoded
    return body
