"""Dropped documents as they are stored: JSON Lines with gzip, and one `Dropped` on each line.

Each shard has such a file of examples. With --keep-dropped it has a second one, with all of its drops in full.
"""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from shardmill.errors import DatasetError, MissingError
from shardmill.format.index import REPAIR, read_checked
from shardmill.format.origins import Within
from shardmill.format.paths import inside
from shardmill.format.receipt import StoredFile
from shardmill.storage import Location

EXAMPLES = 100
"""How many of the documents that were dropped for one reason a version has as examples, if there are so many."""
SHOWN_OF_TEXT = 600
"""The characters that an example has."""
SHOWN_OF_NEAR_DUPLICATE = 10_000
"""The characters that such an example has. It needs more than others, to show where it differs from its original."""

_READ_AT_ONCE = 1 << 22


class Evidence(msgspec.Struct, omit_defaults=True):
    """What shows why a document was dropped."""

    summary: str = ""  # such as "0.034, over the threshold of 0.01"
    value: Any = None  # what a rule measured, or what a condition found
    threshold: Any = None
    passage: str = ""  # the part of the text that is the cause, such as the lines that repeat


class Dropped(msgspec.Struct, omit_defaults=True):
    """A dropped document. Shards from the release of format 2 have only the first six fields."""

    stage: str
    reason: str
    file: str
    position: str
    content: str
    document: int  # its number among the documents of its shard that came to curation
    # These two are its origin as `origins.py` has it. They still hold when the sources have been moved.
    within: Within | None = None
    number: int = 0
    url: str | None = None
    id: str | None = None
    columns: dict[str, Any] = {}  # the kept columns
    evidence: Evidence | None = None


def _as_json_value(value: Any) -> Any:
    is_numpy = hasattr(value, "tolist")
    return value.tolist() if is_numpy else str(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_as_json_value)
_DECODER = msgspec.json.Decoder(Dropped)


def encode_dropped(documents: Iterable[Dropped], level: int = 6) -> bytes:
    """Return a gzip member. A file may be any number of them, end to end."""
    return gzip.compress(_ENCODER.encode_lines(documents), level, mtime=0)


def read_examples(root: Location, file: StoredFile) -> list[Dropped]:
    """Return a shard's examples. Those of one reason are in random order, so any first few are an even sample too."""
    data = read_checked(root, file)
    is_of_format_2 = file.path.endswith(".jsonl")
    return _DECODER.decode_lines(data if is_of_format_2 else gzip.decompress(data))


def read_all_dropped(root: Location, file: StoredFile) -> Iterator[Dropped]:
    """Yield what --keep-dropped has stored of a shard, holding only a block of the file at a time."""
    location = inside(root, file.path)
    stored = location.as_file(file.size)
    try:
        with gzip.open(io.BufferedReader(stored, _READ_AT_ONCE)) as lines:
            yield from map(_DECODER.decode, lines)
    except MissingError:
        raise DatasetError(f"{location} is missing. {REPAIR}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise DatasetError(f"{location} is damaged: {error}. {REPAIR}") from None
