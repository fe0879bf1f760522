"""A shard's funnel by host: how many documents of each of its commonest hosts met each fate."""

import gzip

import msgspec

from shardmill.format.index import read_checked
from shardmill.format.receipt import StoredFile
from shardmill.storage import Location

HOSTS_OF_A_SHARD = 1000
"""How many hosts a shard stores counts of. In a crawl, storing them all would take too much room."""


class HostsOfFate(msgspec.Struct):
    """The documents that were dropped for one reason, by host. For those that were kept, both names are empty."""

    stage: str
    reason: str
    documents: dict[str, int]


class HostCounts(msgspec.Struct):
    fates: list[HostsOfFate]
    is_complete: bool  # whether these are all of the shard's hosts


def encode_hosts(counts: HostCounts) -> bytes:
    return gzip.compress(msgspec.json.encode(counts), 6, mtime=0)


def read_hosts(root: Location, file: StoredFile) -> HostCounts:
    return msgspec.json.decode(gzip.decompress(read_checked(root, file)), type=HostCounts)
