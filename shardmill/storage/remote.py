"""Open fsspec file systems, set up to be safe for shardmill's use, and even out the differences between them."""

import inspect
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardmill.common.watchdog import beat
from shardmill.errors import UsageError, import_extra
from shardmill.storage import hub, s3, web
from shardmill.storage.s3_ranges import RangeReader, can_use_obstore

_GOOGLE_SCHEMES = ("gs", "gcs")
_AZURE_SCHEMES = ("abfs", "abfss", "az")
_OBJECT_STORE_SCHEMES = (*s3.SCHEMES, *_GOOGLE_SCHEMES, *_AZURE_SCHEMES, "hf")
_CLIENT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_PROFILE", "AWS_ACCESS_KEY_ID")


class _Store(NamedTuple):
    """A bucket or a host, as one process sees it. An s3fs instance doesn't survive a fork."""

    process_id: int
    scheme: str
    host: str

    @classmethod
    def of(cls, url: str) -> "_Store":
        scheme, _, rest = url.partition("://")
        return cls(process_id=os.getpid(), scheme=scheme, host=rest.partition("/")[0])


_opened: dict[_Store, dict[tuple[Any, ...], Any]] = {}  # A store has a file system for each set of settings.
_lock = threading.Lock()


def _after_fork() -> None:
    """Replace the lock, which another thread of the parent may have held."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def file_system(url: str, options: dict[str, Any]) -> Any:
    """Return this process's file system for a URL and its storage options. It is opened on first use."""
    store = _Store.of(url)
    environment = [os.environ.get(name) for name in _CLIENT_VARIABLES]
    settings = (hub.is_repository(url), repr(options), *environment)
    with _lock:
        file_systems = _opened.setdefault(store, {})
        if settings not in file_systems:
            file_systems[settings] = _open(url, store.scheme, options)
        return file_systems[settings]


def forget(url: str) -> None:
    """Drop the clients of this URL's store, so that the next request makes a new one."""
    with _lock:
        _opened.pop(_Store.of(url), None)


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
    if scheme in s3.SCHEMES:
        fs = _open_with_fsspec(url, settings | {"config_kwargs": s3.client_config(options)})
        fs.retries = 1  # Retries are ours.
        fs.range_reader = RangeReader(fs) if can_use_obstore(options) else None
        return fs
    if scheme in _GOOGLE_SCHEMES:
        return _open_google(url, settings)
    if scheme in _AZURE_SCHEMES:
        import_extra("adlfs", "azure", f"{url} is on Azure")
    if scheme in web.SCHEMES:
        settings |= web.client_settings(options)
    return _open_with_fsspec(url, settings)


def _open_with_fsspec(url: str, settings: dict[str, Any]) -> Any:
    import fsspec

    try:
        fs, _path = fsspec.url_to_fs(url, **settings)
    except ImportError as error:
        raise UsageError(f"{url} needs a driver that isn't installed. {error}") from error
    return fs


def _open_google(url: str, settings: dict[str, Any]) -> Any:
    """Open gcsfs's plain class. Its default one asks for the bucket's metadata, which few roles may read."""
    plain_class = import_extra("gcsfs.core", "gcs", f"{url} is on Google Cloud Storage").GCSFileSystem
    # Retries are ours. Its own would spend half a minute on a 401, and log a traceback for each refusal.
    request_once = inspect.unwrap(plain_class._request)  # noqa: SLF001 (no setting turns them off)
    class_without_retries = type(plain_class.__name__, (plain_class,), {"_request": request_once})
    return class_without_retries(**settings)


def has_folders(url: str) -> bool:
    """Return whether the store has real folders, which must be made before use and listed one by one.

    An object store has none, and lists a whole tree at once. Making a folder there would ask about the bucket.
    """
    return url.partition("://")[0] not in _OBJECT_STORE_SCHEMES


def is_bucket(url: str) -> bool:
    return not has_folders(url) and "/" not in url.partition("://")[2]


def is_arrow(fs: Any) -> bool:
    """Return whether the file system wraps one of pyarrow's, as that of hdfs:// does."""
    return any(base.__name__ == "ArrowFSWrapper" for base in type(fs).__mro__)


def read_range(fs: Any, path: str, start: int, end: int) -> bytes:
    range_reader: RangeReader | None = getattr(fs, "range_reader", None)
    if range_reader:
        return range_reader.read(path, start, end)
    options = {"seekable": True} if is_arrow(fs) else {}  # Otherwise it would open a stream, and then seek to 0.
    return bytes(fs.cat_file(path, start=start, end=end, **options))


def find(fs: Any, url: str, path: str) -> Iterator[dict[str, Any]]:
    """Yield fsspec's description of every file below a folder.

    fsspec's generic `find` is no use, since it takes a folder that it can't list for an empty one.
    """
    lists_one_level = has_folders(url)
    unlisted = [path]
    while unlisted:
        folder = unlisted.pop()
        try:
            infos = fs.ls(folder, detail=True) if lists_one_level else fs.find(folder, detail=True).values()
        except FileNotFoundError:
            if folder == path:
                return
            raise OSError(f"{folder} went away while it was listed") from None
        beat()
        for info in infos:
            if info["type"] != "directory":
                yield info
            elif lists_one_level and info["name"].strip("/") != folder.strip("/"):
                unlisted.append(info["name"])
