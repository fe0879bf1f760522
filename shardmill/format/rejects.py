"""A shard's rejects file: JSON Lines, with one `Reject` on each line."""

from collections.abc import Iterable, Iterator

import msgspec

from shardmill.format.paths import inside
from shardmill.format.receipt import Receipt, Reject
from shardmill.storage import Location


def encode_reject(reject: Reject) -> bytes:
    """Return a reject's line. Any further fields of a reader's subclass are not stored."""
    fields = {name: getattr(reject, name) for name in Reject.__struct_fields__}
    return msgspec.json.encode(Reject(**fields)) + b"\n"


def read_rejects(root: Location, receipts: Iterable[Receipt]) -> Iterator[Reject]:
    """Yield the rejects of these shards, holding only a block of a file at a time."""
    for receipt in receipts:
        if receipt.rejects is None:
            continue
        unfinished_line = b""
        for block in inside(root, receipt.rejects.path).blocks(receipt.rejects.size):
            *lines, unfinished_line = (unfinished_line + block).split(b"\n")
            for line in lines:
                yield msgspec.json.decode(line, type=Reject)
