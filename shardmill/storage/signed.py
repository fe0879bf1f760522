"""Ranged S3 reads over plain HTTP connections, with a presigned URL for each file.

botocore holds the GIL for over 2 ms a request, longer than a row group takes to decode. This is only a
short cut: it opens once s3fs's own reads succeed, and whatever goes wrong here is left to s3fs to repeat,
retry and explain.
"""

import os
import ssl
import time
from collections import deque
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

from shardmill.storage.ranges import RangeConnection

_FIRST_PAUSE, _LONGEST_PAUSE = 8, 1024
"""How many reads s3fs must make before the short cut is tried. Each failure doubles it."""
_RENEW_SECONDS = 300
_PLAIN_OPTIONS = {"anon", "profile", "endpoint_url", "client_kwargs", "region_name"}


def has_plain_options(options: dict[str, Any]) -> bool:
    """Others, such as proxies or client certificates, may decide how a connection has to be made."""
    return {*options, *options.get("client_kwargs", {})} <= _PLAIN_OPTIONS


def _version_4(signature_version: object, **_: object) -> str | None:
    """botocore would presign with version 2 wherever that once worked, and newer buckets refuse it."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


class SignedReader:
    """For one s3fs instance, in one process. Safe to call from several threads."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._idle: deque[RangeConnection] = deque()
        self._pause = self._reads_to_wait = _FIRST_PAUSE
        self._signed = lru_cache(1024)(self._sign)

    def read(self, path: str, start: int, end: int) -> bytes:
        if self._reads_to_wait <= 0:
            with suppress(OSError):
                if url := self._signed(path, time.time() // _RENEW_SECONDS):
                    data = self._get(url, start, end)
                    self._pause = _FIRST_PAUSE
                    return data
            self._back_off()
        data = bytes(self._fs.cat_file(path, start=start, end=end))
        self._reads_to_wait -= 1
        return data

    def _back_off(self) -> None:
        if self._reads_to_wait <= 0:  # threads that fail together count as one failure
            self._pause = self._reads_to_wait = min(2 * self._pause, _LONGEST_PAUSE)
        self._signed.cache_clear()  # the credentials may have been renewed
        with suppress(IndexError):
            while True:  # and the server may have dropped the other connections too
                self._idle.pop().close()

    def _sign(self, path: str, _period: float) -> SplitResult | None:
        self._fs.s3.meta.events.register("choose-signer.s3.GetObject", _version_4, unique_id=__name__)
        url = urlsplit(str(self._fs.url(path, expires=3 * _RENEW_SECONDS)))
        proxied = url.scheme in getproxies() and not proxy_bypass(url.netloc)
        return None if proxied else url

    def _get(self, url: SplitResult, start: int, end: int) -> bytes:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = RangeConnection(url, self._fs.read_timeout, self._trust if url.scheme == "https" else None)
        try:
            data = connection.get(url, start, end)
        except BaseException:
            connection.close()
            raise
        if connection.reusable:
            self._idle.append(connection)
        else:
            connection.close()
        return data

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        """The certificate authorities that botocore would use."""
        from botocore.httpsession import get_cert_path

        bundle = self._fs.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        return ssl.create_default_context(cafile=get_cert_path(bundle or True))
