"""Read JSON arrays, and objects that span lines, by rewriting them on the fly as JSON Lines."""

from collections.abc import Iterable, Iterator

import numpy as np

from shardmill.errors import SourceError
from shardmill.format.arrays import Array
from shardmill.sources.blocks import LF, FilePosition
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.formats.jsonl import CASE_BIT, parse_blocks
from shardmill.sources.formats.line_cutter import cut_lines

_QUOTE = ord('"')
_COMMA = ord(",")
_SPACE = ord(" ")
_CONTROL_CHARACTER = 1


class UnbalancedError(SourceError):
    """The brackets or quotes of a JSON file don't pair up."""


def read_json(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield the records of a whole file. JSON is never read in ranges, so `start` and `end` are not used."""
    return parse_record_lines(as_lines(content.text(dialect), content.url), content.url, request)


def parse_record_lines(lines: Iterable[bytes], url: str, request: ReadRequest) -> Parsed:
    """Parse JSON Lines that were made from some other JSON. Its positions count records, since its lines are ours."""
    return parse_blocks(cut_lines(lines, FilePosition(url, "record"), request.record_limit), request)


def as_lines(chunks: Iterable[bytes], url: str) -> Iterator[bytes]:
    """Yield chunks in which each element of a top-level array, and each top-level object, has a line of its own."""
    rewriter = _Rewriter(url)
    for chunk in chunks:
        yield rewriter.rewrite(chunk)
    if rewriter.depth or rewriter.in_string:
        raise UnbalancedError({url: "is cut off or has an unbalanced quote: its JSON never closes. Copy or mend it."})


class _Rewriter:
    """The rewriter of one file's chunks. It follows only strings and brackets, and leaves the rest to the parser."""

    def __init__(self, url: str) -> None:
        self.depth = 0
        self.in_string = False
        self._url = url
        self._ended_in_escape = False  # Whether the last chunk ended with a backslash that escapes the next byte.
        self._in_array = False  # Whether the top-level value that is open is an array.

    def rewrite(self, chunk: bytes) -> bytes:
        view = np.frombuffer(self._without_escapes(chunk), np.uint8)
        as_braces = view | CASE_BIT  # This turns [ and ] into { and }.
        # A *mark* is the offset of a byte that matters: a bracket, a brace, a comma or a line end.
        marks = np.flatnonzero((as_braces == ord("{")) | (as_braces == ord("}")) | (view == _COMMA) | (view == LF))
        is_quoted = self._find_quoted(marks, view)

        output = np.frombuffer(chunk, np.uint8).copy()
        is_line_end = view[marks] == LF
        output[marks[is_line_end & ~is_quoted]] = _SPACE
        # A raw line end within a string is invalid, and must stay so.
        output[marks[is_line_end & is_quoted]] = _CONTROL_CHARACTER
        marks = marks[~is_quoted]
        if len(marks) == 0:
            return output.tobytes()
        return self._break_lines(output, marks).tobytes()

    def _without_escapes(self, chunk: bytes) -> bytes:
        """Blank out escaped quotes and backslashes, so that every quote that remains opens or closes a string."""
        if self._ended_in_escape and chunk[:1] in b'"\\':
            chunk = b"_" + chunk[1:]
        blanked = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._ended_in_escape = blanked.endswith(b"\\")
        return blanked

    def _find_quoted(self, marks: Array, view: Array) -> Array:
        """Return whether each mark is within a string, and note whether the chunk ends in one."""
        quotes = np.flatnonzero(view == _QUOTE)
        follows_odd_quotes = np.searchsorted(quotes, marks) % 2 == 1
        is_quoted: Array = follows_odd_quotes != self.in_string
        if len(quotes) % 2 == 1:
            self.in_string = not self.in_string
        return is_quoted

    def _break_lines(self, output: Array, marks: Array) -> Array:
        """End a line after each record, and blank out what stands between records. `marks` are all outside strings."""
        found = output[marks]
        opens = (found | CASE_BIT) == ord("{")
        closes = (found | CASE_BIT) == ord("}")
        is_comma = found == _COMMA
        depth_after = self.depth + np.cumsum(opens) - np.cumsum(closes)
        if depth_after.min() < 0:
            raise UnbalancedError({self._url: "is not valid JSON: it closes a bracket that it never opened. Mend it."})

        opens_top = opens & (depth_after == 1)
        closes_top = closes & (depth_after == 0)
        # The first item is for the value that an earlier chunk opened. Each mark then takes that of its own top value.
        top_values_are_arrays = np.concatenate([[self._in_array], found[opens_top] == ord("[")])
        in_array = top_values_are_arrays[np.cumsum(opens_top)]
        self.depth = int(depth_after[-1])
        self._in_array = bool(in_array[-1])

        between_top_values = is_comma & (depth_after == 0)
        ends_an_element = in_array & (closes_top | (is_comma & (depth_after == 1)))
        output[marks[(opens_top & in_array) | between_top_values]] = _SPACE
        output[marks[ends_an_element]] = LF
        # A top-level object needs its closing brace, so its line end is put in after that.
        return np.insert(output, marks[closes_top & ~in_array] + 1, LF)
