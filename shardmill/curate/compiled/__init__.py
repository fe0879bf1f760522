"""Loops over every character, which numba compiles on first use and then keeps on disk.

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


def compiled(function: F) -> F:
    """For one that Python calls."""
    try:
        return cast(F, numba.njit(function, cache=True, nogil=True, error_model="numpy"))
    except RuntimeError:  # it found no folder to write to, so each process compiles for itself
        return cast(F, numba.njit(function, nogil=True, error_model="numpy"))


def part(function: F) -> F:
    """For one that only compiled code calls, which is quicker to compile."""
    return cast(F, register_jitable(error_model="numpy")(function))


def leaf(function: F) -> F:
    """For a part that makes no array. Counting references to its arguments would take longer than its work."""
    return cast(F, register_jitable(error_model="numpy", _nrt=False)(function))


def utf8(texts: pa.Array) -> tuple[Array, Array]:
    """The bytes, and where each text starts. Their types never vary, or numba would compile everything again."""
    data, edges = byte_values(texts).view(), offsets(texts).astype(np.int64)
    data.flags.writeable = False
    return data, edges - edges[0]


@leaf
def code_point(data: Array, at: int) -> tuple[int, int]:
    """The character of two to four bytes that starts here, and where the next starts."""
    lead = np.int64(data[at])
    end = min(at + (2 if lead < 0xE0 else 3 if lead < 0xF0 else 4), len(data))
    point = lead & (0x7F >> (end - at))
    for place in range(at + 1, end):
        point = point << 6 | data[place] & 0x3F
    return int(point), end


@leaf
def mix(value: np.uint64) -> np.uint64:
    """SplitMix64's finish: each bit of the result depends on all of the value's."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


@leaf
def search(values: Array, wanted: Any) -> int:
    """`np.searchsorted`, which takes seconds to compile."""
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < wanted else (low, middle)
    return low
