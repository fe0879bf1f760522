"""Files on plain web servers, which may not send ranges, tell a size, or leave a file uncompressed.

In this file `fs` is fsspec's HTTP file system.
"""

import gzip
from http import HTTPStatus
from typing import Any

from shardmill.errors import UsageError
from shardmill.storage.entry import Entry

SCHEMES = ("http", "https")
_SILENT_SECONDS = 120
_UNCOMPRESSED = {"Accept-Encoding": "identity"}


def client_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Return settings for the file system. Those among the user's storage options win over ours.

    By default aiohttp would ask for gzip, of which ranges are no use, and end any download after five minutes.
    """
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    return {
        "client_kwargs": {"timeout": timeout} | options.get("client_kwargs", {}),
        "headers": _UNCOMPRESSED | options.get("headers", {}),
    }


def stat(fs: Any, url: str) -> Entry:
    """Return a file's entry. Asking for one byte is the only sure test of ranges, since a server may ignore Range."""
    from fsspec.asyn import sync

    async def ask_for_one_byte() -> Entry:
        session = await fs.set_session()
        headers = fs.kwargs.get("headers", {}) | {"Range": "bytes=0-0"} | _UNCOMPRESSED
        request_options = fs.kwargs | {"headers": headers}
        async with session.get(fs.encode_url(url), **request_options) as response:
            return _entry_from(response)

    entry: Entry = sync(fs.loop, ask_for_one_byte)
    return entry


def _entry_from(response: Any) -> Entry:
    identity = response.headers.get("ETag") or response.headers.get("Last-Modified")
    if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # The file is empty.
        return Entry(size=0, identity=identity, seekable=True)
    response.raise_for_status()
    if response.headers.get("Content-Encoding", "identity") != "identity":  # Its sizes are not the file's.
        return Entry(size=0, identity=identity, seekable=False)
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        return Entry(size=response.content_length or 0, identity=identity, seekable=False)
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    if not total.isdigit():
        return Entry(size=0, identity=identity, seekable=False)
    return Entry(size=int(total), identity=identity, seekable=True)


def without_encoding(answer: Any) -> Any:
    """Return a file that reads a server's open answer, without any compression that the server added."""
    encoding = answer.r.headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity":
        return answer
    if encoding in ("gzip", "x-gzip"):
        return gzip.GzipFile(fileobj=answer)
    raise UsageError(f"{answer.url} is sent as {encoding}, though it was asked for as it is. Download it first.")
