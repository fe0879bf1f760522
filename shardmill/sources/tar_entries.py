"""Go through the files of a tar archive once, from its start to its end."""

import posixpath
import tarfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardmill.common.text import inert
from shardmill.sources.content import CHUNK, ChunkFile


class TarEntry(NamedTuple):
    name: str  # As `tidy_name` gives it.
    stored_name: str
    offset: int  # Where its header is in the uncompressed archive.
    size: int
    read: Callable[[int], bytes]


def tidy_name(name: str) -> str:
    """Return the name of an archive's member as a relative path that is safe to show."""
    return inert(posixpath.normpath(name).lstrip("/"))


def tar_entries(chunks: Iterator[bytes]) -> Iterator[TarEntry]:
    """Yield the plain files of an uncompressed tar archive. Each can be read until the next one is asked for."""
    file = ChunkFile(chunks)
    with tarfile.open(fileobj=file, mode="r:") as tar:
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # Otherwise it would keep every header in memory.
            if info.isfile():
                content = tar.extractfile(info)
                assert content is not None
                yield TarEntry(
                    name=tidy_name(info.name),
                    stored_name=info.name,
                    offset=info.offset,
                    size=info.size,
                    read=content.read,
                )
    # tarfile stops without a word at a header that is damaged or cut off. A whole archive ends in nothing but zeros.
    stopped_at_end_block = file.last_read == bytes(tarfile.BLOCKSIZE)
    if not stopped_at_end_block or not _has_only_zeros_left(file):
        raise tarfile.ReadError("it is cut off or damaged, or something follows its end")


def _has_only_zeros_left(file: ChunkFile) -> bool:
    while data := file.read(CHUNK):
        if data.strip(b"\0"):
            return False
    return True
