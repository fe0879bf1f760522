"""Loops over every character of a corpus, which numba compiles on first use and then keeps on disk.

This file has what they all share: the decorators that compile them, and a few small routines. A batch of texts comes
as `data`, their UTF-8 bytes end to end, and `edges`, where text `row` is `data[edges[row] : edges[row + 1]]`.

numba notices an edit only in a function's own file. After editing one that others call, delete `__pycache__` here.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import pyarrow as pa
from numba.extending import register_jitable

from shardmill.format.arrays import Array, byte_values, offsets

F = TypeVar("F", bound=Callable[..., Any])

KEEP = 0
"""A filter's verdict on a text that breaks no rule. `dropped_by` gives the other verdicts."""

ASCII_END = 0x80

unsigned = np.uint64
"""The hottest loops wrap their indices in this. numba tests a signed index each time, to see if it is negative."""


def compiled(function: F) -> F:
    """Compile a function that Python calls."""
    try:
        return cast(F, numba.njit(function, cache=True, nogil=True, error_model="numpy"))
    except RuntimeError:  # numba found no folder to write to, so each process compiles for itself.
        return cast(F, numba.njit(function, nogil=True, error_model="numpy"))


def subroutine(function: F) -> F:
    """Compile a function that only compiled code calls. That takes less time than `compiled` does."""
    return cast(F, register_jitable(error_model="numpy")(function))


def leaf(function: F) -> F:
    """Compile a subroutine that allocates no array and returns none.

    It doesn't count references to its arguments, which would take longer than its work.
    """
    return cast(F, register_jitable(error_model="numpy", _nrt=False)(function))


def utf8(texts: pa.Array) -> tuple[Array, Array]:
    """Return the `data` and `edges` of texts. Their types never vary, or numba would compile everything again."""
    data = byte_values(texts).view()
    data.flags.writeable = False
    edges = offsets(texts).astype(np.int64)
    return data, edges - edges[0]


@leaf
def dropped_by(rule: int) -> int:
    """Return the verdict on a text that breaks a rule, given that rule's index in its filter's THRESHOLDS."""
    return rule + 1


@leaf
def read_multibyte(data: Array, at: int) -> tuple[int, int]:
    """Return the code point of the two to four bytes of UTF-8 that start here, and where the next character starts."""
    lead = np.int64(data[at])
    if lead < 0xE0:
        size = 2
    elif lead < 0xF0:
        size = 3
    else:
        size = 4
    end = min(at + size, len(data))
    # The first byte gives the bits that its prefix leaves, and each further byte gives six.
    point = lead & (0x7F >> (end - at))
    for place in range(at + 1, end):
        point = (point << 6) | (data[place] & 0x3F)
    return int(point), end


@leaf
def mix(value: np.uint64) -> np.uint64:
    """Scramble a hash so that each bit depends on all of the old ones. This is SplitMix64's last step."""
    value ^= value >> np.uint64(30)
    value *= np.uint64(0xBF58476D1CE4E5B9)
    value ^= value >> np.uint64(27)
    value *= np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@leaf
def search_sorted(values: Array, wanted: Any) -> int:
    """Return the index of the first value that is at least `wanted`. `np.searchsorted` takes seconds to compile."""
    low = 0
    high = len(values)
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low
