"""Read the metadata.csv, .jsonl or .parquet of a media folder, and check the files that its rows name."""

import os
import posixpath
import re
import secrets
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import msgspec

from shardmill.common.text import inert, listed, parse_size
from shardmill.errors import SourceError, UsageError
from shardmill.format.receipt import Reject
from shardmill.format.splits import TRAIN
from shardmill.options import Job, ReadOptions
from shardmill.options.budget import Budget
from shardmill.records.batch import Records, as_list
from shardmill.sources.columns import ReadRequest
from shardmill.sources.content import SourceBytes
from shardmill.sources.files import HUB_CACHE, Attachment, ListedRow, SourceFile, stem_and_suffix
from shardmill.sources.formats.listed_row import names_in
from shardmill.sources.kinds import TABLES
from shardmill.sources.media import media_kind
from shardmill.sources.read import FileRange, read_range
from shardmill.sources.settings import FileSettings
from shardmill.storage import Entry, Location

_FILE_COLUMN = re.compile(r"\s*(?:(?P<column>.+)_)?file_name(?P<plural>s?)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class _Row:
    place: str  # Such as "line 7".
    columns: dict[str, Any]


class Metadata:
    """One metadata file. If it `lists_files`, then `listed_files` gives a source file for each of its rows.

    `folder` is the source, `name` is the file's path from there, and `entries` are all files of the source.
    """

    def __init__(self, folder: Location, name: str, entries: Mapping[str, Entry], job: Job) -> None:
        self.prefix = name.removesuffix(posixpath.basename(name))  # The names of its files start with this.
        self._folder = folder
        self._name = name
        self._url = f"{folder.url}/{name}"
        self._entries = entries
        self._job = job
        self._settings: FileSettings | None = None
        self._own_features: Mapping[str, Any] = {}

    def lists_files(self, *, has_media_below: bool) -> bool:
        """Return whether it names files to load. Otherwise it is a table like any other, or lists the tables."""
        try:
            with closing(self._batches()) as batches:
                first = next((item for item in batches if isinstance(item, Records)), None)
        except SourceError:
            return False  # The build will say what is wrong with it.
        columns = first.columns if first else {}
        cells = [cell for name in columns if _FILE_COLUMN.fullmatch(name) for cell in as_list(columns[name])]
        names = [name for cell in cells for name in names_in(cell) if isinstance(name, str)]
        if not names or all(stem_and_suffix(name)[1] in TABLES for name in names):
            return False
        return has_media_below or any(self.prefix + _normalized(name) in self._entries for name in names)

    def listed_files(self, metadata_file: SourceFile) -> Iterator[SourceFile]:
        """Yield a source file for each row, in order. They take their split and constants from `metadata_file`."""
        if metadata_file.settings:  # A card's columns are those of the records, and not of the metadata.
            self._settings = msgspec.structs.replace(metadata_file.settings, columns=None)
        header, kinds = self._survey()
        new_names = {name: _column_for(name, kinds.get(name)) for name in header}
        if repeated := [name for name, count in Counter(new_names.values()).items() if count > 1]:
            raise UsageError(f'{self._url} has a column "{listed(repeated)}", as its files would be named. Rename it.')
        file_columns = tuple(new_names[name] for name in kinds)
        features = {new_names[name]: _feature_for(name, kind) for name, kind in kinds.items() if kind}
        encoded_features = msgspec.json.encode({**self._own_features, **features})

        for row in self._rows():
            values = {new_name: row.columns.get(name) for name, new_name in new_names.items()}
            values |= {column: self._checked(values[column], row) for column in file_columns}
            names = dict.fromkeys(name for column in file_columns for name in names_in(values[column]))
            # A row that names no file is read from the metadata alone.
            own_name, *other_names = names or [posixpath.basename(self._name)]
            listed_row = ListedRow(
                own_name=own_name,
                values=self._encode(values, row),
                file_columns=file_columns,
                features=encoded_features,
                others=tuple(self._attachment(name) for name in other_names),
            )
            name = self.prefix + own_name
            entry = self._entries[name]
            yield msgspec.structs.replace(
                metadata_file,
                url=f"{self._folder.url}/{name}",
                name=name,
                size=entry.size,
                identity=entry.identity,
                path=None if metadata_file.path is None else name,
                settings=None,
                row=listed_row,
            )

    def names_of(self, file: SourceFile) -> list[str]:
        """Return the paths from the source of all files that the row of one of `listed_files` names."""
        assert file.row
        return [file.name, *(self.prefix + other.name for other in file.row.others)]

    def _survey(self) -> tuple[list[str], dict[str, str | None]]:
        """Return the columns of all rows, and for each column that names files, their commonest kind of media."""
        header: dict[str, None] = {}
        counts: dict[str, Counter[str | None]] = {}
        for row in self._rows():
            header |= dict.fromkeys(row.columns)
            for column in filter(_FILE_COLUMN.fullmatch, row.columns):
                kinds = (media_kind(str(name)) for name in names_in(row.columns[column]) if name)
                counts.setdefault(column, Counter()).update(kinds)
        return list(header), {
            column: max(kinds, key=kinds.__getitem__, default=None) for column, kinds in counts.items()
        }

    def _batches(self) -> Generator[Records | Reject, None, None]:
        entry = self._entries[self._name]
        file = SourceFile(
            url=self._url,
            name=self._name,
            split=TRAIN,
            size=entry.size,
            identity=entry.identity,
            settings=self._settings,
        )
        given = self._job.read
        options = ReadOptions(
            encoding=given.encoding,
            delimiter=given.delimiter,
            no_quotes=given.no_quotes,
            max_record_size=given.max_record_size,
        )
        content = SourceBytes(file, self._job.source_options, Budget(parse_size(self._job.run.worker_memory)))
        request = ReadRequest(options, wanted=None, header_hints=("file_name",))
        return read_range(content, FileRange.whole(file), request)

    def _rows(self) -> Iterator[_Row]:
        for item in self._batches():
            if isinstance(item, Reject):
                raise UsageError(f"{self._url}, {item.position}, can't be read: {item.reason}. Mend that row.")
            for number, values in enumerate(zip(*map(as_list, item.columns.values()), strict=True)):
                self._own_features = item.origins.files[number].features
                yield _Row(item.origins.place(number), dict(zip(item.columns, values, strict=True)))

    def _checked(self, cell: Any, row: _Row) -> Any:
        """Return a cell with its names as the listing has them. Raise if one is no file within this folder."""
        if isinstance(cell, list):
            return [self._checked(name, row) for name in cell]
        if cell is None or cell == "":
            return None
        naming = f'{self._url}, {row.place}, names "{inert(str(cell), 200)}"'
        name = _normalized(str(cell))
        if name.startswith(("/", "../")) or "://" in str(cell):
            raise UsageError(f"{naming}, which is outside its folder. Move the file there, and give its relative path.")
        entry = self._entries.get(self.prefix + name)
        if entry is None or (entry.is_link and not os.path.exists(self._url_of(name))):
            raise UsageError(f"{naming}, which isn't there. Add the file, or remove the row.")
        if entry.is_link and not self._holds(os.path.realpath(self._url_of(name))):
            raise UsageError(f"{naming}, which is a link to a file outside the source. Copy the file in its place.")
        return name

    def _url_of(self, name: str) -> str:
        return f"{self._folder.url}/{self.prefix}{name}"

    def _holds(self, real_path: str) -> bool:
        source = os.path.realpath(self._folder.url).rstrip("/") + "/"
        snapshot = HUB_CACHE.match(source)
        return real_path.startswith(f"{snapshot[1]}/" if snapshot else source)

    def _attachment(self, name: str) -> Attachment:
        entry = self._entries[self.prefix + name]
        # Nothing shows that a file with no identity is unchanged, so it gets a new one every time.
        return Attachment(name=name, size=entry.size, identity=entry.identity or secrets.token_hex(8))

    def _encode(self, values: dict[str, Any], row: _Row) -> bytes:
        try:
            return msgspec.msgpack.encode(values)
        except (TypeError, OverflowError) as error:
            cause = f"has a value that can't be kept: {error}. Store it as text."
            raise UsageError(f"{self._url}, {row.place}, {cause}") from error


def _normalized(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _column_for(name: str, kind: str | None) -> str:
    """Return the record's column for one of the metadata. `file_name` gives `image`, and `mask_file_name` `mask`."""
    found = _FILE_COLUMN.fullmatch(name)
    if not found:
        return name
    return found["column"] or (kind or "file").lower() + found["plural"].lower()


def _feature_for(name: str, kind: str) -> dict[str, Any]:
    feature = {"_type": kind}
    return {"feature": feature, "_type": "List"} if name.strip().lower().endswith("s") else feature
