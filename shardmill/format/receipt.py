"""A receipt: what one attempt at a shard read and wrote.

A *shard* is the input of one task, and the files that it writes. Its *key* is a hash of that input and of the settings.
"""

import zlib
from collections.abc import Iterable, Iterator, MutableMapping

import msgspec

from shardmill.format.funnel import FunnelStage
from shardmill.format.scores import ScoreSample


class SourceRange(msgspec.Struct, frozen=True, gc=False):
    """The range of a source file that a shard read: the records that start in [start, end)."""

    url: str
    size: int
    identity: str | None
    start: int
    end: int


class StoredFile(msgspec.Struct, gc=False):
    """A file of a dataset. Its path is relative to the dataset's folder."""

    path: str
    size: int
    sha256: str


class DataFile(StoredFile):
    """A Parquet file of rows. The lists have an item for each of its row groups."""

    split: str
    digest: str  # of the decoded content, so it doesn't change with the Parquet encoding or library
    footer_size: int
    footer_sha256: str
    group_rows: list[int]
    group_tokens: list[int]
    group_bytes: list[int]


class Counts(msgspec.Struct, gc=False):
    """Where every record went. Always: read = accepted + skipped + rejected.

    A transform takes the accepted records, but for the pages that --extract drops. What it gives is stored as
    documents, or counted as dropped, transform_skipped or transform_rejected.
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
    divided: int = 0  # documents that packing cut up
    surrogates: int = 0  # lone surrogates that became U+FFFD
    read_bytes: int = 0
    rejected_bytes: int = 0
    dropped: int = 0  # records that curation, --sample or --max-tokens left out
    without_reasoning: int = 0  # conversations of which the chat template left out an earlier turn's reasoning
    with_losses: int = 0  # conversations of which it left out the list of tools, or what --allow-template-loss allows
    past_limit: int = 0  # records that were read beyond the one that reached --max-tokens
    past_limit_bytes: int = 0
    nothing_to_train: int = 0  # skipped records that have tokens, but none to train on
    equal_sides: int = 0  # skipped preference records
    untrained_pieces: int = 0  # pieces of divided documents that were left out, as they have nothing to train on

    @property
    def all_skipped(self) -> int:
        return self.skipped + self.transform_skipped

    @property
    def all_rejected(self) -> int:
        return self.rejected + self.transform_rejected

    @property
    def rejected_share(self) -> float:
        """The share of the records that were rejected, or the share of their bytes if that is greater.

        What was read past --max-tokens is left out, since its amount depends on where shards end.
        """
        read = max(self.read - self.past_limit, 1)
        made_by_transform = self.transform_out * read / max(self.read, 1)
        before_transform = self.rejected / read
        after_transform = self.transform_rejected / max(made_by_transform, 1)
        of_bytes = self.rejected_bytes / max(self.read_bytes - self.past_limit_bytes, 1)
        return min(1.0, max(before_transform + after_transform, of_bytes))

    def __add__(self, other: "Counts") -> "Counts":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Counts(*(a + b for a, b in pairs))


class Reject(msgspec.Struct, omit_defaults=True):
    """A bad record. It is one line of a rejects file."""

    file: str
    position: str
    reason: str
    size: int
    content: str
    line_in_range: int | None = None  # if its position counts bytes; see `origins.py`

    @property
    def number(self) -> int:
        """The number in its position, such as 7 for "line 7"."""
        return int(self.position.rpartition(" ")[2])


class Slice(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Some arrays that follow each other in a sidecar, which is a file of deduplication. Each is called a piece."""

    path: str
    offset: int
    sizes: bytes  # the size of each piece, as little-endian uint32


