"""The one wrapper around local disks and fsspec stores."""

from shardmill.storage.location import Entry, Location
from shardmill.storage.upload import Upload, open_upload

__all__ = ["Entry", "Location", "Upload", "open_upload"]
