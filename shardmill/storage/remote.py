"""fsspec file systems, set up to be safe for shardmill's use, and the identity of their files."""

import os
import threading
from typing import Any

from shardmill.errors import UsageError
from shardmill.storage.signed import SignedReader, has_plain_options

_DRIVERS = {"gs": "gcsfs", "gcs": "gcsfs", "abfs": "adlfs", "abfss": "adlfs", "az": "adlfs", "sftp": "paramiko"}
_IDENTITY_FIELDS = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime")

_opened: dict[tuple[Any, ...], Any] = {}
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def file_system(url: str, options: dict[str, Any]) -> Any:
    """This process's file system for a URL. An s3fs instance doesn't survive a fork."""
    scheme, _, rest = url.partition("://")
    environment = [os.environ.get(name) for name in ("AWS_ENDPOINT_URL", "AWS_PROFILE", "AWS_ACCESS_KEY_ID")]
    key = (os.getpid(), scheme, rest.partition("/")[0], repr(options), *environment)
    with _lock:
        if key not in _opened:
            _opened[key] = _open(url, scheme, options)
        return _opened[key]


def _open(url: str, scheme: str, options: dict[str, Any]) -> Any:
    import fsspec

    if "::" in scheme:
        raise UsageError(f"{url} is a chained URL, which shardmill doesn't read. Name the store itself.")
    if scheme not in fsspec.available_protocols():
        raise UsageError(f"{url} names an unknown store, {scheme}. Use a path or a URL like s3://bucket/key.")
    settings: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False, **options}
    s3 = scheme in ("s3", "s3a")
    if s3:
        # Retries are ours. Three layers of them would multiply, and turn a wrong endpoint into minutes.
        ours = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}
        settings["config_kwargs"] = ours | options.get("config_kwargs", {})
    try:
        fs = fsspec.url_to_fs(url, **settings)[0]
    except ImportError as error:
        remedy = f"Run: pip install {_DRIVERS[scheme]}" if scheme in _DRIVERS else str(error)
        raise UsageError(f"{url} needs a driver that isn't installed. {remedy}") from error
    if s3:
        fs.retries = 1
        fs.signed_reader = SignedReader(fs) if has_plain_options(options) else None
    return fs


def read_range(fs: Any, path: str, start: int, end: int) -> bytes:
    if signed := getattr(fs, "signed_reader", None):
        return bytes(signed.read(path, start, end))
    return bytes(fs.cat_file(path, start=start, end=end))


def identity(info: dict[str, Any]) -> str | None:
    """What changes when the file does, if the store tells."""
    return next((str(info[field]).strip('"') for field in _IDENTITY_FIELDS if info.get(field)), None)


def probe_http(fs: Any, url: str) -> tuple[int | None, str | None, bool]:
    """A web file's size, identity and whether it can be read in ranges.

    Asking for one byte is the only sure test: a server may ignore Range and send everything.
    """
    from fsspec.asyn import sync

    async def probe() -> tuple[int | None, str | None, bool]:
        session = await fs.set_session()
        headers = fs.kwargs.get("headers", {}) | {"Range": "bytes=0-0", "Accept-Encoding": "identity"}
        async with session.get(fs.encode_url(url), **fs.kwargs | {"headers": headers}) as response:
            found = response.headers.get("ETag") or response.headers.get("Last-Modified")
            if response.status == 416:
                return 0, found, True
            response.raise_for_status()
            if response.status != 206:
                return response.content_length, found, False
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
            return (int(total), found, True) if total.isdigit() else (None, found, False)

    result: tuple[int | None, str | None, bool] = sync(fs.loop, probe)
    return result
