"""A receipt: what one attempt at a shard read and wrote."""

from collections.abc import Iterable, Iterator, MutableMapping

import msgspec

from shardmill.format.funnel import FunnelStage


class SourceRange(msgspec.Struct, frozen=True, gc=False):
    """The part of a source file that a shard read: the records that start in [start, end)."""

    url: str
    size: int
    identity: str | None
    start: int
    end: int


class StoredFile(msgspec.Struct, gc=False):
    path: str
    size: int
    sha256: str


class DataFile(StoredFile):
    split: str
    digest: str  # of the decoded content, so it doesn't change with the Parquet encoding or library
    footer_size: int
    footer_sha256: str
    group_rows: list[int]
    group_tokens: list[int]
    group_bytes: list[int]


class Counts(msgspec.Struct, gc=False):
    """Where every record went. Always: read = accepted + skipped + rejected.

    A transform takes the accepted records, and then
    transform_out = documents + dropped + transform_skipped + transform_rejected.
    """

    read: int = 0
    accepted: int = 0
    skipped: int = 0
    rejected: int = 0
    transform_in: int = 0
    transform_out: int = 0
    transform_skipped: int = 0
    transform_rejected: int = 0
    documents: int = 0
    rows: int = 0
    tokens: int = 0
    truncated: int = 0
    divided: int = 0  # documents that packing cut into several parts
    surrogates: int = 0  # lone surrogates that became U+FFFD
    read_bytes: int = 0
    rejected_bytes: int = 0
    dropped: int = 0  # sound records that curation, --sample or --max-tokens left out
    without_reasoning: int = 0  # conversations of which the chat template left out an earlier turn's reasoning
    with_losses: int = 0  # those of which it left out the list of tools, or what --allow-template-loss allows

    @property
    def all_skipped(self) -> int:
        return self.skipped + self.transform_skipped

    @property
    def all_rejected(self) -> int:
        return self.rejected + self.transform_rejected

    @property
    def rejected_share(self) -> float:
        """Of the records or of their bytes, whichever is greater."""
        records = self.rejected / max(self.read, 1) + self.transform_rejected / max(self.transform_out, 1)
        return min(1.0, max(records, self.rejected_bytes / max(self.read_bytes, 1)))

    def describe(self) -> str:
        extras = {
            "dropped": self.dropped,
            "truncated": self.truncated,
            "divided": self.divided,
            "lone surrogates replaced": self.surrogates,
            "without earlier turns' reasoning": self.without_reasoning,
            "with tools or messages that the chat template leaves out": self.with_losses,
        }
        parts = [f"{self.read:,} read", f"{self.all_skipped:,} skipped as blank", f"{self.all_rejected:,} rejected"]
        parts += [f"{self.transform_in:,} transformed into {self.transform_out:,}"] if self.transform_in else []
        return ", ".join(parts + [f"{count:,} {what}" for what, count in extras.items() if count])

    def __add__(self, other: "Counts") -> "Counts":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Counts(*(a + b for a, b in pairs))


class Reject(msgspec.Struct):
    """One line of a rejects file."""

    file: str
    position: str
    reason: str
    size: int
    content: str


class Slice(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Pieces that follow each other in a sidecar."""

    path: str
    offset: int
    sizes: bytes  # of each, as little-endian uint32


class Scan(msgspec.Struct, gc=False):
    """What reading a shard for --dedup leaves, in place of data files."""

    file: StoredFile
    documents: int  # that came to curation
    marks: list[Slice]  # the rules' verdict on each
    runs: list[Slice]  # the keys of those that the rules kept


class Receipt(msgspec.Struct, gc=False):
    key: str
    attempt: str
    sources: list[SourceRange]
    files: list[DataFile]
    rejects: StoredFile | None
    counts: Counts
    lengths: list[int]  # entry i counts the documents of 2**i to 2**(i+1) - 1 tokens
    origins: StoredFile | None = None
    lines: int | None = None  # in the last of `sources`, if that is read by line
    funnel: list[FunnelStage] = []
    dropped: StoredFile | None = None  # examples
    scan_key: str | None = None  # with --dedup
    # The index leaves out the rest.
    scan: Scan | None = None
    revision: int = 1  # of the code that built the shard, or found that it would build the same
    read_as: dict[str, int] = msgspec.field(default_factory=dict)  # files, by how they were read
    is_cut_short: bool = False  # by --max-tokens
    source_digest: str | None = None  # of the bytes in `sources`, if they are local
    basis: str | None = None  # a hash of all that decides the shard but for its files' places and bytes

    @property
    def stored(self) -> list[StoredFile]:
        return [
            *self.files,
            *filter(None, [self.rejects, self.origins, self.dropped, self.scan.file if self.scan else None]),
        ]


class Receipts(MutableMapping[str, Receipt]):
    """Receipts by key, in order. They are held as bytes, since as objects they take three to seven times the memory."""

    _decoder = msgspec.msgpack.Decoder(Receipt)

    def __init__(self, receipts: Iterable[Receipt] = ()) -> None:
        self.encoded = {receipt.key: msgspec.msgpack.encode(receipt) for receipt in receipts}

    def __getitem__(self, key: str) -> Receipt:
        return self._decoder.decode(self.encoded[key])

    def __setitem__(self, key: str, receipt: Receipt) -> None:
        self.encoded[key] = msgspec.msgpack.encode(receipt)

    def __delitem__(self, key: str) -> None:
        del self.encoded[key]

    def __contains__(self, key: object) -> bool:
        return key in self.encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self.encoded)

    def __len__(self) -> int:
        return len(self.encoded)

    def only(self, keys: Iterable[str]) -> "Receipts":
        """Those of these keys, in their order. The two share their memory."""
        chosen = Receipts()
        chosen.encoded = {key: self.encoded[key] for key in keys}
        return chosen
