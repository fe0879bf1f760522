"""The test items that a version's examples of contamination match."""

import gzip
import hashlib

import msgspec

from shardmill.format.index import read_checked, store
from shardmill.format.paths import curation_path
from shardmill.format.receipt import StoredFile
from shardmill.storage import Location

MatchedItems = dict[str, str]
"""The text of each item, by the `passage` of the example's evidence."""


def store_matched_items(root: Location, items: MatchedItems) -> StoredFile:
    data = gzip.compress(msgspec.json.encode(items, order="sorted"), mtime=0)
    return store(root, curation_path(hashlib.sha256(data).hexdigest(), "json.gz"), data)


def read_matched_items(root: Location, file: StoredFile) -> MatchedItems:
    return msgspec.json.decode(gzip.decompress(read_checked(root, file)), type=MatchedItems)
