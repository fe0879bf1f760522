"""Read one member of a zip archive in bounded memory.

zipfile limits the output of one read only for Deflate. For other methods it unpacks all the stored bytes that it has
fetched, and a few kilobytes of those can hold gigabytes. So those members go through our own `decompress`.
"""

import copy
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO

from shardmill.sources.compression import decompress
from shardmill.sources.content import CHUNK, ChunkFile, SourceBytes

_ZIP_ZSTANDARD = 93
_CODECS = {zipfile.ZIP_BZIP2: "bz2", zipfile.ZIP_LZMA: "lzma", _ZIP_ZSTANDARD: "zstd"}
_LZMA_HAS_END_MARKER = 0x02  # This is one of a member's flags.
_LZMA_UNKNOWN_SIZE = b"\xff" * 8


@contextmanager
def open_zip_member(
    zip_file: zipfile.ZipFile, info: zipfile.ZipInfo, archive: SourceBytes
) -> Iterator[Callable[[int], bytes]]:
    """Provide a function that takes a size, and returns the member's next bytes."""
    codec = _CODECS.get(info.compress_type)
    if codec is None:
        with zip_file.open(info) as file:
            yield file.read
        return
    with zip_file.open(_as_stored(info)) as stored:
        header = _lzma_file_header(stored, info) if codec == "lzma" else b""
        chunks = chain([header + stored.read(CHUNK)], iter(partial(stored.read, CHUNK), b""))
        content = decompress(chunks, codec, archive.url, archive.budget)
        yield ChunkFile(_checked(content, info)).read


def _as_stored(info: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """Return an entry by which zipfile gives the member's bytes as they are stored."""
    stored = copy.copy(info)
    stored.compress_type = zipfile.ZIP_STORED
    stored.file_size = info.compress_size
    del stored.CRC  # It is that of the unpacked bytes.
    return stored


def _lzma_file_header(stored: IO[bytes], info: zipfile.ZipInfo) -> bytes:
    """Read the header that zip puts before LZMA data, and return the one that a .lzma file has in its place."""
    stored.read(2)  # These give the version of the program that packed it.
    properties = stored.read(int.from_bytes(stored.read(2), "little"))
    if info.flag_bits & _LZMA_HAS_END_MARKER:
        return properties + _LZMA_UNKNOWN_SIZE
    return properties + info.file_size.to_bytes(8, "little")


def _checked(chunks: Iterator[bytes], info: zipfile.ZipInfo) -> Iterator[bytes]:
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
        yield chunk
    if checksum != info.CRC:
        raise zipfile.BadZipFile(f"the checksum of {info.filename} is wrong")
