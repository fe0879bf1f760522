"""A source file's bytes, in chunks of bounded size: fetched ahead, decompressed, and turned into UTF-8.

A *chunk* is cut wherever its size says. blocks.py cuts chunks again, into whole records.
"""

import codecs
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardmill.common.text import KIB, MIB, format_size, size_flag
from shardmill.common.threads import map_ahead
from shardmill.common.watchdog import beat
from shardmill.errors import SourceError, TooLargeError
from shardmill.options.budget import WHOLE_FILE_SHARE, Budget
from shardmill.sources.compression import decompress
from shardmill.sources.files import SourceFile
from shardmill.storage import Location

CHUNK = MIB
HEAD = 64 * KIB  # A file's format is guessed from this much of its start.
_SMALL_FILE = MIB
_REMOTE_REQUEST = 3 * MIB
_PEEK_GROWTH = 4

# This finds the last suffix of a name, with that of any compression. A URL's query may follow it.
_SUFFIXES = re.compile(r"(\.[a-z]\w{0,7})?(\.(gz|gzip|zstd?|bz2|xz))?(?=$|\?)")

# With this error handler, an undecodable byte becomes one that is invalid in UTF-8 too.
# So only its own record is rejected.
_MARK_BAD_BYTES = "shardmill.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass(frozen=True, kw_only=True)
class Header:
    """What the start of a CSV file says about the rest."""

    names: tuple[str, ...]
    delimiter: str
    size: int  # The bytes before the first record.
    lines: int  # The lines before the first record.
    spaced: bool  # Whether a space follows each delimiter, as in "id, text", and so is no part of the cell.


@dataclass(frozen=True)
class Dialect:
    """All that has to be known of a file to read it. `detect` works it out from the file's start."""

    format: str  # A name in `FORMATS`, or "empty", "zip", "tar" or "passed over".
    compression: str | None = None
    charset: str = "utf-8"
    newline: bytes = b"\n"
    bom: int = 0  # The bytes to pass over at the start of UTF-8.
    header: Header | None = None
    fallback_format: str = ""  # For "json-table", the format to use if the file turns out to hold plain records.
    reason: str = ""  # For "passed over", why a repository's file is no record.


@dataclass
class LineCount:
    """The number of lines, or other records, that a reader has passed."""

    passed: int = 0


