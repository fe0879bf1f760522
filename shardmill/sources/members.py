"""A member: one file of an archive or one sheet of a workbook, which is then read as any source file is."""

import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from shardmill.common.text import inert
from shardmill.errors import SourceError
from shardmill.sources.columns import ReadRequest
from shardmill.sources.content import HEAD, SourceBytes

_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,  # zipfile raises this for a password, and for a compression that it lacks.
    UnicodeError,
)


class Member(SourceBytes):
    """The bytes of one member. It can be peeked at again and again, and then read once.

    `read` takes a size, and returns the member's next bytes.
    """

    def __init__(
        self,
        archive: SourceBytes,
        *,
        name: str,
        split: str,
        size: int,
        read: Callable[[int], bytes],
        is_sheet: bool = False,
        in_repository: bool = False,
    ) -> None:
        file = msgspec.structs.replace(
            archive.file,
            url=f"{archive.url}/{name}",
            name=f"{archive.file.name}/{name}",
            split=split,
            size=size,
            seekable=False,
            path=None if archive.file.path is None else posixpath.join(archive.file.path, name),
            in_repository=in_repository,
        )
        super().__init__(file, {}, archive.budget)
        own_kind = "a sheet" if is_sheet else self.kind
        self.kind = f"{own_kind} in {archive.kind}"
        self.depth: int = archive.depth + 1 if isinstance(archive, Member) else 1  # How many archives enclose it.
        self._archive_url = archive.url
        self._read_more = read
        self._peeked: list[bytes] = []

    def hold(self, content: bytes) -> None:
        """Take the bytes of a member that has been read to its end, so that it can be read again."""
        self._peeked = [content]

    def stream(self, block: int) -> Iterator[bytes]:
        """Yield the member from its start. A peek asks for blocks of `HEAD` bytes, and those are kept for next time."""
        is_peek = block == HEAD
        yield from self._peeked.copy()
        with damage_reported(self._archive_url):
            while data := self._read_more(block):
                if is_peek:
                    self._peeked.append(data)
                yield data


Members = Iterator[tuple[SourceBytes, ReadRequest]]
"""Each member to read, with the request by which to read it. A member is valid until the next one is asked for."""


@contextmanager
def damage_reported(archive_url: str) -> Iterator[None]:
    """Turn the errors that zipfile and tarfile raise for a damaged archive into a `SourceError`."""
    try:
        yield
    except _DAMAGE as error:
        cause = f"can't be read as an archive: {inert(str(error), 200)}. Copy it again, or unpack it."
        raise SourceError({archive_url: cause}) from error


def not_excluded(archive: SourceBytes, names: list[str]) -> list[str]:
    """Return the names of the members that no --exclude matches."""
    return [name for name in names if not is_excluded(archive, name)]


def is_excluded(archive: SourceBytes, name: str) -> bool:
    file = archive.file
    return any(exclusion.matches(f"{file.url}/{name}", f"{file.name}/{name}") for exclusion in file.exclusions)
