"""A source file's dialect, and its bytes: in bounded chunks, fetched ahead, decompressed and in UTF-8."""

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
HEAD = 64 * KIB
_SMALL_FILE = MIB
_REQUEST = 3 * MIB

# An undecodable byte becomes one that is invalid in UTF-8 too, so only its own record is rejected.
codecs.register_error("shardmill.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    delimiter: str
    size: int  # the bytes before the first record
    lines: int
    spaced: bool  # whether a space follows each delimiter, as in "id, text", and so is no part of the cell


@dataclass(frozen=True)
class Dialect:
    format: str  # a name in FORMATS, or "empty"
    compression: str | None = None
    charset: str = "utf-8"
    newline: bytes = b"\n"
    bom: int = 0  # the bytes to pass over at the start of UTF-8
    header: Header | None = None
    otherwise: str = ""  # for json-table: the format if it turns out to hold plain records


@dataclass
class LineCount:
    """The lines, or other records, that a reader has passed."""

    passed: int = 0


class SourceBytes:
    def __init__(self, file: SourceFile, options: dict[str, Any], budget: Budget, *, bulk: bool = False) -> None:
        """`bulk` lets chunks grow with the memory. It is not for a caller whose result depends on where they end."""
        self.file, self.url, self.budget, self._bulk = file, file.url, budget, bulk
        self.location = Location(file.url, options)
        self.consumed = 0  # the stored bytes handed out so far, for progress
        self.reached = 0  # the end of the last chunk handed out
        self.lines = LineCount()  # in the range that is read
        self.read_as: Counter[str] = Counter()  # how the file, or each of its members, was read
        self.warning: str | None = None
        self._head: bytes | None = None

    def load_head(self) -> "SourceBytes":
        """Fetch the file's start, or all of a small one, so that reading it needs no further request."""
        if self.file.seekable and self._head is None:
            self._head = self.location.read_range(0, self.file.size if self.file.size <= _SMALL_FILE else HEAD)
        return self

    def read(self, start: int, end: int) -> bytes:
        if self._head is not None and end <= len(self._head):
            return self._head[start:end]
        return self.location.read_range(start, end)

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        end = self.file.size if end is None else end
        scale = self.budget.read_scale
        chunk, request = (scale if self._bulk else 1) * CHUNK, scale * _REQUEST
        requests: Iterator[bytes]
        if not self.file.seekable:
            requests = self.stream(chunk)
        elif self.location.is_local or end - start <= chunk:
            requests = (self.read(at, min(at + chunk, end)) for at in range(start, end, chunk))
        else:
            requests = map_ahead(lambda at: self.read(at, min(at + request, end)), range(start, end, request), scale)
        self.reached = start
        for data in requests:
            for at in range(0, len(data), chunk):
                self.consumed += min(chunk, len(data) - at)
                self.reached += min(chunk, len(data) - at)
                beat()
                yield data[at : at + chunk]

    def stream(self, block: int) -> Iterator[bytes]:
        """A file that can't be read in ranges, from its start."""
        return self.location.stream(block)

    def peek(self, start: int = 0) -> Iterator[bytes]:
        """Chunks that start small and are fetched only when asked for."""
        if not self.file.seekable:
            yield from self.stream(HEAD)
            return
        step = HEAD
        while start < self.file.size:
            yield self.read(start, min(start + step, self.file.size))
            start, step = start + step, min(step * 4, CHUNK)

    @cached_property
    def kind(self) -> str:
        suffixes = re.search(r"(\.[a-z]\w{0,7})?(\.(gz|gzip|zstd?|bz2|xz))?(?=$|\?)", self.file.name.lower())
        return (suffixes and suffixes[0]) or "no suffix"

    def describe(self, how: str) -> None:
        self.read_as = Counter([f"{self.kind} as {how}"])

    def decompressed(self, chunks: Iterator[bytes], compression: str | None) -> Iterator[bytes]:
        return decompress(chunks, compression, self.url, self.budget) if compression else chunks

    def text(self, dialect: Dialect, chunks: Iterator[bytes] | None = None) -> Iterator[bytes]:
        """The file, or these chunks from its start, as UTF-8 with no BOM."""
        chunks = self.decompressed(chunks or self.chunks(), dialect.compression)
        if dialect.charset == "utf-8":  # it stays bytes, and each format's parser checks it record by record
            yield from drop(chunks, dialect.bom)
            return
        try:
            for text in codecs.iterdecode(chunks, dialect.charset, "shardmill.mark"):
                yield text.encode("utf-8", "surrogateescape")
        except UnicodeError as error:
            raise SourceError({self.url: f"is not {dialect.charset}: {error}. Pass the right --encoding."}) from error

    def random_access(self, compression: str | None) -> tuple[int, Callable[[int, int], bytes]]:
        """For a format that is read from its footer: its size, and a function that takes an offset and a size."""
        if self.file.seekable and not compression:
            return self.file.size, self._read_page
        buffer = io.BytesIO()
        for chunk in self.decompressed(self.chunks(), compression):
            if buffer.write(chunk) and not self.budget.fits(buffer.tell(), WHOLE_FILE_SHARE):
                remedy = "Copy it to a disk or S3" if self.location.is_web and not compression else "Unpack it"
                if not compression and self.file.size:
                    remedy += f", or pass --worker-memory {size_flag(self.file.size * WHOLE_FILE_SHARE)}"
                raise TooLargeError({self.url: f"must be read from its end, and is too large to hold. {remedy}."})
        whole = buffer.getvalue()
        return len(whole), lambda at, size: whole[at : at + size]

    def _read_page(self, at: int, size: int) -> bytes:
        self.check_fits("a batch or page", size, size, "save it in smaller batches")
        self.consumed += size
        return self.read(at, at + size)

    def check_fits(self, what: str, size: int, memory: int, remedy: str) -> None:
        """Refuse a part of the file that must be read whole, before it is."""
        if not self.budget.has_room(memory):
            cause = f"has {what} of {format_size(size)}, which must be read whole."
            raise TooLargeError(
                {self.url: f"{cause} Pass --worker-memory {size_flag(self.budget.needed(memory))}, or {remedy}."}
            )


def take(chunks: Iterable[bytes], size: int) -> bytes:
    data = b""
    for chunk in chunks:
        if len(data := data + chunk) >= size:
            break
    return data[:size]


def drop(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    for chunk in chunks:
        if size < len(chunk):
            yield chunk[size:]
        size = max(size - len(chunk), 0)


class ChunkFile(io.RawIOBase):
    """Chunks as a file that is read once from start to end. It can seek only forwards."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest, self._at = filter(None, chunks), memoryview(b""), 0
        self.last_read = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        offset += self._at if whence else 0
        while self._at < offset and self.read(min(offset - self._at, CHUNK)):
            pass
        return self._at

    def at_end(self) -> bool:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        return not self._rest

    def read(self, size: int = -1) -> bytes:
        if (
            size
            and not self.at_end()
            and isinstance(whole := self._rest.obj, bytes)
            and len(whole) == len(self._rest) == size
        ):
            data, self._rest = whole, memoryview(b"")
        else:
            out = io.BytesIO()
            while out.tell() < size and not self.at_end():
                self._rest = self._rest[out.write(self._rest[: size - out.tell()]) :]
            data = out.getvalue()
        self._at, self.last_read = self._at + len(data), data
        return data
