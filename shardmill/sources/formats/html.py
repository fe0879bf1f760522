"""Read a web page, which is one record. Its text is its HTML, until the stage of --extract puts the main text there."""

import codecs
import re
from email.message import Message
from enum import StrEnum
from typing import Any

import numpy as np

from shardmill.errors import ColumnError, import_extra
from shardmill.records.batch import OriginFile, Origins, Records
from shardmill.sources.blocks import raw_reject, too_large
from shardmill.sources.columns import Pages, Parsed, ReadRequest, match_name, select_columns
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.files import stem_and_suffix

PAGE_SUFFIXES = ("html", "htm", "xhtml", "shtml")
BODY = "body"
PAGE_KIND = "the kind of page"
"""The name of the column that has each page's `PageKind`. It is never stored."""

_HTML_TYPES = ("text/html", "application/xhtml+xml")
_STARTS_AS_HTML = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype\s+html|!--|html|head|body)", re.IGNORECASE
)
_EMPTY_ELEMENT = re.compile(r"<(script|title|style|textarea|iframe|noscript)\b[^<>]*/>")
_AS_BROWSERS_READ = {
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "big5": "cp950",
    "gbk": "gb18030",
    "euc_jp": "euc_jis_2004",
}
"""Pages with these labels also use characters that Python has only in a wider codec."""


class PageKind(StrEnum):
    """What a response holds. The last two are also reasons for a drop."""

    HTML = "html"
    NOT_HTML = "not_html"
    ERROR = "error_page"


class UnforeseenPages(ColumnError):
    """A file holds web pages, and planning has not settled what becomes of those."""

    def __init__(self, causes: dict[str, str], is_crawl: bool = False) -> None:
        super().__init__(causes)
        self.is_crawl = is_crawl


def check_foreseen(url: str, request: ReadRequest, *, is_crawl: bool) -> None:
    if request.pages is Pages.UNFORESEEN:
        cause = "holds web pages, which the first files of the sources don't."
        remedy = "Pass --extract resiliparse to take their main text, or --extract none to read them as they are."
        raise UnforeseenPages({url: f"{cause} {remedy}"}, is_crawl)


def read_html(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield the one record of a whole file."""
    check_foreseen(content.url, request, is_crawl=False)
    paths = select_page_columns(content.url, request, others=[])
    body = bytearray()
    size = 0
    for chunk in content.decompressed(content.chunks(), dialect.compression):
        size += len(chunk)
        if len(body) <= request.record_limit:
            body += chunk
    if size > request.record_limit:
        yield raw_reject(content.url, "record 1", too_large(size, request.record_limit), content=bytes(body), size=size)
        return
    is_xml = stem_and_suffix(content.file.name)[1] == "xhtml"
    html = decode_page(bytes(body), encoding=request.options.encoding, is_xml=is_xml)
    page = {BODY: bytes(body), PAGE_KIND: PageKind.HTML, request.options.text_column: html}
    origins = Origins.in_file(OriginFile(content.url, "record"), np.array([1]), np.array([size]))
    yield Records(origins, {name: [page[path[0]]] for name, path in paths.items()})


def select_page_columns(url: str, request: ReadRequest, others: list[str]) -> dict[str, tuple[str, ...]]:
    """Return the path of each requested column. Only a transform gets a page's body without naming it."""
    text_column = request.options.text_column
    on_request = [BODY, PAGE_KIND]
    if request.wanted is not None:
        wanted = [column.name for column in request.wanted]
        on_request = [name for name in on_request if match_name(name, wanted)]
    elif not request.options.transform:
        on_request = []
    return select_columns(url, request, list(dict.fromkeys([text_column, *others, *on_request])))


def response_columns(response: dict[str, Any], text_column: str) -> dict[str, Any]:
    """Return a crawled response's kind and its HTML. If it has none, a few words that describe it stand in."""
    status, content_type, body = response["status"], response["content_type"], response[BODY]
    headers = Message()
    headers["content-type"] = content_type
    is_html = (content_type or "").lower().lstrip().startswith(_HTML_TYPES)
    is_unlabelled = not content_type or headers.get_content_type() == "application/octet-stream"
    if status is not None and not 200 <= status < 300:
        kind = PageKind.ERROR
    elif is_html or (is_unlabelled and _STARTS_AS_HTML.match(body)):
        html = decode_page(body, charset=headers.get_content_charset(), is_xml="xhtml" in headers.get_content_type())
        return {PAGE_KIND: PageKind.HTML, text_column: html}
    else:
        kind = PageKind.NOT_HTML
    return {PAGE_KIND: kind, text_column: f"{response['url']}: status {status}, {content_type or 'no content type'}"}


def decode_page(body: bytes, *, encoding: str | None = None, charset: str | None = None, is_xml: bool) -> str:
    """Return a page's HTML. `encoding` is the user's word on it, and `charset` that of its HTTP header."""
    library = import_extra("resiliparse.parse.encoding", "html", "the text of web pages is taken by resiliparse")
    if _is_utf8(body):  # resiliparse takes short UTF-8 for other encodings, and a saved page often keeps a stale label.
        encoding = "utf-8"
    elif body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif not encoding:
        labelled = charset and library.map_encoding_to_html5(charset, fallback_utf8=False)
        found = codecs.lookup(labelled or library.detect_encoding(body, from_html_meta=True)).name
        encoding = _AS_BROWSERS_READ.get(found, found)
    html = body.decode(encoding, errors="replace").removeprefix("\ufeff")
    # As HTML, <script/> would make a script of the rest of the page.
    return _EMPTY_ELEMENT.sub(r"<\1></\1>", html) if is_xml else html


def _is_utf8(body: bytes) -> bool:
    """Return whether a page has characters that only UTF-8 would give. A crawler may have cut off the last."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(body).isascii()
    except UnicodeDecodeError:
        return False
