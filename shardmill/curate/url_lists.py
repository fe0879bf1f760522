"""Lists of hosts and URLs to block, and looking a document's URL up in them.

A list is held as the sorted hashes of its entries, at 8 bytes each. An entry is first brought to a plain form: in lower
case, without its scheme, port or fragment, and with no percent-encoding.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import xxhash

from shardmill.format.arrays import Array

KEPT, BY_HOST, BY_URL = range(3)

_URL = re.compile(
    r"""(?: [a-z][a-z0-9+.-]*:// | // )?
    (?: [^/?\#@]* @ )?
    (?P<host> \[[^\]]*\] | [^/?\#:\\]* ) (?: :[0-9]* )?
    (?P<rest> [/?] [^\#]* )?""",
    re.VERBOSE,
)
_HOST = re.compile(r"[\w%~-]+(\.+[\w%~-]+)*|\[[0-9a-f:.]+\]")
_PLAIN_HOST = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)+")
_WWW = re.compile(r"www[0-9]*\.(?=.*\.)")
_COMMENT = re.compile(r"(^|\s)#.*|^!.*|^\[adblock.*")
_ADDRESS_IN_HOSTS_FILE = re.compile(r"(0\.0\.0\.0|127\.0\.0\.1|255\.255\.255\.255|[0-9a-f]*::[0-9a-z%]*)\s+(?=\S)")
_END_OF_STEP = re.compile(r"[/?&;]")
_LONGEST_URL = 2048


class _Address(NamedTuple):
    host: str
    rest: str  # the path and the query, with no slash at the end


def entries_in(line: str) -> list[str]:
    """Return the plain form of each entry on a line of a list. Raise `ValueError` if it has something else."""
    if _PLAIN_HOST.fullmatch(line):
        return [line]
    line = _COMMENT.sub("", line.strip().lower()).strip().strip("\"'")
    if in_hosts_file := _ADDRESS_IN_HOSTS_FILE.match(line):
        return [_entry(host) for host in line[in_hosts_file.end() :].split()]
    return [_entry(line)] if line else []


def _entry(written: str) -> str:
    # These are other lists' ways to say that a host covers its subdomains, and a URL all that lies below it.
    written = written.removeprefix("||").removesuffix("^").removeprefix("*.").removesuffix("/*")
    host, rest = _parse(written)
    if not _HOST.fullmatch(host):
        raise ValueError
    return _without_www(host) + rest if rest else host


def hash_entries(entries: Iterable[str]) -> Array:
    return np.fromiter((xxhash.xxh3_64_intdigest(entry.encode(errors="replace")) for entry in entries), np.uint64)


def look_up(urls: list[str], listed: Array) -> Array:
    """Return KEPT, BY_HOST or BY_URL for each URL. `listed` has the sorted hashes of the entries."""
    entries = []
    rows = []
    verdicts_if_listed = []
    for row, url in enumerate(urls):
        for entry, verdict in _entries_that_cover(url):
            entries.append(entry)
            rows.append(row)
            verdicts_if_listed.append(verdict)
    is_listed = _are_listed(entries, listed)
    verdicts = np.zeros(len(urls), np.uint16)
    for verdict in (BY_URL, BY_HOST):
        verdicts[np.array(rows, np.int64)[is_listed & (np.array(verdicts_if_listed) == verdict)]] = verdict
    return verdicts


def listed_entry(url: str, listed: Array) -> str:
    """Return the entry that blocks a URL."""
    entries = [entry for entry, _ in _entries_that_cover(url)]
    return entries[int(_are_listed(entries, listed).argmax())]


def site_of(url: str) -> str:
    """Return the host of a URL in its plain form, without any "www."."""
    return _without_www(url if _PLAIN_HOST.fullmatch(url) else _parse(url.lower()).host)


def _are_listed(entries: list[str], listed: Array) -> Array:
    hashes = hash_entries(entries)
    is_listed: Array = listed[np.minimum(listed.searchsorted(hashes), len(listed) - 1)] == hashes
    return is_listed


def _entries_that_cover(url: str) -> Iterator[tuple[str, int]]:
    host, rest = _parse(url[:_LONGEST_URL].strip().strip("<>").lower())
    labels = host.split(".")
    for first in range(len(labels)):
        yield ".".join(labels[first:]), BY_HOST
    site = _without_www(host)
    for end in [*(mark.start() for mark in _END_OF_STEP.finditer(rest)), len(rest)]:
        if end:
            yield site + rest[:end], BY_URL


def _parse(url: str) -> _Address:
    found = _URL.match(url)
    assert found, "every part of the pattern is optional"
    host = found["host"].strip(".")
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    rest = unquote(found["rest"] or "").lower()
    return _Address(host, ("/" + rest if rest.startswith("?") else rest).rstrip("/"))


def _without_www(host: str) -> str:
    return host[found.end() :] if (found := _WWW.match(host)) else host
