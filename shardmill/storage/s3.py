"""Set up s3fs, and make the requests for which its own methods are too costly or need too many permissions.

In this file `fs` is an s3fs instance, and a `path` is "bucket/key".
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from shardmill.storage.entry import Entry, remote_entry

SCHEMES = ("s3", "s3a")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_EXPRESS_SUFFIX = "--x-s3"


class Credentials(NamedTuple):
    """The keys that sign a request to S3. Only temporary ones have a token."""

    access_key_id: str
    secret_access_key: str
    token: str | None


def client_config(options: dict[str, Any]) -> dict[str, Any]:
    """Return s3fs's `config_kwargs`. Those among the user's storage options win over ours."""
    # Retries are ours. Three layers of them would multiply, and turn a wrong endpoint into minutes.
    config: dict[str, Any] = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}
    if not _has_own_endpoint(options):
        # Otherwise botocore would give the global host as a bucket's address, and newer regions lack that.
        config["s3"] = {"addressing_style": "virtual"}
    user_config: dict[str, Any] = options.get("config_kwargs", {})
    return config | user_config


def _has_own_endpoint(options: dict[str, Any]) -> bool:
    """Return whether the options, the environment or any AWS profile may name another endpoint than Amazon's."""
    import botocore.session

    if "endpoint_url" in options or "endpoint_url" in options.get("client_kwargs", {}):
        return True
    if any(os.environ.get(name) for name in _ENDPOINT_VARIABLES):
        return True
    profiles = botocore.session.Session().full_config.get("profiles", {}).values()
    return any({"endpoint_url", "services", "s3"} & profile.keys() for profile in profiles)


def session_credentials(fs: Any) -> Credentials | None:
    """Return the credentials that s3fs has found in the environment, a profile or a role, for another client to use.

    They are renewed first if they are about to expire. An anonymous instance has none.
    """
    from fsspec.asyn import sync

    if fs.anon:
        return None
    renewable = sync(fs.loop, fs.session.get_credentials)
    current = sync(fs.loop, renewable.get_frozen_credentials)
    return Credentials(access_key_id=current.access_key, secret_access_key=current.secret_key, token=current.token)


def object_request(fs: Any, path: str, method: str, **arguments: Any) -> Any:
    """Call a method of botocore's client that is about one object, and return the answer."""
    bucket, _, key = path.partition("/")
    return fs.call_s3(method, Bucket=bucket, Key=key, **arguments)


def stat(fs: Any, path: str) -> Entry:
    """Return an object's entry. For a missing one, `fs.info` would go on to ask for the bucket, which few roles may."""
    head = object_request(fs, path, "head_object", **fs.req_kw)
    return remote_entry(head["ContentLength"], head)


def bucket_and_prefix(folder_path: str) -> tuple[str, str]:
    """Return a folder's bucket, and what the keys of all its files start with."""
    bucket, _, key = folder_path.partition("/")
    return bucket, f"{key}/" if key else ""


def walk(fs: Any, path: str, prefix: str, list_page: Callable[[dict[str, Any]], Any]) -> dict[str, Entry]:
    """Return the files below a folder by their relative paths: those that start with `prefix`, and perhaps more.

    `list_page` makes one ListObjectsV2 request, with retries. s3fs's `find` would keep a dict of a dozen fields for
    each key, which is gigabytes for a million.
    """
    bucket, folder_prefix = bucket_and_prefix(path)
    if bucket.endswith(_EXPRESS_SUFFIX):  # S3 Express lists only whole folders.
        prefix = prefix[: prefix.rfind("/") + 1]
    found: dict[str, Entry] = {}
    request = {"Bucket": bucket, "Prefix": folder_prefix + prefix, **fs.req_kw}
    while True:
        page = list_page(request)
        for item in page.get("Contents", ()):
            is_folder_marker = item["Key"].endswith("/")
            if not is_folder_marker:
                found[item["Key"][len(folder_prefix) :]] = remote_entry(item["Size"], item)
        if not page.get("IsTruncated"):
            return found
        request["ContinuationToken"] = page["NextContinuationToken"]
