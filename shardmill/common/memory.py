"""This process's memory."""

import ctypes
import re
import resource
from contextlib import suppress
from pathlib import Path


def peak_memory() -> int:
    with suppress(OSError):  # Linux's ru_maxrss would include the parent's size at the fork
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def return_freed_memory() -> None:
    """glibc keeps freed blocks that lie between used ones, which looks to everyone else like growth."""
    with suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
