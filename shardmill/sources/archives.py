"""Open the members of zip and tar archives, each as a file. Nothing is unpacked to disk."""

import io
import posixpath
import stat
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from shardmill.common.text import KIB, MIB, listed
from shardmill.errors import SourceError
from shardmill.options.budget import PARSED_COPIES
from shardmill.sources.columns import ReadRequest
from shardmill.sources.content import HEAD, Dialect, SourceBytes
from shardmill.sources.files import ARCHIVES, LAYOUT_MARKER, METADATA_FILE, stem_and_suffix
from shardmill.sources.formats.webdataset import FILES_JUDGED, has_only_media, starts_with_samples
from shardmill.sources.kinds import choose_data
from shardmill.sources.layouts.hub_card import has_configs
from shardmill.sources.media import media_kind
from shardmill.sources.members import Member, Members, damage_reported, not_excluded
from shardmill.sources.repositories import (
    LARGEST_IGNORE_FILE,
    WHY_PASSED_OVER,
    choose_content,
    is_ignore_file,
    is_repository,
    reads_whole_files,
    splits_of_content,
)
from shardmill.sources.splits import splits_by_name
from shardmill.sources.tar_entries import TarEntry, tar_entries, tidy_name
from shardmill.sources.workbooks import open_sheets
from shardmill.sources.zip_members import open_zip_member
from shardmill.storage.location import RandomAccessFile

_DEEPEST_NESTING = 2
_ZIP_BUFFER_BYTES = 256 * KIB
_WORKBOOK_MARKER = "xl/workbook.xml"
_DOCUMENT_MARKERS = {"[Content_Types].xml", "mimetype"}
_SAMPLED_TAR_BYTES = 64 * MIB  # Sampling chooses among the members that start within this much.


def open_members(archive: SourceBytes, dialect: Dialect, request: ReadRequest) -> Members:
    """Yield the members of a zip or tar archive that are data. A workbook is a zip archive, and yields its sheets.

    A WebDataset archive is read as one file, so it yields itself, with a request that names that format.
    """
    if isinstance(archive, Member) and archive.depth >= _DEEPEST_NESTING:
        raise SourceError({archive.url: "is an archive within an archive within another. Unpack the outer one."})
    open_kind = _open_zip if dialect.format == "zip" else _open_tar
    with damage_reported(archive.url):
        yield from open_kind(archive, dialect, request)


class _Choice(NamedTuple):
    splits: dict[str, str]  # The split of each member to read.
    is_repository: bool


def _choose_members(archive: SourceBytes, names: list[str], starts: dict[str, bytes], request: ReadRequest) -> _Choice:
    """Choose the members to read. An archive is judged as a folder of loose files, or as a repository, would be.

    `starts` has the start of each member of which `_start_needed` asks for one.
    """
    has_card = any(has_configs(start) for name, start in starts.items() if _may_be_card(name))
    as_repository = reads_whole_files(request.options) and is_repository(names) and not has_card
    if not as_repository and (has_card or any(map(LAYOUT_MARKER.search, names)) or _is_media_folder(names, starts)):
        cause = "holds a table or a dataset with its own list of files, which can't be followed within an archive."
        raise SourceError({archive.url: f"{cause} Unpack it, and name its folder."})
    wanted = not_excluded(archive, names)
    if as_repository:
        data = choose_content(wanted, {name: start for name, start in starts.items() if is_ignore_file(name)})
    else:
        data = choose_data(wanted, archive.url, request.options.format)
    _refuse_repeated_names(archive, wanted, data)
    if not data and len(wanted) == len(names):
        raise SourceError({archive.url: f"holds no data file, only {listed(names, 5) or 'folders'}."})

    passed_over = len(wanted) - len(data)
    if passed_over:
        why = WHY_PASSED_OVER if as_repository else "not data"
        archive.read_as[f"other members of {archive.kind} not at all, since they are {why}"] = passed_over
    find_splits = splits_of_content if as_repository else splits_by_name
    splits = find_splits(data, archive.url) if archive.file.may_hold_splits else None
    splits = splits or dict.fromkeys(data, archive.file.split)
    archive.splits.update(split for name, split in splits.items() if stem_and_suffix(name)[1] not in ARCHIVES)
    return _Choice(splits, as_repository)


def _member(archive: SourceBytes, choice: _Choice, *, name: str, size: int, read: Callable[[int], bytes]) -> Member:
    split = choice.splits[name]
    return Member(archive, name=name, split=split, size=size, read=read, in_repository=choice.is_repository)


