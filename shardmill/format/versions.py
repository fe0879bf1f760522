"""URL@VERSION, which names a version wherever a dataset is named."""

import re
from typing import Any

from shardmill.errors import UsageError
from shardmill.format.manifest import Manifest, list_versions, read_manifest
from shardmill.storage import Location, hub

_WITH_VERSION = re.compile(r"(?P<url>.*[^/])/*@(?P<version>[0-9]{1,9})")


def split_version(location: Location) -> tuple[Location, int | None]:
    """Return the dataset and the version that a location may name. A folder of that very name must come first."""
    found = _WITH_VERSION.fullmatch(location.url)
    if found is None or location.is_web or hub.ends_in_revision(location.url):
        return location, None
    return Location(found["url"], location.options), int(found["version"])


def with_version(dataset: Location, version: int) -> str:
    """Return URL@VERSION, or just the URL of a repository on the Hub, after which that would name a revision."""
    url = f"{dataset.url}@{version}"
    _, understood = split_version(Location(url))
    return url if understood else dataset.url


def open_version(url: Any, options: dict[str, Any], version: int | None = None) -> tuple[Location, Manifest]:
    """Return a dataset's folder, and the manifest of the version that the URL or `version` names, or of the latest."""
    given = Location(url, options)
    root, named = split_version(given)
    if named is None or list_versions(given):
        return given, read_manifest(given, version)
    if version is not None and version != named:
        raise UsageError(f"{given} names version {named}, and version {version} is asked for too. Give one.")
    return root, read_manifest(root, named)


def refuse_version(location: Location, remedy: str) -> None:
    """Raise if a location names one version of a dataset, where only the whole dataset makes sense."""
    root, named = split_version(location)
    if named is not None and not list_versions(location) and list_versions(root):
        raise UsageError(f"{location} is one version of the dataset {root}. {remedy}")
