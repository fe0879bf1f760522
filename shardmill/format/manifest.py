"""A manifest: one version of a dataset."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from shardmill.common.text import listed
from shardmill.errors import DatasetError, MissingError, UsageError
from shardmill.format.columns import INPUT_IDS
from shardmill.format.funnel import FunnelStage
from shardmill.format.lineage import Lineage
from shardmill.format.paths import manifest_path
from shardmill.format.receipt import Counts, DataFile, StoredFile
from shardmill.format.scores import ScoreSummary
from shardmill.storage import Location

FORMAT_VERSION = 2


class Tensor(msgspec.Struct, frozen=True):
    """The type of a column that holds an array of the same shape in every row."""

    dtype: str
    shape: tuple[int, ...]


class StoredColumn(msgspec.Struct, omit_defaults=True):
    """A column of a dataset. Its type is a name such as "string" or "list<int32>"."""

    name: str
    type: str
    tensor: Tensor | None = None
    ids: bool = False  # whether it holds token ids, for a column other than input_ids
    feature: dict[str, Any] | None = None  # what Hugging Face's `datasets` takes it for, if that has media or classes


def id_columns(schema: Iterable[StoredColumn]) -> list[str]:
    """Return the names of the columns that hold token ids, in a tokenized dataset."""
    return [column.name for column in schema if column.ids or column.name == INPUT_IDS]


def format_for(schema: Iterable[StoredColumn]) -> int:
    """Return the oldest format that holds these columns. Readers of format 1 would pad further ids with 0."""
    return 2 if any(column.ids for column in schema) else 1


class TokenizerInfo(msgspec.Struct, frozen=True):
    """The tokenizer that a version was built with. Its files are stored with the dataset."""

    name: str
    hash: str  # of all its stored files; it names their folder
    vocabulary_hash: str  # of what maps tokens to ids, so two copies of a tokenizer compare equal
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int
    files: list[StoredFile]

    @property
    def definition(self) -> StoredFile:
        """Its tokenizer.json."""
        return next(file for file in self.files if file.path.endswith("/tokenizer.json"))


class Split(msgspec.Struct):
    """The totals of one split."""

    rows: int
    tokens: int
    files: int
    size: int
    digest: str  # of its files' decoded content, in order


class Manifest(msgspec.Struct, kw_only=True):
    """One version of a dataset. A version is published by creating its manifest, which never changes afterwards."""

    format_version: int = 1
    version: int
    parent: int | None
    created: str
    written_by: str
    fingerprint: str  # A hash of the attempts that it publishes. Equal fingerprints mean the very same files.
    index: StoredFile
    schema: list[StoredColumn]
    recipe: dict[str, Any]  # the options and assets that decided its rows
    tokenizer: TokenizerInfo | None
    pack: int | None
    splits: dict[str, Split]
    counts: Counts
    lengths: list[int]  # as in a receipt
    source_bytes: int
    exclude: list[str]
    passed_over: list[str]  # the first of the sources' files that are not data
    funnel: list[FunnelStage] = []
    duplicates: StoredFile | None = None
    eval_index: StoredFile | None = None  # the test sets of --decontaminate
    matched_items: StoredFile | None = None  # the test items that its examples of contamination match
    assets: list[StoredFile] = []  # any other files that stages used, such as a model
    draws: dict[str, int] = {}  # how often its records have been through each kind of sampling, upstream too
    source_templates: list[str] = []  # hashes of the chat templates behind the tokenized datasets that it was made from
    scores: dict[str, ScoreSummary] = {}  # by the name of each --score
    lineage: Lineage | None = None  # The releases of formats 1 and 2 recorded none.


def content_digest(manifest: Manifest) -> str:
    """Return a hash that two versions share if they have the same rows."""
    digests = {name: split.digest for name, split in manifest.splits.items()}
    return hashlib.sha256(msgspec.json.encode(digests, order="sorted")).hexdigest()


def summarize_splits(files: Iterable[DataFile]) -> dict[str, Split]:
    """Return each split's totals, from a version's data files in row order."""
    splits: dict[str, Split] = {}
    digests = {}
    for file in files:
        if file.split not in splits:
            splits[file.split] = Split(rows=0, tokens=0, files=0, size=0, digest="")
            digests[file.split] = hashlib.sha256()
        split = splits[file.split]
        split.rows += sum(file.group_rows)
        split.tokens += sum(file.group_tokens)
        split.files += 1
        split.size += file.size
        digests[file.split].update(file.digest.encode())
    for name, digest in digests.items():
        splits[name].digest = digest.hexdigest()
    return splits


def list_versions(root: Location) -> list[int]:
    names = (root / "manifests").walk()
    return sorted(int(name[:8]) for name in names if re.fullmatch(r"\d{8}\.json", name))


def latest_manifest(root: Location) -> Manifest | None:
    versions = list_versions(root)
    return read_manifest(root, versions[-1]) if versions else None


def read_manifest(root: Location, version: int | None = None) -> Manifest:
    """Return the manifest of the given version, or of the latest."""
    if version is None:
        if manifest := latest_manifest(root):
            return manifest
        raise UsageError(f"{root} holds no published dataset. Check the path, or run shardmill build.")
    location = root / manifest_path(version)
    try:
        fields = msgspec.json.decode(location.read(), type=dict[str, Any])
        stored_as = fields.get("format_version")
        if isinstance(stored_as, int) and stored_as > FORMAT_VERSION:
            raise DatasetError(
                f"{location} has format_version {stored_as}, and this shardmill reads up to "
                f"{FORMAT_VERSION}. Upgrade shardmill."
            )
        return msgspec.convert(fields, Manifest)
    except MissingError:
        versions = listed(map(str, list_versions(root))) or "none"
        raise UsageError(f"{root} has no version {version}. Its versions: {versions}.") from None
    except msgspec.DecodeError as error:
        raise DatasetError(
            f"{location} is damaged: {error}. Restore it, or delete it and run the build again."
        ) from error


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