def _is_media_folder(names: list[str], starts: dict[str, bytes]) -> bool:
    """Return whether there are images or the like, and metadata that seems to name them."""
    lists_files = any(b"file_name" in start for name, start in starts.items() if METADATA_FILE.search(name))
    return lists_files and any(map(media_kind, names))


def _refuse_repeated_names(archive: SourceBytes, names: list[str], data: list[str]) -> None:
    """Raise if two data members share a name. The later may be an update of the earlier, or hold further records."""
    counts = Counter(names)
    repeated = [name for name in data if counts[name] > 1]
    if repeated:
        cause = f"has more than one member named {listed(repeated, 3)}, as when an archive was added to."
        remedy = "Unpack it to keep only the last of each, or make it again with a name for each member."
        raise SourceError({archive.url: f"{cause} {remedy}"})


def _may_be_card(name: str) -> bool:
    """Return whether the member is a README.md at the top of the archive, or in a folder there."""
    return name.count("/") < 2 and posixpath.basename(name) == "README.md"


def _start_needed(name: str) -> int:
    """Return how many bytes of a member's start have a say in which members are read."""
    if is_ignore_file(name):
        return LARGEST_IGNORE_FILE
    return HEAD if _may_be_card(name) or METADATA_FILE.search(name) else 0


# Zip


def _open_zip(archive: SourceBytes, dialect: Dialect, request: ReadRequest) -> Members:
    size, read = archive.random_access(dialect.compression)
    zip_file = zipfile.ZipFile(io.BufferedReader(RandomAccessFile(size, read), _ZIP_BUFFER_BYTES))
    infos = [info for info in zip_file.infolist() if _is_plain_file(info)]
    names = [tidy_name(info.filename) for info in infos]
    files = dict(zip(names, infos, strict=True))

    if _WORKBOOK_MARKER in files:
        xml_bytes = sum(info.file_size for name, info in files.items() if name.endswith(".xml"))
        memory = size + PARSED_COPIES * xml_bytes
        archive.check_fits("sheets", size=xml_bytes, memory=memory, remedy="save them as CSV")
        yield from open_sheets(archive, read(0, size), request)
        return
    if files.keys() & _DOCUMENT_MARKERS:
        raise SourceError({archive.url: "is an office document or an e-book. Save it as text, CSV or .xlsx."})

    starts = {}
    for name in filter(_start_needed, files):
        with open_zip_member(zip_file, files[name], archive) as read_start:
            starts[name] = read_start(_start_needed(name))
    choice = _choose_members(archive, sorted(names), starts, request)
    for name in choice.splits:
        with open_zip_member(zip_file, files[name], archive) as read_member:
            yield _member(archive, choice, name=name, size=files[name].file_size, read=read_member), request


def _is_plain_file(info: zipfile.ZipInfo) -> bool:
    unix_mode = info.external_attr >> 16
    return not info.is_dir() and not stat.S_ISLNK(unix_mode)


# Tar


def _open_tar(archive: SourceBytes, dialect: Dialect, request: ReadRequest) -> Members:
    """Read the archive twice, since it has no list of its members: for their names, and then for the chosen ones."""
    compression = dialect.compression
    if isinstance(archive, Member):  # A member can be read only once, so it is held in memory.
        size, read = archive.random_access(compression)
        archive.hold(read(0, size))
        compression = None

    def read_entries() -> Iterator[TarEntry]:
        archive.consumed = 0
        return tar_entries(archive.decompressed(archive.chunks(), compression))

    may_be_webdataset = request.options.format == "auto" and not reads_whole_files(request.options)
    names = []
    last_offset = 0
    starts = {}
    for entry in read_entries():
        names.append(entry.name)
        last_offset = entry.offset
        if size_needed := _start_needed(entry.name):
            starts[entry.name] = entry.read(size_needed)
        if may_be_webdataset and len(names) == FILES_JUDGED and starts_with_samples(names):
            break
        if request.sampling and entry.offset + entry.size > _SAMPLED_TAR_BYTES:
            break
    if may_be_webdataset and (starts_with_samples(names) or has_only_media(names)):
        archive.consumed = 0
        yield archive, replace(request, options=request.options.model_copy(update={"format": "webdataset"}))
        return

    choice = _choose_members(archive, names, starts, request)
    for entry in read_entries():
        if entry.name in choice.splits:
            yield _member(archive, choice, name=entry.name, size=entry.size, read=entry.read), request
        if request.sampling and entry.offset >= last_offset:
            return