class SourceBytes:
    """One source file, opened for one reading. It hands out bytes, and keeps notes on how the reading went.

    A text format reads through `text` or `chunks`, a format with a footer through `random_access`, and detection
    through `peek`.

    Args:
        options: The fsspec settings of the file's store.
        bulk: Whether chunks may grow with the memory. It is not for a caller whose result depends on where they end.

    Attributes:
        consumed: The stored bytes that have been handed out, for showing progress.
        reached: The offset at which the last chunk ended.
        lines: The lines that have been passed, in the range that is being read.
        read_as: For people, how the file was read. For an archive, it counts the members that were read in each way.
        splits: For an archive, the splits of its members, once it has been opened.
        split_in_hand: The split of the records that are being read. In an archive it changes with the member.
        warning: The first thing in the file that the user should check.
    """

    def __init__(self, file: SourceFile, options: dict[str, Any], budget: Budget, *, bulk: bool = False) -> None:
        self.file = file
        self.url = file.url
        self.budget = budget
        self.location = Location(file.url, options)
        self.consumed = 0
        self.reached = 0
        self.lines = LineCount()
        self.read_as: Counter[str] = Counter()
        self.splits: set[str] = set()
        self.split_in_hand = file.split
        self.warning: str | None = None
        self._bulk = bulk
        self._head: bytes | None = None

    def load_head(self) -> "SourceBytes":
        """Fetch the file's start, or all of a small one, so that reading it needs no further request."""
        if self.file.seekable and self._head is None:
            size = self.file.size if self.file.size <= _SMALL_FILE else HEAD
            self._head = self.location.read_range(0, size)
        return self

    def read(self, start: int, end: int) -> bytes:
        if self._head is not None and end <= len(self._head):
            return self._head[start:end]
        return self.location.read_range(start, end)

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield the stored bytes of a range, and count them as consumed."""
        chunk_size = CHUNK * self.budget.read_scale if self._bulk else CHUNK
        responses = self._fetch(start, self.file.size if end is None else end, chunk_size)
        self.reached = start
        for response in responses:
            for offset in range(0, len(response), chunk_size):
                size = min(chunk_size, len(response) - offset)
                self.consumed += size
                self.reached += size
                beat()
                yield response[offset : offset + size]

    def _fetch(self, start: int, end: int, chunk_size: int) -> Iterator[bytes]:
        """Fetch a range in order. A remote store gets larger requests, and gets them ahead of need."""
        if not self.file.seekable:
            return self.stream(chunk_size)
        is_one_by_one = self.location.is_local or end - start <= chunk_size
        request_size = chunk_size if is_one_by_one else _REMOTE_REQUEST * self.budget.read_scale

        def fetch(offset: int) -> bytes:
            return self.read(offset, min(offset + request_size, end))

        offsets = range(start, end, request_size)
        if is_one_by_one:
            return (fetch(offset) for offset in offsets)
        return map_ahead(fetch, offsets, self.budget.read_scale)

    def stream(self, block: int) -> Iterator[bytes]:
        """Yield a file that can't be read in ranges, from its start, `block` bytes at a time."""
        return self.location.stream(block)

    def peek(self, start: int = 0) -> Iterator[bytes]:
        """Yield chunks that start small, are fetched only when asked for, and don't count as consumed."""
        if not self.file.seekable:
            yield from self.stream(HEAD)
            return
        size = HEAD
        while start < self.file.size:
            yield self.read(start, min(start + size, self.file.size))
            start += size
            size = min(size * _PEEK_GROWTH, CHUNK)

    @cached_property
    def kind(self) -> str:
        """What files like this one are called in a summary, such as ".jsonl.gz"."""
        if self.file.in_repository:
            return "a repository's files"
        suffixes = _SUFFIXES.search(self.file.name.lower())
        return suffixes[0] if suffixes and suffixes[0] else "no suffix"

    def describe(self, how: str) -> None:
        """Note for the summary how the file is being read, in place of any earlier note."""
        self.read_as = Counter([f"{self.kind} as {how}"])

    def decompressed(self, chunks: Iterator[bytes], compression: str | None) -> Iterator[bytes]:
        return decompress(chunks, compression, self.url, self.budget) if compression else chunks

    def text(self, dialect: Dialect, chunks: Iterator[bytes] | None = None) -> Iterator[bytes]:
        """Yield the file, or these chunks from its start, as UTF-8 with no BOM."""
        chunks = self.decompressed(chunks or self.chunks(), dialect.compression)
        if dialect.charset == "utf-8":
            # It stays bytes, and each format's parser checks it record by record.
            yield from skip_bytes(chunks, dialect.bom)
            return
        try:
            for text in codecs.iterdecode(chunks, dialect.charset, _MARK_BAD_BYTES):
                yield text.encode("utf-8", "surrogateescape")
        except UnicodeError as error:
            raise SourceError({self.url: f"is not {dialect.charset}: {error}. Pass the right --encoding."}) from error

    def random_access(self, compression: str | None) -> tuple[int, Callable[[int, int], bytes]]:
        """Return the file's size, and a function that takes an offset and a size and reads those bytes.

        A file that is compressed, or can't be read in ranges, is first read into memory.
        """
        if self.file.seekable and not compression:
            return self.file.size, self._read_page
        whole = self._read_whole(compression)
        return len(whole), lambda offset, size: whole[offset : offset + size]

    def _read_page(self, offset: int, size: int) -> bytes:
        self.check_fits("a batch or page", size=size, memory=size, remedy="save it in smaller batches")
        self.consumed += size
        return self.read(offset, offset + size)

    def _read_whole(self, compression: str | None) -> bytes:
        buffer = io.BytesIO()
        for chunk in self.decompressed(self.chunks(), compression):
            buffer.write(chunk)
            if not self.budget.fits(buffer.tell(), WHOLE_FILE_SHARE):
                remedy = "Copy it to a disk or S3" if self.location.is_web and not compression else "Unpack it"
                if not compression and self.file.size:
                    remedy += f", or pass --worker-memory {size_flag(self.file.size * WHOLE_FILE_SHARE)}"
                raise TooLargeError({self.url: f"must be read from its end, and is too large to hold. {remedy}."})
        return buffer.getvalue()

    def check_fits(self, what: str, size: int, memory: int, remedy: str) -> None:
        """Refuse something in the file that must be read whole, if there is no room for the `memory` that it takes.

        The error calls it `what`, gives its `size`, and offers `remedy` as the other way than more memory.
        """
        if not self.budget.has_room(memory):
            cause = f"has {what} of {format_size(size)}, which must be read whole."
            needed = size_flag(self.budget.needed(memory))
            raise TooLargeError({self.url: f"{cause} Pass --worker-memory {needed}, or {remedy}."})


def first_bytes(chunks: Iterable[bytes], size: int) -> bytes:
    """Return the first `size` bytes of some chunks, and take no more chunks than that needs."""
    data = b""
    for chunk in chunks:
        data += chunk
        if len(data) >= size:
            break
    return data[:size]


def skip_bytes(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Yield some chunks without their first `size` bytes."""
    for chunk in chunks:
        if size < len(chunk):
            yield chunk[size:]
        size = max(size - len(chunk), 0)


class ChunkFile(io.RawIOBase):
    """A file object over some chunks, for a library that reads once from start to end. It can seek only forwards."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.last_read = b""
        self._chunks = filter(None, chunks)
        self._chunk = b""
        self._used = 0  # The bytes of `_chunk` that have been read.
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset if whence == io.SEEK_SET else self._position + offset
        while self._position < target:
            if not self.read(min(target - self._position, CHUNK)):
                break
        return self._position

    def at_end(self) -> bool:
        """Return whether no bytes are left. This takes the next chunk if the current one is used up."""
        if self._used == len(self._chunk):
            self._chunk = next(self._chunks, b"")
            self._used = 0
        return not self._chunk

    def read(self, size: int = -1) -> bytes:
        data = self._take(size) if size > 0 else b""
        if 0 < len(data) < size:
            data = self._extended(data, size)
        self._position += len(data)
        self.last_read = data
        return data

    def _take(self, size: int) -> bytes:
        """Return up to `size` bytes of one chunk. A whole chunk is not copied."""
        if self.at_end():
            return b""
        data = self._chunk[self._used : self._used + size]
        self._used += len(data)
        if self._used == len(self._chunk):
            # A chunk may be large, and shouldn't outlive what the caller does with it.
            self._chunk = b""
            self._used = 0
        return data

    def _extended(self, start: bytes, size: int) -> bytes:
        # Joining a list of chunks would hold a large read twice.
        buffer = io.BytesIO()
        buffer.write(start)
        while buffer.tell() < size and not self.at_end():
            buffer.write(self._take(size - buffer.tell()))
        return buffer.getvalue()
