"""Measure this process's memory, and give freed memory back to the system."""

import ctypes
import re
import resource
from contextlib import suppress
from pathlib import Path

_STATUS_UNIT = 1024  # /proc counts in KiB.


def peak_memory() -> int:
    """Return the most bytes that this process has ever had resident."""
    # On Linux, ru_maxrss would include the size that the parent had at the fork.
    with suppress(OSError):
        high_water_mark = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if high_water_mark:
            return int(high_water_mark[1]) * _STATUS_UNIT
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def return_freed_memory() -> None:
    """Make glibc give back the freed blocks that lie between used ones. From outside, they look like growth."""
    with suppress(AttributeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)
