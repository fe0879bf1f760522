"""Read and write sizes, counts and names as people do, for flags and messages."""

import math
import re
import textwrap
from collections.abc import Iterable, Sequence

from shardmill.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"\s*(?P<number>\d+(?:\.\d+)?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*", re.IGNORECASE)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SHORTEST_NAME = 12


def parse_size(size: int | str) -> int:
    """Return the bytes in a size such as `512MiB`, `2GB` or a plain number."""
    match = _SIZE.fullmatch(str(size))
    if match:
        base = 1024 if match["binary"] else 1000
        prefix = (match["prefix"] or "").lower()
        count = int(float(match["number"]) * base ** _POWERS[prefix])
        if count > 0:
            return count
    raise UsageError(f"{size!r} is not a size. Write a positive one like 512MiB or 2GB.")


def format_size(count: float) -> str:
    """Return a number of bytes as `512 B` or `1.5 GiB`."""
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} TiB"


def size_flag(count: float) -> str:
    """Return a number of bytes as a value to suggest for a flag, rounded up to a quarter of a GiB."""
    quarters = math.ceil(count / (GIB // 4))
    return f"{quarters / 4:g}GiB"


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 file` and `1,200 files`."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def listed(names: Iterable[str], most: int = 20) -> str:
    """Return the first `most` names, joined with commas, and say how many more there are."""
    names = list(names)
    shown = ", ".join(map(inert, names[:most]))
    if len(names) > most:
        return f"{shown} and {len(names) - most:,} more"
    return shown


def inert(text: str, most: int | None = None) -> str:
    """Return untrusted text on one line, cut to `most` characters, with whatever a terminal would act on escaped."""
    if most is not None and len(text) > most:
        text = text[:most] + "…"
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def quoted(text: str, most: int | None = None) -> str:
    """Return untrusted text as `inert` does, in double quotes. What stands in those is never reworded."""
    return '"' + inert(text, most).replace('"', '\\"') + '"'


def wrapped(text: str, width: int) -> str:
    """Return a text with no line longer than `width`. What goes on to a further line is indented."""
    lines = []
    for line in text.split("\n"):
        indent = " " * min(len(line) - len(line.lstrip()) + 2, width // 2)
        lines += textwrap.wrap(line, width, subsequent_indent=indent, break_on_hyphens=False) or [""]
    return "\n".join(lines)


def as_table(rows: Sequence[Sequence[str]], width: int | None = None) -> str:
    """Return a table of names and numbers. To fit a `width`, a name that is too long loses its middle."""
    name_width, *number_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    if width:
        name_width = min(name_width, max(width - sum(number_widths) - 2 * len(number_widths), _SHORTEST_NAME))
    lines = []
    for name, *numbers in rows:
        if len(name) > name_width:
            head = name_width // 3
            name = f"{name[:head]}…{name[head + 1 - name_width :]}"
        lines.append("  ".join([name.ljust(name_width), *map(str.rjust, numbers, number_widths)]).rstrip())
    return "\n".join(lines)


def histogram(lengths: list[int], longest_bar: int = 30) -> str:
    """Return a bar chart of documents by length. `lengths[i]` counts those with 2**i to 2**(i + 1) - 1 tokens."""
    used = [bucket for bucket, count in enumerate(lengths) if count]
    if not used:
        return ""
    lines = []
    for bucket in range(used[0], used[-1] + 1):
        label = f"{2**bucket:,} to {2 ** (bucket + 1) - 1:,}"
        bar = "#" * math.ceil(longest_bar * lengths[bucket] / max(lengths))
        lines.append(f"{label:>22}  {bar:<{longest_bar}}  {lengths[bucket]:,}")
    return "\n".join(lines)


def common_length(text: str, other: str) -> int:
    """Return the length of the longest prefix that two texts share."""
    for position, (char, other_char) in enumerate(zip(text, other, strict=False)):
        if char != other_char:
            return position
    return min(len(text), len(other))
