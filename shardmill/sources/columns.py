"""What a format's reader is asked for, and how the columns asked for are found in a file."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Literal

import pyarrow as pa

from shardmill.common.text import listed, parse_size
from shardmill.errors import ColumnError, SourceError
from shardmill.format.receipt import Reject
from shardmill.options import ReadOptions
from shardmill.options.known_shapes import flags_for_known_shape
from shardmill.options.shape import ColumnRole
from shardmill.records.batch import Records
from shardmill.sources.files import SourceFile

Parsed = Iterator[Records | Reject]
"""What a format's reader yields."""


class Pages(Enum):
    """What becomes of web pages: the responses in a crawl, and HTML files."""

    AS_TEXT = auto()  # Each is a record whose text is its HTML, for the stage of --extract.
    RAW = auto()  # A response has a body and no text, and an HTML file is plain text.
    UNFORESEEN = auto()  # Planning has found none, so a reader that meets one stops.


@dataclass(frozen=True)
class ColumnRequest:
    """A column that a reader is asked for."""

    name: str
    flag: str  # the option that asked for it, which an error will name
    type: pa.DataType | None = None  # None takes the values as they are read
    need: Literal["record", "file", "none"] = "file"
    """Who must have the column: every record, every file with a header or a schema, or nobody."""
    must_be_seen: bool = False
    """Whether some of the first records must have it. In JSON, nothing else shows that its name is misspelt."""
    is_for_lookup: bool = False
    """Whether it serves only to look records up, so that it is left out wherever reading it is any trouble."""


@dataclass(frozen=True)
class ReadRequest:
    """All that a format's reader is told, beside the file itself."""

    options: ReadOptions
    wanted: tuple[ColumnRequest, ...] | None
    """The columns to read. None asks for every column, as it is."""
    closed: bool = False
    """Whether the wanted columns should be all that there are, so that a file with another would lose data."""
    header_hints: tuple[str, ...] = ()
    """Column names that help to find a header row."""
    values_only: bool = False
    """Whether every value is wanted, under any name. A header row is then a record too."""
    sampling: bool = False
    """Whether the start of the file is enough."""
    pages: Pages = Pages.RAW

    @cached_property
    def record_limit(self) -> int:
        return parse_size(self.options.max_record_size)

    def for_file(self, file: SourceFile) -> "ReadRequest":
        """Return the request with what a Hub dataset's card says of this file."""
        settings = file.settings
        if settings is None:
            return self
        given = {
            "delimiter": settings.delimiter,
            "no_quotes": settings.no_quotes,
            "encoding": settings.encoding,
            "format": "json-table" if settings.field else None,
        }
        options = self.options.model_copy(update={name: value for name, value in given.items() if value})
        # The columns that the card leaves out are no loss.
        return replace(self, options=options, closed=self.closed and settings.columns is None)


def match_name(name: str, names: Collection[str]) -> str | None:
    """Return the name itself if it is among `names`, or else the only one that equals it but for case and spaces."""
    if name in names:
        return name
    close = [other for other in names if other.strip().casefold() == name.strip().casefold()]
    return close[0] if len(close) == 1 else None


def match_path(name: str, names: Collection[str]) -> tuple[str, ...] | None:
    """Return the top-level column that a dotted name starts with, followed by the nested fields below it.

    A column that has the dots in its own name comes first.
    """
    whole = match_name(name, names)
    if whole is not None:
        return (whole,)
    first, *fields = name.split(".")
    top = match_name(first, names)
    return None if top is None else (top, *fields)


def select_columns(url: str, request: ReadRequest, header: list[str]) -> dict[str, tuple[str, ...]]:
    """Return the path of each requested column, in a file that has a header or a schema."""
    counts = Counter(header)
    paths = _find_paths(url, request.wanted, counts)
    used = {path[0] for path in paths.values()}
    unused = [name for name in counts if name not in used]
    if request.closed and unused:
        raise SourceError({url: unexpected_columns(unused) + "."})
    for name in used:
        if counts[name] > 1:
            raise SourceError({url: f'has two columns named "{listed([name])}". Rename one.'})
    return paths


def _find_paths(url: str, wanted: tuple[ColumnRequest, ...] | None, counts: Counter[str]) -> dict[str, tuple[str, ...]]:
    if wanted is None:
        return {name: (name,) for name in counts}
    paths = {}
    for column in wanted:
        path = match_path(column.name, counts)
        if path and not (column.is_for_lookup and counts[path[0]] > 1):
            paths[column.name] = path
        elif column.need != "none":
            raise ColumnError({url: no_column(column, counts)})
    return paths


def no_column(wanted: ColumnRequest, names: Iterable[str]) -> str:
    """Return the message for a missing column. The caller puts the file's name before it."""
    names = list(names)
    problem = f'has no column "{wanted.name}". Its columns: {listed(names)}.'
    if not wanted.flag:
        return problem
    if wanted.flag == ColumnRole.TEXT.flag and (flags := flags_for_known_shape(names)):
        return f"{problem}\nFor fine-tuning, pass {flags}. To tokenize one column as text, pass --text-column NAME."
    return f"{problem}\nPass {wanted.flag} {_likeliest(wanted.name, names)}."


def _likeliest(wanted: str, names: list[str]) -> str:
    """Return the column that the user most likely meant, or a placeholder."""
    clues = (wanted.casefold(), "content", "body")
    for name in names:
        if any(clue in name.casefold() for clue in clues):
            return listed([name])
    return listed(names) if len(names) == 1 else "NAME"


def unexpected_columns(extra: Iterable[str]) -> str:
    """Return the message for columns that would be lost. The caller puts the file's name before it."""
    return f"has columns that the first records lack ({listed(extra)}); list the columns to store with --keep"
