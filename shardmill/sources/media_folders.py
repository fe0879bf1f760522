"""List a source's *media folders*: those whose metadata names files, in a column such as `file_name`.

Each row of the metadata becomes a source file of its own: the first file that it names, which carries the row along.
So rows are divided into shards by their files' sizes, and a change to a row or to a file rebuilds only its shard.
"""

import posixpath
from collections.abc import Iterable, Mapping

import msgspec

from shardmill.errors import UsageError
from shardmill.format.splits import TRAIN
from shardmill.options import Job
from shardmill.sources.files import METADATA_FILE, SourceFile, stem_and_suffix
from shardmill.sources.kinds import TABLES, is_never_data
from shardmill.sources.media import media_kind
from shardmill.sources.media_metadata import Metadata
from shardmill.sources.splits import splits_by_name
from shardmill.storage import Entry, Location


class MediaFolders:
    """The media folders of one source, of which most sources have none.

    The source's data files are chosen `without_content`, so that each metadata file stands for its folder. `expand`
    then puts the rows in its place. `entries` are all of the source's files, and `wanted` those that aren't excluded.
    """

    def __init__(self, folder: Location, entries: Mapping[str, Entry], wanted: list[str], job: Job) -> None:
        self._folder = folder
        candidates = {name: Metadata(folder, name, entries, job) for name in wanted if METADATA_FILE.search(name)}
        with_media = set()
        if candidates:
            with_media = {above for name in entries if media_kind(name) for above in _folders_above(name)}
        self._metadata = {
            name: metadata
            for name, metadata in candidates.items()
            if metadata.lists_files(has_media_below=metadata.prefix in with_media)
        }
        self._prefixes = {metadata.prefix for metadata in self._metadata.values()}
        self._wanted = set(wanted) if self._metadata else set()
        self._unlisted = set(filter(self._is_content, self._wanted))

    def without_content(self, names: Iterable[str]) -> list[str]:
        """Return the names but those of the files that metadata may list."""
        return [name for name in names if not self._is_content(name)] if self._metadata else list(names)

    def expand(self, files: list[SourceFile], *, may_show_splits: bool) -> list[SourceFile]:
        """Return the files, with each metadata file's rows in its place, but for rows that name an excluded file."""
        if not self._metadata:
            return files
        expanded = []
        for file in files:
            if file.name not in self._metadata:
                self._refuse_if_in_media_folder(file)
                expanded.append(file)
                continue
            metadata = self._metadata[file.name]
            rows = []
            for row in metadata.listed_files(file):
                names = metadata.names_of(row)
                self._unlisted.difference_update(names)
                if self._wanted.issuperset(names):
                    rows.append(row)
            expanded += self._with_splits(rows) if may_show_splits and file.split == TRAIN else rows
        return expanded

    def unlisted_urls(self) -> list[str]:
        """Return the files in media folders that no row names. Call this after `expand`."""
        return [f"{self._folder.url}/{name}" for name in sorted(self._unlisted)]

    def _is_in_media_folder(self, name: str) -> bool:
        return not self._prefixes.isdisjoint(_folders_above(name))

    def _is_content(self, name: str) -> bool:
        # Tables, and such files as a Hub dataset's card, keep their say in how the source is read.
        has_say = stem_and_suffix(name)[1] in TABLES or is_never_data(name)
        return self._is_in_media_folder(name) and not has_say

    def _refuse_if_in_media_folder(self, file: SourceFile) -> None:
        if self._is_in_media_folder(file.name):
            raise UsageError(
                f"{file.url} lies in a folder whose metadata lists the records. Leave it out with --exclude, or move "
                "it elsewhere."
            )

    def _with_splits(self, rows: list[SourceFile]) -> list[SourceFile]:
        """Give rows the splits that their files' folders show, as when one metadata file lists train/ and test/."""
        stand_ins = [posixpath.join(posixpath.dirname(row.name), "metadata.csv") for row in rows]
        splits = splits_by_name(list(dict.fromkeys(stand_ins)), self._folder.url)
        if not splits:
            return rows
        return [msgspec.structs.replace(row, split=splits[name]) for row, name in zip(rows, stand_ins, strict=True)]


def _folders_above(name: str) -> list[str]:
    """Return the start of a name up to each of its slashes, after the empty one that stands for the source."""
    return ["", *(name[: position + 1] for position, character in enumerate(name) if character == "/")]
