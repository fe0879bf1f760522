"""The members of zip and tar archives, and the sheets of workbooks, each as a file. Nothing is unpacked to disk."""

import csv
import datetime
import io
import lzma
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec

from shardmill.common.text import KIB, MIB, inert, listed
from shardmill.errors import SourceError, import_extra
from shardmill.options.budget import PARSED_COPIES
from shardmill.sources.columns import ReadRequest
from shardmill.sources.content import CHUNK, HEAD, ChunkFile, Dialect, SourceBytes
from shardmill.sources.kinds import choose_data
from shardmill.sources.splits import splits_by_name
from shardmill.storage.location import RandomAccessFile

_DEEPEST = 2
_OWN_LAYOUT = re.compile(
    r"(^|/)(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json|manifests/\d{8}\.json|dataset_dict\.json)"
)
_SAMPLED = 64 * MIB  # of a tar archive, for the names of its first members
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    UnicodeError,
)

Members = Iterator[tuple[SourceBytes, ReadRequest]]


class Member(SourceBytes):
    """It can be peeked at again and again, and then read once."""

    def __init__(self, archive: SourceBytes, name: str, split: str, size: int, read: Callable[[int], bytes]) -> None:
        names = {"url": f"{archive.url}/{name}", "name": f"{archive.file.name}/{name}"}
        file = msgspec.structs.replace(archive.file, **names, split=split, size=size, seekable=False)
        super().__init__(file, {}, archive.budget)
        self.kind = f"{'a sheet' if archive.kind.startswith('.xls') else self.kind} in {archive.kind}"
        self.depth: int = archive.depth + 1 if isinstance(archive, Member) else 1
        self._archive_url, self._read_more, self._peeked = archive.url, read, list[bytes]()

    def stream(self, block: int) -> Iterator[bytes]:
        yield from self._peeked[:]
        with _damage_reported(self._archive_url):
            while data := self._read_more(block):
                self._peeked += [data] if block == HEAD else []
                yield data


def open_members(content: SourceBytes, dialect: Dialect, request: ReadRequest) -> Members:
    if isinstance(content, Member) and content.depth >= _DEEPEST:
        raise SourceError({content.url: "is an archive within an archive within another. Unpack the outer one."})
    with _damage_reported(content.url):
        yield from (_zip if dialect.format == "zip" else _tar)(content, dialect, request)


