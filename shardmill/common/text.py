"""Sizes and other values as people write and read them."""

import re
from collections.abc import Iterable

from shardmill.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """The bytes in `512MiB`, `2GB` or a plain number."""
    match = _SIZE.fullmatch(str(size))
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise UsageError(f"{size!r} is not a size. Write a positive one like 512MiB or 2GB.")


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def size_flag(count: float) -> str:
    """A size to suggest for a flag, rounded up to a quarter of a GiB."""
    return f"{-int(-count // (256 * MIB)) / 4:g}GiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def listed(names: Iterable[str], most: int = 20) -> str:
    """Names joined with commas, cut short if there are many."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(inert, names[:most])) + more


def inert(text: str, most: int | None = None) -> str:
    """Text from a record on one line, with whatever a terminal would act on spelled out."""
    if most is not None and len(text) > most:
        text = text[:most] + "…"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def histogram(lengths: list[int]) -> str:
    """Bars for counts of documents, where entry i is of those with 2**i to 2**(i+1) - 1 tokens."""
    used = [index for index, count in enumerate(lengths) if count]
    return "\n".join(
        f"{f'{1 << i:,} to {(2 << i) - 1:,}':>22}  {'#' * -(-30 * lengths[i] // max(lengths)):<30}  {lengths[i]:,}"
        for i in (range(used[0], used[-1] + 1) if used else ())
    )


def common_length(text: str, other: str) -> int:
    """Of what both start with."""
    return next((at for at, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), min(len(text), len(other)))
