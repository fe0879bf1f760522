"""All guessing about a file: its compression, format and CSV header. Content decides, and the suffix breaks ties.

Guesses are made from the *head*, which is the file's first 64 KiB once it has been decompressed.
"""

import codecs
import json
import re
from dataclasses import dataclass, replace

from shardmill.errors import SourceError
from shardmill.sources.columns import Pages, ReadRequest
from shardmill.sources.compression import MAGIC_SIZE, find_compression
from shardmill.sources.content import HEAD, Dialect, SourceBytes, first_bytes
from shardmill.sources.detect.csv_header import NO_DELIMITER, find_header
from shardmill.sources.detect.head import TextHead
from shardmill.sources.detect.json_format import find_json_format, may_hold_table
from shardmill.sources.detect.repository_file import BINARY, why_passed_over
from shardmill.sources.files import stem_and_suffix
from shardmill.sources.formats import FORMATS
from shardmill.sources.formats.html import PAGE_SUFFIXES
from shardmill.sources.formats.warc_records import ARC_START, WARC_START

_BY_SUFFIX = {suffix: name for name, found in FORMATS.items() for suffix in found.suffixes}
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(.*\n)*?oid sha256:")
_FIRST_CRAWLED_PAGE = re.compile(rb"(?im)^WARC-Type: *(conversion|response|resource)")
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_TAR_MAGIC = (b"ustar\0", b"ustar ")
_TAR_MAGIC_OFFSET = 257
_BYTES_SEARCHED_FOR_NUL = 4096


@dataclass(frozen=True)
class _Hints:
    """What is said of a file's format, apart from its content."""

    flag: str  # The value of --format.
    suffix: str

    @property
    def is_auto(self) -> bool:
        return self.flag == "auto"

    @property
    def format(self) -> str | None:
        """The name in `FORMATS` that the flag stands for, or without a flag, the suffix."""
        return _BY_SUFFIX.get(self.suffix) if self.is_auto else _BY_SUFFIX.get(self.flag, self.flag)


def detect(content: SourceBytes, request: ReadRequest) -> Dialect:
    """Work out how to read a file. This consumes none of it."""
    request = request.for_file(content.file)
    if content.file.row:
        return Dialect("listed-row")
    content.load_head()
    if content.file.in_repository:
        try:
            return _detect_in_repository(content, request)
        except SourceError as error:
            if content.url not in error.causes:  # The fault is its archive's.
                raise
            return Dialect("passed over", reason=BINARY)  # It only starts as compressed text does.
    compression = find_compression(first_bytes(content.peek(), MAGIC_SIZE))
    head = first_bytes(content.decompressed(content.peek(), compression), HEAD)
    if not head:
        return Dialect("empty")
    if _LFS_POINTER.match(head):
        cause = "is a Git LFS pointer, not the file itself. Run git lfs pull in its repository."
        raise SourceError({content.url: cause})

    if request.options.format == "webdataset":
        if _archive_format(head) != "tar":
            raise SourceError(
                {content.url: "is no tar archive, as --format webdataset says. Leave it out with --exclude."}
            )
        return Dialect("webdataset", compression)

    hints = _Hints(flag=request.options.format, suffix=_suffix(content))
    if by_magic := _archive_format(head) or _binary_format(head, hints):
        return Dialect(by_magic, compression)
    if _is_page(hints, request):
        return Dialect("html", compression)

    dialect = _text_dialect(head, compression, request.options.encoding)
    text_size = HEAD - dialect.bom
    text = first_bytes(content.text(dialect, content.peek()), text_size)
    if hints.format and _is_said_to_be_binary(text, hints):
        # It lacks the magic bytes, and the format's reader will say what is wrong with it.
        return Dialect(hints.format, compression)
    return _detect_text_format(TextHead(content.url, text, is_whole=len(text) < text_size), dialect, hints, request)


def describe(dialect: Dialect, request: ReadRequest) -> str:
    """Return what was guessed, for the user to check."""
    phrases = [FORMATS[dialect.format].title]
    if dialect.format == "text":
        phrases.append(f"a record for each {request.options.text_unit}")
    if header := dialect.header:
        phrases.append("one column" if header.delimiter == NO_DELIMITER else f"{header.delimiter!r} between cells")
        phrases.append(f"the header on line {header.lines}" if header.lines else "no header")
    if dialect.charset != "utf-8":
        phrases.append(f"in {dialect.charset}")
    return ", ".join(phrases)


def _detect_in_repository(content: SourceBytes, request: ReadRequest) -> Dialect:
    """Return the dialect of a repository's file, which is plain text unless it is passed over."""
    compression = find_compression(first_bytes(content.peek(), MAGIC_SIZE))
    head = first_bytes(content.decompressed(content.peek(), compression), HEAD)
    if not head:
        return Dialect("empty")
    if _LFS_POINTER.match(head):
        return Dialect("passed over", reason="they are Git LFS pointers")
    dialect = _text_dialect(head, compression, request.options.encoding)
    text_size = HEAD - dialect.bom
    text = first_bytes(content.text(dialect, content.peek()), text_size)
    if reason := why_passed_over(text):
        return Dialect("passed over", reason=reason)
    return replace(dialect, newline=TextHead(content.url, text, is_whole=len(text) < text_size).newline)


