"""A source file's bytes: in bounded chunks, fetched ahead, decompressed and in UTF-8."""

import codecs
import io
from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.errors import SourceError
from shardmill.sources.compression import decompress
from shardmill.sources.listing import SourceFile
from shardmill.storage import Location
from shardmill.text import KIB, MIB, format_size, size_flag
from shardmill.threads import map_ahead

CHUNK = MIB
HEAD = 64 * KIB
_SMALL_FILE = MIB
_REQUEST = 3 * MIB
_ROOMY = 768 * MIB
"""With this much memory, requests and bulk chunks are doubled, and two requests run ahead."""

# An undecodable byte becomes one that is invalid in UTF-8 too, so only its own record is rejected.
codecs.register_error("shardmill.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class Content:
    def __init__(self, file: SourceFile, options: dict[str, Any], memory: int, *, bulk: bool = False) -> None:
        """`bulk` lets chunks grow with the memory. It is not for a caller whose result depends on where they end."""
        self.file, self.url, self.memory, self._bulk = file, file.url, memory, bulk
        self.location = Location(file.url, options)
        self.consumed = 0
        """The stored bytes handed out so far, for progress."""
        self._head: bytes | None = None

    def load_head(self) -> "Content":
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
        scale = 2 if self.memory >= _ROOMY else 1
        chunk, request = (scale if self._bulk else 1) * CHUNK, scale * _REQUEST
        requests: Iterator[bytes]
        if not self.file.seekable:
            requests = self.location.stream(chunk)
        elif self.location.is_local or end - start <= chunk:
            requests = (self.read(at, min(at + chunk, end)) for at in range(start, end, chunk))
        else:
            requests = map_ahead(lambda at: self.read(at, min(at + request, end)), range(start, end, request), scale)
        for data in requests:
            for at in range(0, len(data), chunk):
                self.consumed += min(chunk, len(data) - at)
                yield data[at : at + chunk]

    def peek(self, start: int = 0) -> Iterator[bytes]:
        """Chunks that start small and are fetched only when asked for."""
        if not self.file.seekable:
            yield from self.location.stream(HEAD)
            return
        step = HEAD
        while start < self.file.size:
            yield self.read(start, min(start + step, self.file.size))
            start, step = start + step, min(step * 4, CHUNK)

    def plain(self, chunks: Iterable[bytes], compression: str | None, encoding: str = "utf-8") -> Iterator[bytes]:
        if compression:
            chunks = decompress(chunks, compression, self.url, self.memory)
        return iter(chunks) if encoding == "utf-8" else self._transcode(chunks, encoding)

    def _transcode(self, chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(encoding)("shardmill.mark")
        try:
            for chunk in chunks:
                if text := decoder.decode(chunk):
                    yield text.encode("utf-8", "surrogateescape")
            if text := decoder.decode(b"", final=True):
                yield text.encode("utf-8", "surrogateescape")
        except UnicodeError as error:
            raise SourceError({self.url: f"is not {encoding}: {error}. Pass the right --encoding."}) from error

    def random_access(self, compression: str | None) -> io.IOBase:
        """The file for a format that is read from its footer."""
        if self.file.seekable and not compression:
            return _RangeFile(self)
        whole = io.BytesIO()
        for chunk in self.plain(self.chunks(), compression):
            if whole.write(chunk) and whole.tell() > self.memory // 8:
                remedy = "Decompress it" if compression else "Its server sends no ranges: copy it to a disk or S3"
                raise SourceError({self.url: f"must be read from its end, and is too large to hold. {remedy}."})
        return whole

    def check_fits(self, size: int) -> None:
        if size > self.memory // 3:
            raise SourceError(
                {
                    self.url: f"has a batch or page of {format_size(size)}, which must be read whole. "
                    f"Pass --worker-memory {size_flag(size * 3)}, or save it in smaller batches."
                }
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
    """Chunks as a file that is read once from start to end."""

    def __init__(self, content: Content, chunks: Iterator[bytes]) -> None:
        self._content, self._chunks, self._rest = content, chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        self._content.check_fits(size)
        out = io.BytesIO()
        while out.tell() < size and (rest := self._rest or memoryview(next(self._chunks, b""))):
            self._rest = rest[out.write(rest[: size - out.tell()]) :]
        return out.getvalue()


class _RangeFile(io.RawIOBase):
    def __init__(self, content: Content) -> None:
        self._content, self._at = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._content.file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        end = self._content.file.size if size < 0 else min(self._at + size, self._content.file.size)
        self._content.check_fits(end - self._at)
        data = self._content.read(self._at, end)
        self._at += len(data)
        self._content.consumed += len(data)
        return data
