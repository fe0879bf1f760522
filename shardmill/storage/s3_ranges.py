"""Read ranges of S3 objects with obstore, and with s3fs wherever obstore can't be used.

botocore, which s3fs runs on, holds the GIL for over 2 ms a request. That is longer than a row group takes to decode.
obstore is written in Rust, and holds it for next to nothing.

obstore is only a short cut. It gets its address, region and credentials from s3fs, and never looks for its own.
Whatever goes wrong in it is left to s3fs to repeat, retry and explain.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit
from urllib.request import getproxies, proxy_bypass

from shardmill.storage import s3

# s3fs makes this many reads before obstore is tried. Each failure doubles the number, and a success resets it.
_FIRST_PAUSE = 8
_LONGEST_PAUSE = 1024

_RENEW_SECONDS = 60  # botocore renews credentials at least 10 minutes before they expire.
_PLAIN_OPTIONS = {"anon", "profile", "endpoint_url", "client_kwargs", "region_name"}
_PROBE_KEY = "probe"

# obstore's threads don't survive a fork, and a child that inherits obstore waits for them for ever. So it is used only
# in the process that imported it. If it was imported before this module was, that process may be another.
_may_be_inherited = "obstore" in sys.modules


def _after_fork() -> None:
    global _may_be_inherited
    _may_be_inherited = "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)


def can_use_obstore(options: dict[str, Any]) -> bool:
    """Return whether this process may use obstore for a store with these storage options.

    Options beyond the plain ones, such as proxies or client certificates, may decide how a connection has to be made.
    """
    has_plain_options = {*options, *options.get("client_kwargs", {})} <= _PLAIN_OPTIONS
    return has_plain_options and not _may_be_inherited and find_spec("obstore") is not None


class BucketAddress(NamedTuple):
    """Where obstore is to send its requests for one bucket."""

    url: str  # An object's URL is this, a slash, and its key.
    region: str  # Requests are signed for this region.


@dataclass(frozen=True)
class _Client:
    """obstore's client for one bucket, with the settings that it was made from."""

    store: Any
    address: BucketAddress
    credentials: s3.Credentials | None
    checked_at: float  # When s3fs last confirmed those settings.


class RangeReader:
    """Reads ranges for one s3fs instance, in one process. It is safe to call from several threads.

    s3fs makes the first reads. By then it has found credentials that work, and has learnt the bucket's region.
    """

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._clients: dict[str, _Client] = {}  # By bucket.
        self._clients_lock = threading.Lock()
        self._pause = _FIRST_PAUSE
        self._reads_to_wait = _FIRST_PAUSE

    def read(self, path: str, start: int, end: int) -> bytes:
        bucket, _, key = path.partition("/")
        if self._reads_to_wait <= 0 and _is_plain_key(key):
            data = self._read_with_obstore(bucket, key, start, end)
            if data is not None:
                self._pause = _FIRST_PAUSE
                return data
            self._back_off()
        data = bytes(self._fs.cat_file(path, start=start, end=end))
        self._reads_to_wait -= 1
        return data

    def _read_with_obstore(self, bucket: str, key: str, start: int, end: int) -> bytes | None:
        """Return exactly these bytes, or None if obstore doesn't get them, for whatever reason."""
        with suppress(Exception):
            client = self._client_for(bucket)
            if client is not None:
                data = bytes(client.store.get_range(key, start=start, end=end))
                return data if len(data) == end - start else None
        return None

    def _back_off(self) -> None:
        if self._reads_to_wait <= 0:  # Threads that fail together count as one failure.
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._reads_to_wait = self._pause
        self._clients = {}  # The credentials may have been renewed, or the server may have dropped its connections.

    def _client_for(self, bucket: str) -> _Client | None:
        """Return a client with s3fs's present settings, or None if obstore can't reach the bucket as s3fs does."""
        with self._clients_lock:
            old = self._clients.get(bucket)
            now = time.time()  # Unlike the monotonic clock, it runs on while the machine sleeps.
            if old and 0 <= now - old.checked_at < _RENEW_SECONDS:
                return old

            address = bucket_address(self._fs, bucket)
            if address is None or _is_behind_proxy(address.url):
                return None
            credentials = s3.session_credentials(self._fs)
            if old and (old.address, old.credentials) == (address, credentials):
                store = old.store  # It has open connections.
            else:
                store = _open_store(self._fs, bucket, address, credentials)
            client = _Client(store=store, address=address, credentials=credentials, checked_at=now)
            self._clients[bucket] = client
            return client


