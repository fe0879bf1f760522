"""Open the members of zip and tar archives, each as a file. Nothing is unpacked to disk."""

import io
import posixpath
import re
import stat
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardmill.common.text import KIB, MIB, inert, listed
from shardmill.errors import SourceError
from shardmill.options.budget import PARSED_COPIES
from shardmill.sources.columns import ReadRequest
from shardmill.sources.content import CHUNK, HEAD, ChunkFile, Dialect, SourceBytes
from shardmill.sources.files import ARCHIVES, stem_and_suffix
from shardmill.sources.kinds import choose_data
from shardmill.sources.layouts.hub_card import has_configs
from shardmill.sources.members import Member, Members, damage_reported, not_excluded
from shardmill.sources.splits import splits_by_name
from shardmill.sources.workbooks import open_sheets
from shardmill.sources.zip_members import open_zip_member
from shardmill.storage.location import RandomAccessFile

_DEEPEST_NESTING = 2
# These mark Delta, Hudi, Iceberg, a shardmill dataset and a saved DatasetDict.
_LAYOUT_MARKER = re.compile(
    r"(^|/)(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json|manifests/\d{8}\.json|dataset_dict\.json)"
)
_ZIP_BUFFER_BYTES = 256 * KIB
_WORKBOOK_MARKER = "xl/workbook.xml"
_DOCUMENT_MARKERS = {"[Content_Types].xml", "mimetype"}
_SAMPLED_TAR_BYTES = 64 * MIB  # Sampling chooses among the members that start within this much.


def open_members(archive: SourceBytes, dialect: Dialect, request: ReadRequest) -> Members:
    """Yield the members of a zip or tar archive that are data. A workbook is a zip archive, and yields its sheets."""
    if isinstance(archive, Member) and archive.depth >= _DEEPEST_NESTING:
        raise SourceError({archive.url: "is an archive within an archive within another. Unpack the outer one."})
    open_kind = _open_zip if dialect.format == "zip" else _open_tar
    with damage_reported(archive.url):
        yield from open_kind(archive, dialect, request)


def _choose_members(archive: SourceBytes, names: list[str], cards: list[bytes], request: ReadRequest) -> dict[str, str]:
    """Return the split of each member to read. An archive is judged as a folder of loose files would be.

    `cards` has the start of each README.md that may be a Hub dataset's card.
    """
    if any(_LAYOUT_MARKER.search(name) for name in names) or any(has_configs(card) for card in cards):
        cause = "holds a table or a dataset with its own list of files, which can't be followed within an archive."
        raise SourceError({archive.url: f"{cause} Unpack it, and name its folder."})
    wanted = not_excluded(archive, names)
    data = choose_data(wanted, archive.url, request.options.format)
    _refuse_repeated_names(archive, wanted, data)
    if not data and len(wanted) == len(names):
        raise SourceError({archive.url: f"holds no data file, only {listed(names, 5) or 'folders'}."})
    splits = splits_by_name(data, archive.url) if archive.file.may_hold_splits else None
    passed_over = len(wanted) - len(data)
    if passed_over:
        archive.read_as[f"other members of {archive.kind} not at all, since they are not data"] = passed_over
    splits = splits or dict.fromkeys(data, archive.file.split)
    archive.splits.update(split for name, split in splits.items() if stem_and_suffix(name)[1] not in ARCHIVES)
    return splits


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


def _tidy_name(name: str) -> str:
    return inert(posixpath.normpath(name).lstrip("/"))


# Zip


def _open_zip(archive: SourceBytes, dialect: Dialect, request: ReadRequest) -> Members:
    size, read = archive.random_access(dialect.compression)
    zip_file = zipfile.ZipFile(io.BufferedReader(RandomAccessFile(size, read), _ZIP_BUFFER_BYTES))
    infos = [info for info in zip_file.infolist() if _is_plain_file(info)]
    names = [_tidy_name(info.filename) for info in infos]
    files = dict(zip(names, infos, strict=True))

    if _WORKBOOK_MARKER in files:
        xml_bytes = sum(info.file_size for name, info in files.items() if name.endswith(".xml"))
        memory = size + PARSED_COPIES * xml_bytes
        archive.check_fits("sheets", size=xml_bytes, memory=memory, remedy="save them as CSV")
        yield from open_sheets(archive, read(0, size), request)
        return
    if files.keys() & _DOCUMENT_MARKERS:
        raise SourceError({archive.url: "is an office document or an e-book. Save it as text, CSV or .xlsx."})

    cards = []
    for name in filter(_may_be_card, files):
        with open_zip_member(zip_file, files[name], archive) as read_card:
            cards.append(read_card(HEAD))
    for name, split in _choose_members(archive, sorted(names), cards, request).items():
        with open_zip_member(zip_file, files[name], archive) as read_member:
            yield Member(archive, name=name, split=split, size=files[name].file_size, read=read_member), request


def _is_plain_file(info: zipfile.ZipInfo) -> bool:
    unix_mode = info.external_attr >> 16
    return not info.is_dir() and not stat.S_ISLNK(unix_mode)


# Tar


class _TarEntry(NamedTuple):
    name: str
    offset: int  # Where its header is in the uncompressed archive.
    size: int
    read: Callable[[int], bytes]


def _open_tar(archive: SourceBytes, dialect: Dialect, request: ReadRequest) -> Members:
    """Read the archive twice, since it has no list of its members: for their names, and then for the chosen ones."""
    held = None
    if isinstance(archive, Member):  # A member can be read only once, so it is held in memory.
        size, read = archive.random_access(dialect.compression)
        held = read(0, size)

    def read_entries() -> Iterator[_TarEntry]:
        archive.consumed = 0
        if held is not None:
            return _tar_entries(iter([held]))
        return _tar_entries(archive.decompressed(archive.chunks(), dialect.compression))

    names = []
    last_offset = 0
    cards = []
    for entry in read_entries():
        names.append(entry.name)
        last_offset = entry.offset
        if _may_be_card(entry.name):
            cards.append(entry.read(HEAD))
        if request.sampling and entry.offset + entry.size > _SAMPLED_TAR_BYTES:
            break
    splits = _choose_members(archive, names, cards, request)

    for entry in read_entries():
        if entry.name in splits:
            yield Member(archive, name=entry.name, split=splits[entry.name], size=entry.size, read=entry.read), request
        if request.sampling and entry.offset >= last_offset:
            return


def _tar_entries(chunks: Iterator[bytes]) -> Iterator[_TarEntry]:
    """Yield the plain files of an uncompressed tar archive. Each can be read until the next one is asked for."""
    file = ChunkFile(chunks)
    with tarfile.open(fileobj=file, mode="r:") as tar:
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # Otherwise it would keep every header in memory.
            if info.isfile():
                content = tar.extractfile(info)
                assert content is not None
                yield _TarEntry(name=_tidy_name(info.name), offset=info.offset, size=info.size, read=content.read)
    # tarfile stops without a word at a header that is damaged or cut off. A whole archive ends in nothing but zeros.
    stopped_at_end_block = file.last_read == bytes(tarfile.BLOCKSIZE)
    if not stopped_at_end_block or not _has_only_zeros_left(file):
        raise tarfile.ReadError("it is cut off or damaged, or something follows its end")


def _has_only_zeros_left(file: ChunkFile) -> bool:
    while data := file.read(CHUNK):
        if data.strip(b"\0"):
            return False
    return True
