"""All guessing about a file: its compression, format and CSV header. Content decides; the suffix breaks ties."""

import codecs
import csv
import json
import re
from collections import Counter
from dataclasses import dataclass, replace

from shardmill.config import cell_delimiter
from shardmill.errors import SourceError
from shardmill.sources.columns import ReadRequest, match_name
from shardmill.sources.content import HEAD, Dialect, Header, SourceBytes, take
from shardmill.sources.formats import FORMATS

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_CODECS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_BY_SUFFIX = {suffix: name for name, found in FORMATS.items() for suffix in found.suffixes}
_NO_DELIMITER = "\x1f"  # for a file with one column, where a comma is just text
_TITLE_ROWS = 20
_SAMPLE_ROWS = 100


def detect(content: SourceBytes, request: ReadRequest) -> Dialect:
    start = take(content.load_head().peek(), 16)
    codec = next((name for name, magic in _CODECS.items() if magic.match(start)), None)
    head = take(content.decompressed(content.peek(), codec), HEAD)
    if not head:
        return Dialect("empty")
    given, name = request.options.format, content.file.name.lower().partition("?")[0]
    suffix = (name.rpartition(".")[0] if name.endswith(COMPRESSED) else name).rpartition(".")[2]
    named = _BY_SUFFIX.get(suffix) if given == "auto" else _BY_SUFFIX.get(given, given)
    binary = next((name for name, found in FORMATS.items() if found.magic and head.startswith(found.magic)), None)
    if binary and given in ("auto", "arrow"):
        return Dialect(binary, codec)

    marked = json.detect_encoding(head)  # only its answers for a BOM are taken, and none of its guesses
    charset = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else request.options.encoding or "utf-8"
    bom = 3 if marked == "utf-8-sig" else 0
    dialect = Dialect("text", codec, codecs.lookup(charset).name.removesuffix("-sig"), bom=bom)
    head = take(content.text(dialect, content.peek()), HEAD - bom)
    if named and FORMATS[named].magic and not (given == "auto" and head.lstrip().startswith((b"{", b"["))):
        return Dialect(named, codec)
    whole = len(head) < HEAD - bom
    if b"\r" in head and b"\n" not in head and (whole or b"\r" in head[:-1]):
        dialect = replace(dialect, newline=b"\r")
    if given != "text":
        _refuse_binary(content.url, head, known_text=named is not None)
    if given in ("auto", "json") and (found := _json_format(head, dialect.newline, whole, named == "jsonl")):
        return replace(dialect, format=found)
    if named in ("csv", None):
        tabs = "tsv" in (suffix, given)
        header = _find_header(head, whole, request, tabs=tabs, must=named == "csv", newline=dialect.newline)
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


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    end: int  # the number of lines up to and including this row

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _find_header(
    head: bytes, whole: bool, request: ReadRequest, *, tabs: bool, must: bool, newline: bytes
) -> Header | None:
    """Unless the file `must` be CSV, only a table whose header has a wanted column counts as one."""
    raw_lines = head.splitlines(keepends=True)[: None if whole else -1]
    lines = [line.decode(errors="replace") for line in raw_lines]
    delimiters = ["\t", ",", ";", "|"] if tabs else [",", ";", "\t", "|"]
    if lines and (declared := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', lines[0], re.IGNORECASE)):
        delimiters, lines[0], must = [declared[1]], "\n", True
    if given := cell_delimiter(request.options):
        delimiters, must = [given], True

    best: tuple[tuple[bool, bool, float, int], _Row, str] | None = None
    for delimiter in delimiters:
        rows = _parse(lines, delimiter, request.options.no_quotes)
        if not rows:
            continue
        named = _row_with_wanted_name(rows, request.header_hints)
        index = _first_full_row(rows) if named is None else named
        width = len(rows[index].cells)
        agreement = sum(len(row.cells) == width for row in rows[index:]) / len(rows[index:])
        score = (named is not None, width > 1, agreement, width)
        if best is None or score > best[0]:
            best = (score, rows[index], delimiter)
    if best is None:
        return None
    (has_name, has_columns, agreement, _), row, delimiter = best
    if not must and not (has_name and has_columns and agreement >= 0.9):
        return None
    names = tuple(cell if cell.strip() else f"column_{number}" for number, cell in enumerate(row.cells, 1))
    above = b"".join(raw_lines[: row.end])
    spaced = has_columns and all(cell == " " + cell.strip() for cell in row.cells[1:])
    spaced = spaced and any(f"{delimiter} " in line for line in lines[row.end :][:_SAMPLE_ROWS])
    names = tuple(name.strip() for name in names) if spaced else names
    return Header(names, delimiter if has_columns else _NO_DELIMITER, len(above), above.count(newline), spaced)


def _parse(lines: list[str], delimiter: str, no_quotes: bool) -> list[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if no_quotes else csv.QUOTE_MINIMAL)
    rows = []
    for cells in reader:
        if (row := _Row(cells, reader.line_num)).filled:
            rows.append(row)
        if len(rows) == _SAMPLE_ROWS:
            break
    return rows


def _is_title(row: _Row, width: int) -> bool:
    # A spreadsheet pads a title to the table's width with empty cells, and so a row of headings over groups
    # of columns.
    return len(row.cells) != width or row.filled <= max(width // 2, 1)


def _row_with_wanted_name(rows: list[_Row], hints: tuple[str, ...]) -> int | None:
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if any(match_name(hint, row.cells) for hint in hints):
            # A record can hold the word "text" too. It's the header only if all above it are titles.
            titled = all(_is_title(above, len(row.cells)) for above in rows[:index])
            return index if titled and (len(row.cells) > 1 or index <= 3) else None
    return None


def _first_full_row(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    index = next((i for i, row in enumerate(rows[:_TITLE_ROWS]) if not _is_title(row, width)), 0)
    # Without a name to go by, only rows of one cell are safe to take for titles. The exception is the
    # header that pandas writes for an index and one column.
    titles = all(row.filled == 1 and row.cells[0].strip() for row in rows[:index])
    return index if titles else 0