class SketchBlock(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The stored sketches of some documents, in order. Each follows its document's number within the shard."""

    first: int  # the first of those numbers
    words: int  # the uint64 in each sketch
    pieces: Slice


class Scan(msgspec.Struct, gc=False):
    """What reading a shard for --dedup leaves, in place of data files."""

    file: StoredFile
    documents: int  # how many came to curation
    marks: list[Slice]  # for each document, the verdict of the stages before deduplication, and a hash of its text
    runs: list[Slice]  # the hashes by which the documents that those stages kept are compared
    sketches: list[SketchBlock] = []  # with --dedup near, what confirms that two documents are alike
    sizes: list[Slice] = []  # for each document, the bytes of its text after each of those stages that edits texts


class Receipt(msgspec.Struct, gc=False):
    """The proof that a shard is done. `inventory.py` lists the files that it owns."""

    key: str
    attempt: str  # the random id in the names of its files
    sources: list[SourceRange]
    files: list[DataFile]
    rejects: StoredFile | None
    counts: Counts
    lengths: list[int]  # Entry i counts the documents of 2**i to 2**(i+1) - 1 tokens.
    origins: StoredFile | None = None  # where in the sources each document was read
    lines: int | None = None  # how many the last of `sources` has, if that is read by line
    funnel: list[FunnelStage] = []  # what each stage of curation took in and let through
    dropped: StoredFile | None = None  # the examples of what curation dropped
    fates: StoredFile | None = None  # what curation did with each document
    hosts: StoredFile | None = None  # the funnel by host
    all_dropped: StoredFile | None = None  # with --keep-dropped, each dropped document in full
    scan_key: str | None = None  # with --dedup, the key of the shard's scan

    # A version's index, which lists its receipts, leaves out the fields from here on. Only builds need them.
    scan: Scan | None = None  # set in a scan's receipt, which has no data files
    revision: int = 1  # of the code that built the shard, or found that it would build the same
    read_as: dict[str, int] = msgspec.field(default_factory=dict)  # the number of files that were read in each way
    member_splits: list[str] = []  # the splits that its archives hold, whether or not any of their records is stored
    has_held_out: bool = False  # whether any record that was read is of a held-out split
    is_cut_short: bool = False  # whether --max-tokens left out some of its records
    held_out_tokens: int = 0  # those of its tokens that were read from held-out splits, which --max-tokens ignores
    scores: dict[str, ScoreSample] = msgspec.field(default_factory=dict)  # by the name of each --score
    source_digest: str | None = None  # a hash of the bytes in `sources`, if they are local
    basis: str | None = None  # a hash of all that decides the shard, except its files' places and bytes

    @property
    def training_tokens(self) -> int:
        """The tokens that count towards --max-tokens. They include those that --validation-fraction moved."""
        return self.counts.tokens - self.held_out_tokens


_ANY_FILE = DataFile("data/train/.parquet", 0, "", "train", "", 0, "", [], [], [])
_FIELD_NAMES = msgspec.msgpack.encode(Receipt("", "", [SourceRange("", 0, "", 0, 0)], [_ANY_FILE], None, Counts(), []))
"""Half of an encoded receipt is the names of its fields. With these as zlib's dictionary, they take next to no room."""
_WINDOW_BITS = -12  # A small window is quick to set up. The minus sign leaves out zlib's header.
_decoder = msgspec.msgpack.Decoder(Receipt)


def _pack(receipt: Receipt) -> bytes:
    compressor = zlib.compressobj(level=1, wbits=_WINDOW_BITS, memLevel=4, zdict=_FIELD_NAMES)
    return compressor.compress(msgspec.msgpack.encode(receipt)) + compressor.flush()


def _unpack(packed: bytes) -> Receipt:
    return _decoder.decode(zlib.decompressobj(_WINDOW_BITS, zdict=_FIELD_NAMES).decompress(packed))


class Receipts(MutableMapping[str, Receipt]):
    """Receipts by key, in order. They are held compressed, since as objects they take many times the memory."""

    def __init__(self, receipts: Iterable[Receipt] = ()) -> None:
        self.encoded = {receipt.key: _pack(receipt) for receipt in receipts}

    def __getitem__(self, key: str) -> Receipt:
        return _unpack(self.encoded[key])

    def __setitem__(self, key: str, receipt: Receipt) -> None:
        self.encoded[key] = _pack(receipt)

    def __delitem__(self, key: str) -> None:
        del self.encoded[key]

    def __contains__(self, key: object) -> bool:
        return key in self.encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self.encoded)

    def __len__(self) -> int:
        return len(self.encoded)

    def only(self, keys: Iterable[str]) -> "Receipts":
        """Return the receipts of these keys, in the keys' order. The two mappings share their memory."""
        chosen = Receipts()
        chosen.encoded = {key: self.encoded[key] for key in keys}
        return chosen