def _suffix(content: SourceBytes) -> str:
    name = content.file.name
    if content.location.is_web:
        name, _, _query = name.partition("?")
    _, suffix = stem_and_suffix(name)
    return suffix


def _archive_format(head: bytes) -> str | None:
    # A tar file starts with the name of its first member, which may look like anything.
    if head.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
        return "tar"
    return "zip" if head.startswith(_ZIP_MAGIC) else None


def _binary_format(head: bytes, hints: _Hints) -> str | None:
    """Return the format whose magic bytes the file starts with, unless --format overrules that."""
    name = next((name for name, found in FORMATS.items() if found.magic and head.startswith(found.magic)), None)
    if WARC_START.match(head) or ARC_START.match(head):  # These include the drafts of WARC, such as 0.18.
        name = "warc"
    if name == "warc" and hints.flag in ("auto", "warc"):
        first_page = _FIRST_CRAWLED_PAGE.search(head)
        holds_text = first_page[1].lower() == b"conversion" if first_page else hints.suffix == "wet"
        return "wet" if holds_text else "warc"
    # --format arrow stands for two formats, a stream and a file.
    return name if hints.flag in ("auto", "arrow") else None


def _is_page(hints: _Hints, request: ReadRequest) -> bool:
    """Return whether a file is one web page. Someone who gives --text-unit means it to be plain text."""
    if hints.flag == "html":
        return True
    is_meant_as_text = request.pages is Pages.RAW or request.options.text_unit != "line"
    return hints.is_auto and hints.suffix in PAGE_SUFFIXES and not is_meant_as_text


def _is_said_to_be_binary(text: bytes, hints: _Hints) -> bool:
    """Return whether the flag or the suffix names a binary format. A suffix is not believed of what looks like JSON."""
    if hints.is_auto and text.lstrip().startswith((b"{", b"[")):
        return False
    return hints.format == "wet" or (hints.format is not None and FORMATS[hints.format].magic is not None)


def _text_dialect(head: bytes, compression: str | None, encoding: str | None) -> Dialect:
    """Return the dialect of plain text in the file's charset. A BOM overrules --encoding."""
    # Only the answers that `json` gives for a BOM are taken, and none of its guesses.
    by_bom = json.detect_encoding(head)
    charset = by_bom if by_bom in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
    return Dialect(
        "text",
        compression,
        charset=codecs.lookup(charset).name.removesuffix("-sig"),
        bom=len(codecs.BOM_UTF8) if by_bom == "utf-8-sig" else 0,
    )


def _detect_text_format(head: TextHead, dialect: Dialect, hints: _Hints, request: ReadRequest) -> Dialect:
    dialect = replace(dialect, newline=head.newline)
    if hints.flag != "text":
        _refuse_binary(head, is_said_to_be_text=hints.format is not None)

    if hints.flag in ("auto", "json"):
        json_format = find_json_format(head, is_said_to_be_json=hints.format == "jsonl")
        if json_format and _may_be_json_table(head, hints, request):
            return replace(dialect, format="json-table", fallback_format=json_format)
        if json_format:
            return replace(dialect, format=json_format)

    if hints.format in ("csv", None):
        is_said_to_be_csv = hints.format == "csv"
        prefers_tabs = "tsv" in (hints.suffix, hints.flag)
        header = find_header(head, request, is_said_to_be_csv=is_said_to_be_csv, prefers_tabs=prefers_tabs)
        if header:
            return replace(dialect, format="csv", header=header)
        if is_said_to_be_csv and head.is_whole:
            return replace(dialect, format="empty")
        if is_said_to_be_csv:
            cause = "has no header row that ends in its first 64 KiB. Check --format, or save it with fewer columns."
            raise SourceError({head.url: cause})
    return replace(dialect, format=hints.format or "text")


def _may_be_json_table(head: TextHead, hints: _Hints, request: ReadRequest) -> bool:
    if not hints.is_auto or hints.suffix in ("jsonl", "ndjson") or request.values_only:
        return False
    return may_hold_table(head, text_column=request.header_hints[0])


def _refuse_binary(head: TextHead, is_said_to_be_text: bool) -> None:
    start = head.data[:_BYTES_SEARCHED_FOR_NUL]
    most_nuls = len(start) // 8 if is_said_to_be_text else len(start) // 1000
    if start.count(b"\0") > most_nuls:
        cause = "holds NUL bytes, so it is binary, or UTF-16 with no BOM."
        remedy = "Pass --encoding utf-16-le (or -be) for the latter, or --format text to read it as it is."
        raise SourceError({head.url: f"{cause} {remedy}"})
