"""Decompress a stream in bounded pieces, and notice when it is cut off or followed by junk.

The file classes of the standard library, `zstandard` and fsspec each let one of those pass in silence.
A compressed file is one or more *members*, end to end, each of which needs a decompressor of its own.
"""

import bz2
import lzma
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from isal import igzip_lib

from shardmill.common.text import MIB, format_size, size_flag
from shardmill.errors import SourceError, TooLargeError
from shardmill.options.budget import WINDOW_SHARE, Budget

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

MAGIC_SIZE = 16  # This many bytes of a file's start tell its compression.
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # It may start with a frame to skip.
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}

_MOST_OUTPUT_AT_ONCE = MIB
# What follows a member in the input is copied, and a web crawl has a member for each page. So the input is kept small.
_MOST_INPUT_AT_ONCE = MIB // 8
_END_OF_CHUNK = b""
_NOT_VALID: Any = (OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)

_LZMA_FORMATS = {"xz": lzma.FORMAT_XZ, "lzma": lzma.FORMAT_ALONE}  # Only members of zip archives have the second.
_LZMA_DICTIONARY_SIZES = [MIB << power for power in range(3, 13)]  # from 8 MiB to 4 GiB
_LZMA_STATE = MIB  # A decompressor takes up to this much beside its dictionary.

_ZSTD_FRAME_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_LONGEST_HEADER = 18
_ZSTD_SINGLE_SEGMENT_FLAG = 0x20
# A .warc.zst file may start with a frame to skip that holds the dictionary of all other frames.
_DICTIONARY_FRAME_MAGIC = b"\x5d\x2a\x4d\x18"
_DICTIONARY_FRAME_HEADER = 8  # The magic is followed by the content's size.
_DICTIONARY_MAGIC = b"\x37\xa4\x30\xec"
_LARGEST_DICTIONARY = 16 * MIB


def find_compression(start: bytes) -> str | None:
    """Return the name of the compression that a file with this start has, if any."""
    return next((name for name, magic in _MAGIC.items() if magic.match(start)), None)


def decompress(chunks: Iterable[bytes], codec: str, url: str, budget: Budget) -> Iterator[bytes]:
    """Yield the content of every member, in order. All that one chunk gives is yielded before the next is taken."""
    pieces = []
    size = 0
    for piece in _decompress_pieces(chunks, codec, url, budget):
        pieces.append(piece)
        size += len(piece)
        if size >= _MOST_OUTPUT_AT_ONCE or (size and piece == _END_OF_CHUNK):
            yield b"".join(pieces)
            pieces = []
            size = 0


def _decompress_pieces(chunks: Iterable[bytes], codec: str, url: str, budget: Budget) -> Iterator[bytes]:
    """Yield the output as it comes, and `_END_OF_CHUNK` after that of each chunk."""
    dictionary = None
    if codec == "zstd":
        dictionary, chunks = _find_dictionary(iter(chunks), url)
    member = None  # The decompressor of the member that is under way.
    history = 0  # The bytes of its output that it may refer back to.
    produced = 0
    for data in _in_slices(chunks):
        if data == _END_OF_CHUNK:
            yield _END_OF_CHUNK
        while data or (member is not None and not member.needs_input):
            try:
                if member is None:
                    data = data.lstrip(b"\0")  # Members may have padding between them.
                    if not data:
                        break
                    member = _new_decompressor(codec, dictionary)
                    history = _history(codec, data)
                    produced = 0
                output = member.decompress(data, _MOST_OUTPUT_AT_ONCE)
            except _NOT_VALID as error:
                raise SourceError({url: f"is not valid {codec}: {error}. Copy it again."}) from error
            produced += len(output)
            if not budget.fits(min(history, produced), WINDOW_SHARE):
                raise _history_too_long(url, history, codec)
            if member.eof:
                data = member.unused_data
                member = None
            else:
                data = b""  # The decompressor keeps any input that it hasn't used yet.
            if output:
                yield output
    if member is not None:
        raise SourceError({url: f"is cut off: its {codec} stream ends early. Copy it again."})


