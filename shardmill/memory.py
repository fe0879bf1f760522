"""This process's memory."""

import re
import resource
from contextlib import suppress
from pathlib import Path


def peak_memory() -> int:
    with suppress(OSError):  # Linux's ru_maxrss would include the parent's size at the fork
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
