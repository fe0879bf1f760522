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
from shardmill.format.paths import manifest_path
from shardmill.format.receipt import Counts, DataFile, StoredFile
from shardmill.storage import Location

FORMAT_VERSION = 2


class Tensor(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]


class StoredColumn(msgspec.Struct, omit_defaults=True):
    name: str
    type: str
    tensor: Tensor | None = None
    ids: bool = False  # whether it holds token ids, for a column other than input_ids


def id_columns(schema: Iterable[StoredColumn]) -> list[str]:
    """Of a tokenized dataset."""
    return [column.name for column in schema if column.ids or column.name == INPUT_IDS]


def format_for(schema: Iterable[StoredColumn]) -> int:
    """The oldest format that holds these columns. Readers of format 1 would pad further ids with 0."""
    return 2 if any(column.ids for column in schema) else 1


class TokenizerInfo(msgspec.Struct, frozen=True):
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
        return next(file for file in self.files if file.path.endswith("/tokenizer.json"))


class Split(msgspec.Struct):
    rows: int
    tokens: int
    files: int
    size: int
    digest: str  # of its files' decoded content, in order


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = 1
    version: int
    parent: int | None
    created: str
    written_by: str
    fingerprint: str  # Of the attempts that it publishes, in order. Equal fingerprints mean the very same files.
    index: StoredFile
    schema: list[StoredColumn]
    recipe: dict[str, Any]
    tokenizer: TokenizerInfo | None
    pack: int | None
    splits: dict[str, Split]
    counts: Counts
    lengths: list[int]
    source_bytes: int
    exclude: list[str]
    passed_over: list[str]
    funnel: list[FunnelStage] = []
    duplicates: StoredFile | None = None
    eval_index: StoredFile | None = None


def summarize_splits(files: Iterable[DataFile]) -> dict[str, Split]:
    by_split: dict[str, list[tuple[int, int, int, str]]] = {}
    for file in files:
        totals = (sum(file.group_rows), sum(file.group_tokens), file.size, file.digest)
        by_split.setdefault(file.split, []).append(totals)
    splits = {}
    for name, members in by_split.items():
        rows, tokens, sizes, digests = zip(*members, strict=True)
        digest = hashlib.sha256("".join(digests).encode()).hexdigest()
        splits[name] = Split(rows=sum(rows), tokens=sum(tokens), files=len(members), size=sum(sizes), digest=digest)
    return splits


def list_versions(root: Location) -> list[int]:
    names = (root / "manifests").walk()
    return sorted(int(name[:8]) for name in names if re.fullmatch(r"\d{8}\.json", name))


def latest_manifest(root: Location) -> Manifest | None:
    versions = list_versions(root)
    return read_manifest(root, versions[-1]) if versions else None


def read_manifest(root: Location, version: int | None = None) -> Manifest:
    """The given version, or the latest."""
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
