"""fsspec file systems, set up to be safe for shardmill's use, and the identity of their files."""

import gzip
import inspect
import os
import threading
from collections.abc import Iterator
from typing import Any

from shardmill.common.watchdog import beat
from shardmill.errors import UsageError, import_extra
from shardmill.storage import hub
from shardmill.storage.signed import SignedReader, has_plain_options

_GOOGLE, _AZURE = ("gs", "gcs"), ("abfs", "abfss", "az")
_SILENT_SECONDS = 120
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
    key = (os.getpid(), scheme, rest.partition("/")[0], hub.is_repository(url), repr(options), *environment)
    with _lock:
        if key not in _opened:
            _opened[key] = _open(url, scheme, options)
        return _opened[key]


def forget(url: str) -> None:
    """The next request for this store makes a new client."""
    scheme, _, rest = url.partition("://")
    with _lock:
        for key in [key for key in _opened if key[1:3] == (scheme, rest.partition("/")[0])]:
            del _opened[key]


def _open(url: str, scheme: str, options: dict[str, Any]) -> Any:
    import fsspec

    if "::" in scheme:
        raise UsageError(f"{url} is a chained URL, which shardmill doesn't read. Name the store itself.")
    if scheme not in fsspec.available_protocols():
        raise UsageError(f"{url} names an unknown store, {scheme}. Use a path or a URL like s3://bucket/key.")
    if hub.is_repository(url):
        return hub.HubFiles(options)
    options = {name: value for name, value in options.items() if name != hub.COMMITS}
    settings: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False, **options}
    if scheme in _GOOGLE:
        return _open_google(url, settings)
    if scheme in _AZURE:
        import_extra("adlfs", "azure", f"{url} is on Azure")
    s3 = scheme in ("s3", "s3a")
    if s3:
        # Retries are ours. Three layers of them would multiply, and turn a wrong endpoint into minutes.
        ours: dict[str, Any] = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}
        if not _has_own_endpoint(options):  # or botocore would presign for the global host, which newer regions lack
            ours["s3"] = {"addressing_style": "virtual"}
        settings["config_kwargs"] = ours | options.get("config_kwargs", {})
    if scheme in ("http", "https"):
        import aiohttp

        # By default it would ask for gzip, of which ranges are no use, and end any download after five minutes.
        limits = aiohttp.ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        settings["client_kwargs"] = {"timeout": limits} | options.get("client_kwargs", {})
        settings["headers"] = {"Accept-Encoding": "identity"} | options.get("headers", {})
    try:
        fs = fsspec.url_to_fs(url, **settings)[0]
    except ImportError as error:
        raise UsageError(f"{url} needs a driver that isn't installed. {error}") from error
    if s3:
        fs.retries = 1
        fs.signed_reader = SignedReader(fs) if has_plain_options(options) else None
    return fs


def _open_google(url: str, settings: dict[str, Any]) -> Any:
    """gcsfs's default class asks for the bucket's metadata, which few roles may read, so this is its plain one."""
    plain = import_extra("gcsfs.core", "gcs", f"{url} is on Google Cloud Storage").GCSFileSystem
    # Retries are ours. Its own would spend half a minute on a 401, and log a traceback for each refusal.
    once = inspect.unwrap(plain._request)  # noqa: SLF001 (no setting turns them off)
    return type(plain.__name__, (plain,), {"_request": once})(**settings)


def has_folders(url: str) -> bool:
    """Object stores have none to make, and list a whole tree at once. Making one would ask about the bucket."""
    return url.partition("://")[0] not in ("s3", "s3a", "hf", *_GOOGLE, *_AZURE)


def is_bucket(url: str) -> bool:
    return not has_folders(url) and "/" not in url.partition("://")[2]


def read_range(fs: Any, path: str, start: int, end: int) -> bytes:
    if signed := getattr(fs, "signed_reader", None):
        return bytes(signed.read(path, start, end))
    options = {"seekable": True} if is_arrow(fs) else {}  # it would open a stream, and then seek to 0
    return bytes(fs.cat_file(path, start=start, end=end, **options))


def is_arrow(fs: Any) -> bool:
    """Whether it wraps one of pyarrow's file systems, as hdfs:// does."""
    return any(kind.__name__ == "ArrowFSWrapper" for kind in type(fs).__mro__)


def find(fs: Any, url: str, path: str) -> Iterator[dict[str, Any]]:
    """Every file below a folder. fsspec's generic `find` takes a folder that it can't list for an empty one."""
    folders = [path]
    while folders:
        folder = folders.pop()
        try:
            infos = fs.ls(folder, detail=True) if has_folders(url) else fs.find(folder, detail=True).values()
        except FileNotFoundError:
            if folder == path:
                return
            raise OSError(f"{folder} went away while it was listed") from None
        beat()
        for info in infos:
            if info["type"] != "directory":
                yield info
            elif has_folders(url) and info["name"].strip("/") != folder.strip("/"):
                folders.append(info["name"])


def _has_own_endpoint(options: dict[str, Any]) -> bool:
    import botocore.session

    names = {*options, *options.get("client_kwargs", {}), *(name for name in os.environ if os.environ[name])}
    profiles = botocore.session.Session().full_config.get("profiles", {}).values()
    in_profile = any({"endpoint_url", "services", "s3"} & profile.keys() for profile in profiles)
    return in_profile or bool(names & {"endpoint_url", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"})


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
            if response.headers.get("Content-Encoding", "identity") != "identity":  # its sizes are not the file's
                return None, found, False
            if response.status != 206:
                return response.content_length, found, False
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
            return (int(total), found, True) if total.isdigit() else (None, found, False)

    result: tuple[int | None, str | None, bool] = sync(fs.loop, probe)
    return result


def web_content(answer: Any) -> Any:
    """An open answer of a web server, without any compression that the server added."""
    encoding = answer.r.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "x-gzip"):
        raise UsageError(f"{answer.url} is sent as {encoding}, though it was asked for as it is. Download it first.")
    return answer if encoding == "identity" else gzip.GzipFile(fileobj=answer)
