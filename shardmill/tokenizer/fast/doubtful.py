"""The characters on which gigatoken and `tokenizers` disagree, since they know different versions of Unicode.

`python -m tests.tokenizer.code_points` compares them on every code point, and names any that this list lacks.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardmill.format.arrays import Array, byte_values, offsets

_RANGES = """
    295 88F C5C CDC 1ACF-1ADD 1AE0-1AEB 20C1 2B96 3097-3098 A7CE-A7CF A7D2 A7D4 A7F1 FBC3-FBD2 FD90-FD91 FDC8-FDCE
    10940-10959 10EC5-10EC7 10ED0-10ED8 10EFA-10EFB 11B60-11B67 11DB0-11DDB 11DE0-11DE9 16EA0-16EB8 16EBB-16ED3
    16FF2-16FF6 187F8-187FF 18D09-18D1E 18D80-18DF2 1CCFA-1CCFC 1CEBA-1CED0 1CEE0-1CEF0 1E6C0-1E6DE 1E6E0-1E6F5
    1E6FE-1E6FF 1F6D8 1F777-1F77A 1F8D0-1F8D8 1FA54-1FA57 1FA8A 1FA8E 1FAC8 1FACD 1FAEA 1FAEF 1FBFA 2B73A-2B73F
    2CEA2-2CEAD 323B0-33479
"""
# tokenizers 0.x normalizes by an older version still: these are marks that it doesn't reorder, or compose.
_RANGES += """
    7FD 897-89F 8CA-8D3 9FE C3C D3B-D3C EBA 1715 1ABF-1ACE 1DF6-1DFA A82C 105C9-105E4 10D24-10D27 10D69-10D6D
    10EAB-10EAC 10EFD-10EFF 10F46-10F50 10F82-10F85 11070 1133B 11382-113D0 1145E 11839-1183A 11930-11943 119E0 11A34
    11A47 11A99 11D42-11D45 11D97 11F41-11F42 1611E-1612F 16D63-16D6A 16FF0-16FF1 1E08F 1E130-1E136 1E2AE 1E2EC-1E2EF
    1E4EC-1E4EF 1E5EE-1E5EF
"""


def _code_points(ranges: str) -> list[int]:
    points: list[int] = []
    for item in ranges.split():
        first, _, last = item.partition("-")
        points += range(int(first, 16), int(last or first, 16) + 1)
    return points


DOUBTFUL = _code_points(_RANGES)

# Texts are searched as UTF-8, in three steps of which each is slower and sees fewer places: by a character's first
# byte, by its first two, and by its whole code. A *code* is a character's bytes, padded to four, as one number.
_CODES = np.sort([int.from_bytes(chr(point).encode().ljust(4, b"\0")) for point in DOUBTFUL])
_FIRST_BYTES = sorted(set((_CODES >> 24).tolist()))
_IS_FIRST_TWO_BYTES = np.zeros(1 << 16, np.bool_)
_IS_FIRST_TWO_BYTES[_CODES >> 16] = True

_SYMBOL_FIRST_BYTES = (0xE2, 0xE3, 0xEF)
"""Common punctuation starts with these bytes too, so they are slow to check. The listed characters that do are symbols
and kana, on which the engines differ only if the tokenizer's pattern names symbols, as DeepSeek's does."""
_BLOCK_BYTES = 1 << 17  # This much stays in the processor's cache.


def doubtful_rows(texts: pa.Array, *, symbols: bool, also: Sequence[int] = ()) -> Array:
    """Return the row numbers of the texts that hold a doubtful character, or one of the bytes in `also`.

    `symbols` says whether the tokenizer's pattern names symbols.
    """
    data = byte_values(texts)
    first_bytes = [byte for byte in _FIRST_BYTES if symbols or byte not in _SYMBOL_FIRST_BYTES]
    found = [np.empty(0, np.int64)]
    for start in range(0, len(data), _BLOCK_BYTES):
        block = data[start : start + _BLOCK_BYTES]
        block_bytes = block.tobytes()  # `bytes` is searched several times as fast, and most texts have no such byte.
        found += [start + np.flatnonzero(block == byte) for byte in also if byte in block_bytes]
        candidates = [np.flatnonzero(block == byte) for byte in first_bytes if byte in block_bytes]
        if candidates:
            found.append(_doubtful_positions(data, start + np.concatenate(candidates)))

    edges = offsets(texts)
    rows: Array = np.searchsorted(edges, np.concatenate(found) + edges[0], side="right") - 1
    return np.unique(rows)


def _doubtful_positions(data: Array, positions: Array) -> Array:
    """Return those of the `positions` in the UTF-8 `data` at which a doubtful character starts."""
    first_two_bytes = data[positions].astype(np.int32) << 8 | data[positions + 1]
    positions = positions.compress(_IS_FIRST_TWO_BYTES[first_two_bytes])
    if len(positions) == 0:
        return positions

    four_bytes = data.take(positions[:, None] + np.arange(4), mode="clip")
    codes = four_bytes.view(">u4")[:, 0].astype(np.int64)
    # The first byte tells whether the character has two, three or four. What follows it is blanked.
    first_bytes = data[positions]
    codes &= np.where(first_bytes < 0xE0, 0xFFFF0000, np.where(first_bytes < 0xF0, 0xFFFFFF00, 0xFFFFFFFF))
    nearest_listed = _CODES.take(np.searchsorted(_CODES, codes), mode="clip")
    doubtful: Array = positions[nearest_listed == codes]
    return doubtful