def _in_slices(chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        for offset in range(0, len(chunk), _MOST_INPUT_AT_ONCE):
            yield chunk[offset : offset + _MOST_INPUT_AT_ONCE]
        yield _END_OF_CHUNK


def _find_dictionary(chunks: Iterator[bytes], url: str) -> tuple[zstd.ZstdDict | None, Iterator[bytes]]:
    """Return the dictionary that a zstd file starts with, if it does, and all of the file's chunks again."""
    start = _extended(b"", chunks, _DICTIONARY_FRAME_HEADER)
    if not start.startswith(_DICTIONARY_FRAME_MAGIC):
        return None, chain([start], chunks)
    size = int.from_bytes(start[len(_DICTIONARY_FRAME_MAGIC) : _DICTIONARY_FRAME_HEADER], "little")
    end = _DICTIONARY_FRAME_HEADER + min(size, _LARGEST_DICTIONARY + 1)
    start = _extended(start, chunks, end)
    content = start[_DICTIONARY_FRAME_HEADER:end]
    try:
        if content.startswith(_ZSTD_FRAME_MAGIC):
            content = zstd.ZstdDecompressor().decompress(content, _LARGEST_DICTIONARY + 1)
    except zstd.ZstdError as error:
        raise SourceError({url: f"has a damaged zstd dictionary: {error}. Copy it again."}) from error
    if max(size, len(content)) > _LARGEST_DICTIONARY:
        cause = f"has a zstd dictionary of over {format_size(_LARGEST_DICTIONARY)}. Compress it without one."
        raise SourceError({url: cause})
    is_dictionary = content.startswith(_DICTIONARY_MAGIC) and len(start) >= end
    return zstd.ZstdDict(content) if is_dictionary else None, chain([start], chunks)


def _extended(start: bytes, chunks: Iterator[bytes], size: int) -> bytes:
    """Add whole chunks to `start`, until it has this size or there are no more."""
    while len(start) < size and (chunk := next(chunks, None)) is not None:
        start += chunk
    return start


def _new_decompressor(codec: str, dictionary: zstd.ZstdDict | None) -> Any:
    if codec == "zstd":
        return zstd.ZstdDecompressor(dictionary, options={zstd.DecompressionParameter.window_log_max: 31})
    if codec == "gzip":
        return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
    if codec == "bz2":
        return bz2.BZ2Decompressor()
    return lzma.LZMADecompressor(_LZMA_FORMATS[codec])


def _history(codec: str, start: bytes) -> int:
    """Return how many bytes of its output a member with this start may refer back to, if that can be many."""
    if codec == "zstd":
        return _zstd_history(start)
    if codec in _LZMA_FORMATS:
        return _lzma_history(codec, start)
    return 0


def _lzma_history(codec: str, start: bytes) -> int:
    """Return the dictionary's size, rounded up to a power of two. The library tells only whether it fits a limit."""
    for size in _LZMA_DICTIONARY_SIZES:
        with suppress(lzma.LZMAError):
            lzma.LZMADecompressor(_LZMA_FORMATS[codec], memlimit=size + _LZMA_STATE).decompress(start, max_length=1)
            return size
    return 0  # It is damaged, as decompressing it will show.


def _zstd_history(frame: bytes) -> int:
    """Return the Window_Size in a frame's header (RFC 8878, section 3.1.1.1), or 0 if the header isn't all there."""
    if len(frame) < _ZSTD_LONGEST_HEADER or not frame.startswith(_ZSTD_FRAME_MAGIC):
        return 0
    flags, window_descriptor = frame[4:6]
    if flags & _ZSTD_SINGLE_SEGMENT_FLAG:  # It may refer to all of its content.
        return zstd.get_frame_info(frame[:_ZSTD_LONGEST_HEADER]).decompressed_size or 0
    exponent, eighths = divmod(window_descriptor, 8)
    base = 1 << (10 + exponent)
    return base + base // 8 * eighths


def _history_too_long(url: str, history: int, codec: str) -> TooLargeError:
    cause = f"was compressed with a long window, {format_size(history)}, which must fit in memory."
    how = "without --long" if codec == "zstd" else "with a smaller dictionary"
    remedy = f"Pass --worker-memory {size_flag(history * WINDOW_SHARE)}, or compress it {how}."
    return TooLargeError({url: f"{cause} {remedy}"})