@contextmanager
def _damage_reported(url: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:  # zipfile raises RuntimeError for a password, and for a compression that it lacks
        raise SourceError(
            {url: f"can't be read as an archive: {inert(str(error), 200)}. Copy it again, or unpack it."}
        ) from error


def _choose(content: SourceBytes, names: list[str], cards: list[bytes], request: ReadRequest) -> dict[str, str]:
    """The split of each member to read. An archive is judged as a folder would be."""
    wanted = _not_excluded(content, names)
    if any(map(_OWN_LAYOUT.search, names)) or any(re.search(rb"(?m)^configs:", card) for card in cards):
        cause = "holds a table or a dataset with its own list of files, which can't be followed within an archive."
        raise SourceError({content.url: f"{cause} Unpack it, and name its folder."})
    data = choose_data(wanted, content.url, request.options.format)
    if not data and len(wanted) == len(names):
        raise SourceError({content.url: f"holds no data file, only {listed(names, 5) or 'folders'}."})
    splits = splits_by_name(data, content.url) if content.file.may_hold_splits else None
    if len(data) < len(wanted):
        content.read_as[f"other members of {content.kind} not at all, since they are not data"] = len(wanted) - len(
            data
        )
    return splits or dict.fromkeys(data, content.file.split)


def _not_excluded(content: SourceBytes, names: list[str]) -> list[str]:
    file = content.file
    return [n for n in names if not any(e.matches(f"{file.url}/{n}", f"{file.name}/{n}") for e in file.exclusions)]


def _is_card(name: str) -> bool:
    return name.count("/") < 2 and posixpath.basename(name) == "README.md"


def _tidy(name: str) -> str:
    return inert(posixpath.normpath(name).lstrip("/"))


def _zip(content: SourceBytes, dialect: Dialect, request: ReadRequest) -> Members:
    size, read = content.random_access(dialect.compression)
    archive = zipfile.ZipFile(io.BufferedReader(RandomAccessFile(size, read), 256 * KIB))
    files = {
        _tidy(i.filename): i for i in archive.infolist() if not (i.is_dir() or stat.S_ISLNK(i.external_attr >> 16))
    }
    if "xl/workbook.xml" in files:
        unpacked = sum(info.file_size for name, info in files.items() if name.endswith(".xml"))
        content.check_fits("sheets", unpacked, size + PARSED_COPIES * unpacked, "save them as CSV")
        yield from _sheets(content, read(0, size), request)
        return
    if files.keys() & {"[Content_Types].xml", "mimetype"}:
        raise SourceError({content.url: "is an office document or an e-book. Save it as text, CSV or .xlsx."})
    cards = [archive.open(info).read(HEAD) for name, info in files.items() if _is_card(name)]
    for name, split in _choose(content, sorted(files), cards, request).items():
        with archive.open(files[name]) as member:
            yield Member(content, name, split, files[name].file_size, member.read), request


def _tar(content: SourceBytes, dialect: Dialect, request: ReadRequest) -> Members:
    """It has no list of its members, so it is read twice: for their names, and then for the chosen ones."""
    held = content.random_access(dialect.compression) if isinstance(content, Member) else None

    def entries() -> Iterator[tuple[int, str, Any]]:
        content.consumed = 0
        file = ChunkFile(
            iter([held[1](0, held[0])]) if held else content.decompressed(content.chunks(), dialect.compression)
        )
        with tarfile.open(fileobj=file, mode="r:") as archive:
            while entry := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if entry.isfile():
                    yield entry.offset, _tidy(entry.name), (entry.size, archive.extractfile(entry))
        # tarfile stops without a word at a header that is damaged or cut off.
        if file.last_read != bytes(tarfile.BLOCKSIZE) or any(
            data.strip(b"\0") for data in iter(lambda: file.read(CHUNK), b"")
        ):
            raise tarfile.ReadError("it is cut off or damaged, or something follows its end")

    offsets: dict[str, int] = {}  # of a name that was added twice, the later one counts
    cards = []
    for offset, name, (size, member) in entries():
        offsets[name] = offset
        cards += [member.read(HEAD)] if _is_card(name) else []
        if request.sampling and offset + size > _SAMPLED:
            break
    splits, last = _choose(content, list(offsets), cards, request), max(offsets.values())
    for offset, name, (size, member) in entries():
        if name in splits and offsets[name] == offset:
            yield Member(content, name, splits[name], size, member.read), request
        if request.sampling and offset >= last:
            return


def _sheets(content: SourceBytes, data: bytes, request: ReadRequest) -> Members:
    """Each sheet goes on as CSV, so that titles, headers and types follow the same rules."""
    calamine = import_extra("python_calamine", "xlsx", f"{content.url} is a workbook")
    settings = {"format": "csv", "delimiter": ",", "no_quotes": False, "encoding": None}
    request = replace(request, options=request.options.model_copy(update=settings))
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
        names = _not_excluded(content, names)
        splits = splits_by_name(names, content.url) if content.file.may_hold_splits else None
        for name in names:
            text = io.StringIO()
            rows = ([_cell_text(cell) for cell in row] for row in book.get_sheet_by_name(name).to_python())
            csv.writer(text, lineterminator="\n").writerows(row if any(row) else [] for row in rows)
            sheet = text.getvalue().encode()
            yield (
                Member(
                    content, name, splits[name] if splits else content.file.split, len(sheet), io.BytesIO(sheet).read
                ),
                request,
            )
    except calamine.CalamineError as error:
        raise SourceError({content.url: f"can't be read as a workbook: {error}. Save it again, or as CSV."}) from None


def _cell_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**63:  # a workbook has no integers
        return str(int(cell))
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else str(cell)
