"""JSON arrays, and objects that span lines, rewritten on the fly as JSON Lines."""

from collections.abc import Iterable, Iterator

import numpy as np

from shardmill.errors import SourceError
from shardmill.sources.blocks import cut_lines
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import Dialect, SourceBytes
from shardmill.sources.formats.jsonl import parse_blocks

_QUOTE, _BACKSLASH, _COMMA, _NEWLINE, _SPACE = b'"\\,\n '


class UnbalancedError(SourceError):
    """Its brackets or quotes don't pair up."""


def read_json(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    lines = as_lines(content.text(dialect), content.url)
    return parse_blocks(cut_lines(lines, content.url, "record", 1, request.record_limit), request)


def as_lines(chunks: Iterable[bytes], url: str) -> Iterator[bytes]:
    """Each element of a top-level array, or each top-level object, on a line of its own."""
    scanner = _Scanner(url)
    for chunk in chunks:
        yield scanner.rewrite(chunk)
    if scanner.depth or scanner.in_string:
        raise UnbalancedError({url: "is cut off or has an unbalanced quote: its JSON never closes. Copy or mend it."})


class _Scanner:
    def __init__(self, url: str) -> None:
        self._url = url
        self.depth = 0
        self.in_string = False
        self._escaped = False  # whether the last chunk ended with a backslash that escapes the next byte
        self._in_array = False  # whether the open top-level value is an array

    def rewrite(self, chunk: bytes) -> bytes:
        # With each escape blanked out, every quote that remains opens or closes a string.
        masked = b"_" + chunk[1:] if self._escaped and chunk[:1] in b'"\\' else chunk
        masked = masked.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = masked.endswith(b"\\")
        view = np.frombuffer(masked, np.uint8)
        quotes = np.flatnonzero(view == _QUOTE)
        folded = view | 32  # brackets become braces
        marks = np.flatnonzero((folded == ord("{")) | (folded == ord("}")) | (view == _COMMA) | (view == _NEWLINE))
        quoted = (np.searchsorted(quotes, marks) + self.in_string) % 2 == 1
        self.in_string ^= len(quotes) % 2 == 1

        out = np.frombuffer(chunk, np.uint8).copy()
        # A raw line end within a string is invalid, and must stay so.
        out[marks] = np.where(view[marks] == _NEWLINE, np.where(quoted, 1, _SPACE), out[marks])
        marks = marks[~quoted]
        change = (folded[marks] == ord("{")).astype(np.int64) - (folded[marks] == ord("}"))
        depths = self.depth + np.cumsum(change)
        if len(marks) == 0:
            return out.tobytes()
        if depths.min() < 0:
            raise UnbalancedError({self._url: "is not valid JSON: it closes a bracket that it never opened. Mend it."})

        opens, closes = (depths == 1) & (change == 1), (depths == 0) & (change == -1)
        in_array = np.concatenate([[self._in_array], view[marks[opens]] == ord("[")])[np.cumsum(opens)]
        self.depth, self._in_array = int(depths[-1]), bool(in_array[-1])
        commas = view[marks] == _COMMA
        out[marks[(opens & in_array) | (commas & (depths == 0))]] = _SPACE
        out[marks[in_array & (closes | (commas & (depths == 1)))]] = _NEWLINE
        return np.insert(out, marks[closes & ~in_array] + 1, _NEWLINE).tobytes()
