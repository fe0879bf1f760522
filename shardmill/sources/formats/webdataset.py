"""Read a WebDataset archive: a tar archive in which neighbouring files with one *key* are a sample.

The key is a file's path up to the first dot of its name, and the rest names its column. So 007.jpg and 007.seg.png
give the sample 007 the columns `jpg` and `seg.png`.
"""

import io
import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from shardmill.errors import SourceError
from shardmill.format.receipt import Reject
from shardmill.sources.blocks import too_large
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.compression import decompress, find_compression
from shardmill.sources.content import Dialect, SourceBytes, first_bytes
from shardmill.sources.files import COMPRESSED, METADATA_FILE, stem_and_suffix
from shardmill.sources.formats.samples import Sample, as_records, is_wanted, reject_sample
from shardmill.sources.media import media_kind, media_value
from shardmill.sources.members import damage_reported, is_excluded
from shardmill.sources.split_keywords import split_of_folder
from shardmill.sources.tar_entries import TarEntry, tar_entries

KEY = "__key__"
FILES_JUDGED = 100

_KEY_AND_COLUMN = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
# Hidden files and the format's own, such as __meta__, are in no sample.
_IN_NO_SAMPLE = re.compile(r"(^|/)\.[^./]|^(\./)?__[^/]*__(/|$)|(^|/)(__MACOSX/|(README|LICEN[CS]E)\.\w+$)")
_TEXT_SUFFIXES = {"txt", "text", "transcript"}
_INTEGER_SUFFIXES = {"cls", "cls2", "index", "inx", "id"}
_JSON_SUFFIXES = {"json", "jsn"}
_TELLING_SUFFIXES = {"cls", "npy", "npz", "pth", "pyd", "ten", "mp", "msg", "cbor"}  # No other corpus has these.
_TABLE_SUFFIXES = {"jsonl", "ndjson", "csv", "tsv", "parquet", "arrow"}


def starts_with_samples(names: list[str]) -> bool:
    """Return whether most of an archive's first files are in samples of several files, of the kinds that are usual."""
    judged = filter(_key_of, names[:FILES_JUDGED])
    samples = [[_last_suffix(name) for name in files] for _, files in groupby(judged, _key_of)]
    if any(_TABLE_SUFFIXES.intersection(suffixes) for suffixes in samples):
        return False
    return 2 * sum(map(_is_usual_sample, samples)) > len(samples)


def has_only_media(names: Iterable[str]) -> bool:
    """Return whether an archive's files are samples that may have a single file each, such as images."""
    suffixes = {_last_suffix(name) for name in names if _key_of(name)}
    return bool(suffixes) and all(map(_is_binary_payload, suffixes))


def read_webdataset(content: SourceBytes, dialect: Dialect, request: ReadRequest, start: int, end: int) -> Parsed:
    """Yield a record for each sample of a whole archive."""
    entries = tar_entries(content.decompressed(content.chunks(), dialect.compression))
    with damage_reported(content.url):
        yield from as_records(_samples(content, entries, request), content.url, request)


def _is_usual_sample(suffixes: list[str]) -> bool:
    is_text_with_metadata = bool(_TEXT_SUFFIXES.intersection(suffixes) and _JSON_SUFFIXES.intersection(suffixes))
    return len(suffixes) > 1 and (is_text_with_metadata or any(map(_is_binary_payload, suffixes)))


def _is_binary_payload(suffix: str) -> bool:
    return suffix in _TELLING_SUFFIXES or media_kind(suffix) is not None


def _key_of(name: str) -> str | None:
    found = _KEY_AND_COLUMN.fullmatch(name)
    return found[1] if found and not _IN_NO_SAMPLE.search(name) else None


def _last_suffix(name: str) -> str:
    """Return the suffix that says what a file holds, once it is decompressed."""
    return stem_and_suffix(name)[1]


def _samples(archive: SourceBytes, entries: Iterator[TarEntry], request: ReadRequest) -> Iterator[Sample | Reject]:
    groups = groupby(_files_of_samples(archive, entries), lambda entry: _key_of(entry.stored_name) or "")
    folder_by_split: dict[str, str] = {}
    for number, (key, files) in enumerate(groups, start=1):
        folder = posixpath.dirname(key)
        if folder and archive.file.may_hold_splits and (split := split_of_folder(folder)):
            folder_by_split.setdefault(split, folder)
            _refuse_several_splits(archive, list(folder_by_split.values()))
        yield _read_sample(archive, files, request, number=number, key=key)


def _refuse_several_splits(archive: SourceBytes, folders: list[str]) -> None:
    if len(folders) > 1:
        cause = f"has samples in both {folders[0]}/ and {folders[1]}/, and a WebDataset archive is of one split."
        remedy = "Make an archive for each, leave one out with --exclude, or pass --split train=SOURCE to train on all."
        raise SourceError({archive.url: f"{cause} {remedy}"})


def _files_of_samples(archive: SourceBytes, entries: Iterator[TarEntry]) -> Iterator[TarEntry]:
    for entry in entries:
        if METADATA_FILE.search(entry.name):
            cause = f"holds {entry.name} beside its samples, which can't be followed within an archive."
            raise SourceError({archive.url: f"{cause} Unpack it, and name its folder."})
        if _key_of(entry.stored_name) is None:
            archive.read_as[f"other members of {archive.kind} not at all, since they are in no sample"] += 1
        elif not is_excluded(archive, entry.name):
            yield entry


def _read_sample(
    archive: SourceBytes, files: Iterator[TarEntry], request: ReadRequest, *, number: int, key: str
) -> Sample | Reject:
    limit = request.record_limit
    columns: dict[str, Any] = {KEY: key}
    features = {}
    size = 0
    problem = None
    for entry in files:
        column = entry.stored_name.removeprefix(f"{key}.").lower()
        if column in columns:
            cause = f"has more than one member named {entry.name}. Make it again with a name for each member."
            raise SourceError({archive.url: cause})
        columns[column] = None
        if kind := media_kind(_last_suffix(entry.name)):
            features[column] = {"_type": kind}
        if not is_wanted(column, request):
            continue
        if size + entry.size > limit:
            size += entry.size
            continue
        try:
            content = _content_of(entry, archive, limit)
            size += len(content)
            if size <= limit:
                columns[column] = _decode(content, entry.stored_name)
        except (ValueError, EOFError, RecursionError, MemoryError) as error:
            problem = problem or f'"{column}" is not valid: {error}'
    if size > limit:
        problem = too_large(size, limit)
    if problem:
        return reject_sample(archive.url, number=number, name=key, size=size, reason=problem)
    return Sample(number=number, name=key, size=size, columns=columns, features=features)


def _content_of(entry: TarEntry, archive: SourceBytes, limit: int) -> bytes:
    """Return a file's bytes. One that is named as compressed is decompressed, up to one byte past the limit."""
    content = entry.read(entry.size)
    compression = find_compression(content) if entry.name.lower().endswith(COMPRESSED) else None
    if compression is None:
        return content
    return first_bytes(decompress([content], compression, f"{archive.url}/{entry.name}", archive.budget), limit + 1)


def _decode(content: bytes, name: str) -> Any:
    """Return the value that `datasets` makes of a file. One that may run code when it is loaded stays bytes."""
    suffix = _last_suffix(name)
    if suffix in _TEXT_SUFFIXES:
        return content.decode()
    if suffix in _INTEGER_SUFFIXES:
        return int(content)
    if suffix in _JSON_SUFFIXES:
        return json.loads(content)
    if suffix == "npy":
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    return media_value(content, name) if media_kind(suffix) else content
