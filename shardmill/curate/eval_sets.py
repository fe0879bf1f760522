"""Read every text of a test set's file, whatever its format and its columns."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from shardmill.chat.cells import parse_cell
from shardmill.common.text import inert
from shardmill.errors import UsageError
from shardmill.format.receipt import Reject
from shardmill.options import ReadOptions
from shardmill.records.batch import Records, as_list
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import SourceBytes
from shardmill.sources.files import SourceFile
from shardmill.sources.read import FileRange, read_range
from shardmill.sources.rejects import NotUtf8

_LONGEST_NAME = 24
"""A longer key of an object is taken for a text, as where questions are the keys of their answers."""
_WRAPPED_AT = 80
"""A paragraph whose lines all have at most this many characters is taken for one item that was wrapped."""


def read_test_texts(file: SourceFile, open_file: Callable[[SourceFile], SourceBytes]) -> Iterator[list[str]]:
    """Yield a file's texts in batches. A record that can't be read is an error, since it would go unmatched."""
    has_plain_text = False
    for item in _read_values(open_file(file), ReadOptions()):
        if isinstance(item, Reject):
            cause = "it is not UTF-8. Save it as that" if isinstance(item, NotUtf8) else f"{item.reason}. Mend it"
            raise UsageError(f"{item.position} of {inert(item.file)} can't be read: {inert(cause)}.")
        has_plain_text |= item.source_format == "text"
        yield _texts_in(item)
    if not has_plain_text:
        return
    # Plain text was read by line. An item may also be a paragraph of wrapped lines.
    for item in _read_values(open_file(file), ReadOptions(text_unit="paragraph")):
        if isinstance(item, Records):
            yield [text for text in _texts_in(item) if _is_wrapped(text)]


def _read_values(content: SourceBytes, options: ReadOptions) -> Parsed:
    return read_range(content, FileRange.whole(content.file), ReadRequest(options, wanted=None, values_only=True))


def _texts_in(records: Records) -> list[str]:
    """Return every string at any depth, also within a cell that holds JSON."""
    texts = []
    waiting: deque[Any] = deque([{name: as_list(column) for name, column in records.columns.items()}])
    while waiting:
        value = waiting.popleft()
        if isinstance(value, dict):
            waiting.extend(value.values())
            waiting.extend(key for key in value if len(str(key)) > _LONGEST_NAME)
        elif isinstance(value, list | tuple):
            waiting.extend(value)
        elif isinstance(value, bytes):
            with suppress(UnicodeDecodeError):  # It may be an image.
                texts.append(value.decode())
        elif isinstance(value, str):
            parsed = parse_cell(value) if value.startswith(("[", "{")) else value
            if isinstance(parsed, str):
                texts.append(value.encode(errors="replace").decode())  # A lone surrogate becomes "?".
            else:
                waiting.append(parsed)
    return texts


def _is_wrapped(paragraph: str) -> bool:
    lines = paragraph.splitlines()
    return len(lines) > 1 and max(map(len, lines)) <= _WRAPPED_AT
