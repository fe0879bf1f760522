"""Decompress a stream in bounded pieces, and notice when it is cut off or followed by junk.

The file classes of the standard library, `zstandard` and fsspec each let one of those pass in silence.
"""

import bz2
import lzma
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from isal import igzip_lib

from shardmill.common.text import MIB, format_size, size_flag
from shardmill.errors import SourceError, TooLargeError
from shardmill.options.budget import WINDOW_SHARE, Budget

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MOST_AT_ONCE = MIB
_SLICE = MIB // 8
_NOT_VALID: Any = (OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)


def _start_member(codec: str) -> Any:
    if codec == "zstd":
        return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})
    if codec == "gzip":
        return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
    return bz2.BZ2Decompressor() if codec == "bz2" else lzma.LZMADecompressor()


def _zstd_window(frame: bytes) -> int:
    """The history that a frame may refer to, from its header (RFC 8878, section 3.1.1.1)."""
    if len(frame) < 18 or not frame.startswith(b"\x28\xb5\x2f\xfd"):
        return 0
    if frame[4] & 0x20:  # a single segment: the window is the whole content
        return zstd.get_frame_info(frame[:18]).decompressed_size or 0
    return (8 + (frame[5] & 7)) << (7 + (frame[5] >> 3))


def decompress(chunks: Iterable[bytes], codec: str, url: str, budget: Budget) -> Iterator[bytes]:
    """The content of every member, in order."""
    parts, size = [], 0
    for part in _parts(chunks, codec, url, budget):
        parts.append(part)
        size += len(part)
        if size >= _MOST_AT_ONCE or (size and not part):
            yield b"".join(parts)
            parts, size = [], 0


def _in_slices(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """What follows a member is copied, and a crawl has a member for each page. An empty slice ends each chunk."""
    for chunk in chunks:
        yield from (chunk[at : at + _SLICE] for at in range(0, len(chunk), _SLICE))
        yield b""


def _parts(chunks: Iterable[bytes], codec: str, url: str, budget: Budget) -> Iterator[bytes]:
    member, window, produced = None, 0, 0
    for data in _in_slices(chunks):
        if not data:
            yield data
        while data or (member is not None and not member.needs_input):
            try:
                if member is None:
                    if not (data := data.lstrip(b"\0")):  # padding between members
                        break
                    member, produced = _start_member(codec), 0
                    window = _zstd_window(data) if codec == "zstd" else 0
                out, data = member.decompress(data, _MOST_AT_ONCE), b""
            except _NOT_VALID as error:
                raise SourceError({url: f"is not valid {codec}: {error}. Copy it again."}) from error
            produced += len(out)
            if not budget.fits(min(window, produced), WINDOW_SHARE):
                cause = f"was compressed with a long window, {format_size(window)}, which must fit in memory. "
                remedy = f"Pass --worker-memory {size_flag(window * WINDOW_SHARE)}, or compress it without --long."
                raise TooLargeError({url: cause + remedy})
            if member.eof:
                data, member = member.unused_data, None
            if out:
                yield out
    if member is not None:
        raise SourceError({url: f"is cut off: its {codec} stream ends early. Copy it again."})
