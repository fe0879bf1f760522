"""The one wrapper around local disks and fsspec stores.

Other code uses a `Location` to read, list, and write small files, and an `Upload` to write large ones. Every request
that changes a store is made within `watchdog.writing()`, which refuses work that was given up.
"""

from shardmill.storage.entry import Entry
from shardmill.storage.location import Location
from shardmill.storage.upload import Upload, open_upload

__all__ = ["Entry", "Location", "Upload", "open_upload"]
