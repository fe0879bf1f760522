"""All guessing about a file: its compression, format and CSV header. Content decides; the suffix breaks ties."""

import codecs
import json
import re
from dataclasses import replace

import pydantic_core

from shardmill.errors import SourceError
from shardmill.sources.columns import ReadRequest, match_path
from shardmill.sources.content import HEAD, Dialect, SourceBytes, take
from shardmill.sources.detect.csv_header import NO_DELIMITER, find_header
from shardmill.sources.files import stem_and_suffix
from shardmill.sources.formats import FORMATS

_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(.*\n)*?oid sha256:")
_CODECS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_BY_SUFFIX = {suffix: name for name, found in FORMATS.items() for suffix in found.suffixes}


def detect(content: SourceBytes, request: ReadRequest) -> Dialect:
    start = take(content.load_head().peek(), 16)
    codec = next((name for name, magic in _CODECS.items() if magic.match(start)), None)
    head = take(content.decompressed(content.peek(), codec), HEAD)
    if not head:
        return Dialect("empty")
    if _POINTER.match(head):
        raise SourceError(
            {content.url: "is a Git LFS pointer, not the file itself. Run git lfs pull in its repository."}
        )
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")) or head[257:263] in (b"ustar\0", b"ustar "):
        return Dialect("zip" if head.startswith(b"PK") and head[257:262] != b"ustar" else "tar", codec)
    given, name = request.options.format, content.file.name
    suffix = stem_and_suffix(name.partition("?")[0] if content.location.is_web else name)[1]
    named = _BY_SUFFIX.get(suffix) if given == "auto" else _BY_SUFFIX.get(given, given)
    binary = next((name for name, found in FORMATS.items() if found.magic and head.startswith(found.magic)), None)
    if binary == "warc" and given in ("auto", "warc"):
        first_page = re.search(rb"(?im)^WARC-Type: *(conversion|response|resource)", head)
        return Dialect(
            "wet" if (first_page[1].lower() == b"conversion" if first_page else suffix == "wet") else "warc", codec
        )
    if binary and given in ("auto", "arrow"):
        return Dialect(binary, codec)

    marked = json.detect_encoding(head)  # only its answers for a BOM are taken, and none of its guesses
    charset = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else request.options.encoding or "utf-8"
    bom = 3 if marked == "utf-8-sig" else 0
    dialect = Dialect("text", codec, codecs.lookup(charset).name.removesuffix("-sig"), bom=bom)
    head = take(content.text(dialect, content.peek()), HEAD - bom)
    if (
        named
        and (FORMATS[named].magic or named == "wet")
        and not (given == "auto" and head.lstrip().startswith((b"{", b"[")))
    ):
        return Dialect(named, codec)
    whole = len(head) < HEAD - bom
    if b"\r" in head and b"\n" not in head and (whole or b"\r" in head[:-1]):
        dialect = replace(dialect, newline=b"\r")
    if given != "text":
        _refuse_binary(content.url, head, known_text=named is not None)
    if given in ("auto", "json") and (found := _json_format(head, dialect.newline, whole, named == "jsonl")):
        # A transform that was written to unpack such an object must go on getting it.
        may_be_table = given == "auto" and suffix not in ("jsonl", "ndjson") and not request.options.transform
        if may_be_table and not request.values_only and _may_hold_table(head, request.header_hints[0]):
            return replace(dialect, format="json-table", otherwise=found)
        return replace(dialect, format=found)
    if named in ("csv", None):
        tabs = "tsv" in (suffix, given)
        header = find_header(content.url, head, whole, request, tabs=tabs, must=named == "csv", newline=dialect.newline)
        if header is None and named == "csv" and not whole:
            cause = "has no header row that ends in its first 64 KiB. Check --format, or save it with fewer columns."
            raise SourceError({content.url: cause})
        if header or named == "csv":
            return replace(dialect, format="csv" if header else "empty", header=header)
    return replace(dialect, format=named or "text")


def describe(dialect: Dialect, request: ReadRequest) -> str:
    """What was guessed, for the user to check."""
    parts = [FORMATS[dialect.format].title]
    if dialect.format == "text":
        parts.append(f"a record for each {request.options.text_unit}")
    if header := dialect.header:
        parts.append("one column" if header.delimiter == NO_DELIMITER else f"{header.delimiter!r} between cells")
        parts.append(f"the header on line {header.lines}" if header.lines else "no header")
    return ", ".join(parts + [f"in {dialect.charset}"] * (dialect.charset != "utf-8"))


def _may_hold_table(head: bytes, text_column: str) -> bool:
    """Whether it starts with an object that is no plain record, and may be the only one. Its reader finds out."""
    text = head.decode(errors="replace").strip()
    try:
        first, end = json.JSONDecoder().raw_decode(text)
        if end < len(text):
            return False
    except (ValueError, RecursionError):
        try:
            first = pydantic_core.from_json(text, allow_partial=True)
        except ValueError:
            return False
    if not isinstance(first, dict):
        return False
    nested = {name for name, value in first.items() if isinstance(value, dict | list)}
    path = match_path(text_column, first)
    return path[0] in nested if path else bool(nested)


def _refuse_binary(url: str, head: bytes, known_text: bool) -> None:
    start = head[:4096]
    if start.count(b"\0") > (len(start) // 8 if known_text else len(start) // 1000):
        cause = "holds NUL bytes, so it is binary, or UTF-16 with no BOM. "
        remedy = "Pass --encoding utf-16-le (or -be) for the latter, or --format text to read it as it is."
        raise SourceError({url: cause + remedy})


def _json_format(head: bytes, newline: bytes, whole: bool, named: bool) -> str | None:
    """jsonl for one value a line; json for an array, or for values that span lines."""
    body = head.lstrip()
    if not re.match(rb"[\[{]" if named else rb'(\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*\]\s*$', body):
        return None
    lines = [line for line in body.split(newline, 20)[: 20 if whole else -1] if line.strip()]
    objects = sum(line.startswith(b"{") and _is_json(line) for line in lines)
    if body.startswith(b"["):
        return "jsonl" if objects and _is_json(lines[0]) else "json"
    spans_lines = bool(lines) and not _is_json(lines[0]) and 2 * objects < len(lines)
    continues = len(lines) > 1 and not lines[1].startswith(b"{")
    return "json" if spans_lines and (continues or lines[0].rstrip().endswith(b"[")) else "jsonl"


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True
