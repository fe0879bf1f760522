"""Work out how a file is written from its first bytes. Content decides; the extension breaks ties."""

import codecs
import json
import re
from dataclasses import dataclass, replace

from shardmill.errors import SourceError
from shardmill.sources import compression
from shardmill.sources.content import HEAD, Content, take
from shardmill.sources.csv_header import Header, find_header
from shardmill.sources.records import Request

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow-stream"}
_BY_SUFFIX = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "csv": "csv",
    "tsv": "csv",
    "parquet": "parquet",
    "arrow": "arrow-stream",
}


@dataclass(frozen=True)
class Dialect:
    format: str
    """jsonl, json, csv, text, parquet, arrow, arrow-stream or empty."""
    compression: str | None = None
    encoding: str = "utf-8"
    newline: bytes = b"\n"
    bom: int = 0
    header: Header | None = None

    def can_split(self, request: Request) -> bool:
        by_line = self.format == "text" and request.options.text_unit == "line"
        in_ranges = by_line or self.format in ("jsonl", "csv", "parquet", "arrow")
        return in_ranges and not self.compression and self.encoding == "utf-8"


def sniff(content: Content, request: Request) -> Dialect:
    codec = compression.detect(take(content.load_head().peek(), 16))
    head = take(content.plain(content.peek(), codec), HEAD)
    given = request.options.format
    name = content.file.name.lower().partition("?")[0]
    suffix = (name.rpartition(".")[0] if name.endswith(compression.SUFFIXES) else name).rpartition(".")[2]
    if not head:
        return Dialect("empty")
    binary = next((found for magic, found in _BINARY.items() if head.startswith(magic)), None)
    if given == "parquet" or (given == "auto" and binary) or given == "arrow":
        return Dialect("parquet" if given == "parquet" else binary or "arrow-stream", codec)

    encoding = next((found for bom, found in _BOMS.items() if head.startswith(bom)), None)
    encoding = encoding or codecs.lookup(request.options.encoding or "utf-8").name.removesuffix("-sig")
    if encoding != "utf-8":
        head = take(content.plain(content.peek(), codec, encoding), HEAD)
    whole = len(head) < HEAD
    bom = 3 if head.startswith(codecs.BOM_UTF8) else 0
    head = head[bom:]
    newline = b"\r" if b"\r" in head and b"\n" not in head and (whole or b"\r" in head[:-1]) else b"\n"
    dialect = Dialect("text", codec, encoding, newline, bom)
    named = _BY_SUFFIX.get(suffix) if given == "auto" else _BY_SUFFIX.get(given, given)
    if given == "auto" and named in ("parquet", "arrow-stream") and not head.lstrip().startswith((b"{", b"[")):
        return Dialect(named, codec)
    if given != "text":
        _refuse_binary(content.url, head, known_text=named is not None)
    if given in ("auto", "json") and (found := _json_format(head, newline, whole, named == "jsonl")):
        return replace(dialect, format=found)
    if named in ("csv", None):
        tabs = "tsv" in (suffix, given)
        header = find_header(head, whole, request, tabs=tabs, must=named == "csv", newline=newline)
        if header is None and named == "csv" and not whole:
            raise SourceError({content.url: "has no header row in its first 64 KiB. Check --format."})
        if header or named == "csv":
            return replace(dialect, format="csv" if header else "empty", header=header)
    return replace(dialect, format=named or "text")


def _refuse_binary(url: str, head: bytes, known_text: bool) -> None:
    if head.startswith(b"PK\x03\x04") or head[257:262] == b"ustar":
        raise SourceError({url: "is an archive or a workbook. Unpack it, or save it as CSV."})
    start = head[:4096]
    if start.count(b"\0") > (len(start) // 8 if known_text else len(start) // 1000):
        raise SourceError(
            {
                url: "holds NUL bytes, so it is binary, or UTF-16 with no BOM. "
                "Pass --encoding utf-16-le (or -be) for the latter, or --format text to read it as it is."
            }
        )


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