def _is_plain_key(key: str) -> bool:
    """Return whether obstore and s3fs take this key for the same object.

    obstore drops a slash at either end and refuses folders named "", "." or "..". s3fs cuts off a "?versionId=".
    """
    return "?versionId=" not in key and not {"", ".", ".."} & set(key.split("/"))


def bucket_address(fs: Any, bucket: str) -> BucketAddress | None:
    """Return where s3fs sends a bucket's requests, or None if it signs them in a special way, as for S3 Express.

    botocore has many rules for that. So this reads the outcome from a presigned URL, which takes no request to make.
    """
    fs.s3.meta.events.register("choose-signer.s3.GetObject", _choose_version_4, unique_id=__name__)
    url = urlsplit(str(fs.url(f"{bucket}/{_PROBE_KEY}")))
    bucket_url = f"{url.scheme}://{url.netloc}{url.path.removesuffix(f'/{_PROBE_KEY}')}"
    if fs.anon:
        return BucketAddress(url=bucket_url, region="us-east-1")  # Nothing is signed, so any region will do.
    scope = parse_qs(url.query).get("X-Amz-Credential", [""])[0]
    match scope.split("/"):
        case [_access_key, _date, region, "s3", "aws4_request"]:
            return BucketAddress(url=bucket_url, region=region)
    return None


def _choose_version_4(signature_version: object, **_: object) -> str | None:
    """Have botocore presign with version 4. It would use version 2, which names no region, where that once worked."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


def _is_behind_proxy(url: str) -> bool:
    parts = urlsplit(url)
    proxies = getproxies()
    return (parts.scheme in proxies or "all" in proxies) and not proxy_bypass(parts.netloc)


def _open_store(fs: Any, bucket: str, address: BucketAddress, credentials: s3.Credentials | None) -> Any:
    """Make obstore's client. It takes whatever isn't set here from AWS_* variables, which may not be s3fs's choice."""
    from obstore.store import S3Store

    def provide_credentials() -> Any:
        assert credentials is not None
        return {**credentials._asdict(), "expires_at": None}

    client_options: Any = {
        "allow_http": address.url.startswith("http://"),
        "allow_invalid_certificates": False,
        "connect_timeout": timedelta(seconds=fs.connect_timeout),
        "read_timeout": timedelta(seconds=fs.read_timeout),
        "timeout": timedelta(hours=1),  # Its default would end a slow download after 30 seconds.
    }
    if address.url.startswith("https://"):
        client_options["root_certificate"] = _trusted_certificates(fs)
    return S3Store(
        bucket,
        endpoint=address.url,
        aws_endpoint_url_s3=address.url,
        virtual_hosted_style_request=True,  # This means that the endpoint includes the bucket, in its host or path.
        region=address.region,
        s3_express=False,
        request_payer=False,
        skip_signature=credentials is None,
        # Without a provider, obstore would look for credentials itself, and end by asking a metadata address.
        credential_provider=provide_credentials,
        client_options=client_options,
        retry_config={"max_retries": 0},
    )


def _trusted_certificates(fs: Any) -> bytes:
    """Return the certificate authorities that botocore trusts, as PEM. obstore adds them to the system's."""
    from botocore.httpsession import get_cert_path

    bundle = fs.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    return Path(get_cert_path(bundle or True)).read_bytes()
