"""Find a phrase in a version, with no index. Tokens are decoded first, so a phrase may start or end within one."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from shardmill.common.text import listed
from shardmill.common.threads import map_ahead
from shardmill.errors import UsageError
from shardmill.explore import OnProgress, no_progress
from shardmill.explore.texts import Texts, documents_of
from shardmill.explore.upstream import Upstreams
from shardmill.explore.version import Address, Place, Version
from shardmill.format.arrays import running_total
from shardmill.format.columns import DOC_LENGTHS
from shardmill.format.manifest import StoredColumn
from shardmill.reader.io.groups import GroupReader

_CHARACTERS_AROUND = 80
_MOST_THREADS = 8


class _Match(NamedTuple):
    column: str
    before: str
    match: str
    after: str
    occurrences: int


@dataclass(frozen=True)
class Hit:
    """A document that has the phrase. The text is that around its first occurrence."""

    address: Address
    origin: Place
    column: str
    before: str
    match: str
    after: str
    occurrences: int

    def as_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name not in ("address", "origin")}
        return {**self.address._asdict(), "file": self.origin.file, "position": self.origin.position, **fields}


class Search:
    """One search. It looks in every column of text or tokens, unless it is given one."""

    def __init__(self, version: Version, phrase: str, *, ignore_case: bool = False, column: str | None = None) -> None:
        if not phrase:
            raise UsageError("the phrase is empty. Give the text to look for.")
        self._version = version
        self._texts = Texts(version)
        self._columns = self._choose_columns(column)
        self._ignore_case = ignore_case
        spellings = [phrase, *self._as_decoded(phrase)]
        self._spellings = list(dict.fromkeys(one.lower() if ignore_case else one for one in spellings))
        self._pattern = re.compile("|".join(map(re.escape, spellings)), re.IGNORECASE if ignore_case else 0)

    @property
    def caveat(self) -> str:
        manifest = self._version.manifest
        is_cut = manifest.counts.divided or "stride" in manifest.recipe
        return "Some documents were cut into several rows. A phrase that spans a cut is not found." if is_cut else ""

    def hits(self, splits: list[str], on_progress: OnProgress = no_progress) -> Iterator[Hit]:
        """Yield the hits in row order."""
        version = self._version
        upstreams = Upstreams()
        total = sum(int(version.catalog(split).sizes.sum()) for split in splits)
        done = 0
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        for split in splits:
            catalog = version.catalog(split)
            first_rows = running_total(catalog.rows).tolist()
            search_group = partial(self._search_group, GroupReader(catalog))
            with closing(map_ahead(search_group, range(len(catalog.rows)), threads)) as groups:
                for group, matches in enumerate(groups):
                    for (row, document), match in matches:
                        address = Address(split, first_rows[group] + row, document)
                        yield Hit(address, upstreams.trail(version, address).origin, *match)
                    done += int(catalog.sizes[group])
                    on_progress(done, total)

    def _choose_columns(self, name: str | None) -> list[StoredColumn]:
        schema = self._version.manifest.schema
        with_text = [one for one in schema if one.name in self._texts.id_columns or re.search("string|json", one.type)]
        if not with_text:
            raise UsageError(f"{self._version} has no column of text or tokens to search.")
        chosen = [column for column in with_text if name in (None, column.name)]
        if not chosen:
            choices = listed(column.name for column in with_text)
            raise UsageError(f'{self._version} has no text in a column "{name}". Choose from {choices}.')
        return chosen

    def _as_decoded(self, phrase: str) -> list[str]:
        """Return the phrase as it comes back from a tokenizer that changes text, as by putting it in lower case."""
        if not any(column.name in self._texts.id_columns for column in self._columns):
            return []
        with suppress(Exception):  # The library raises just that for a word that it has no token for.
            ids = list(self._texts.tokenizer.encode(phrase, add_special_tokens=False).ids)
            decoded = self._texts.decode(ids)
            has_unknown_token = decoded != self._texts.decode(ids, with_special=False)
            if decoded.strip() not in ("", phrase.strip()) and not has_unknown_token:
                return [decoded.strip()]
        return []

    def _search_group(self, reader: GroupReader, group: int) -> list[tuple[tuple[int, int], _Match]]:
        """Return the row and the number in it of each document that matches, with its first match."""
        names = [column.name for column in self._columns]
        is_packed = bool(self._version.manifest.pack)
        documents = documents_of(reader.read(group, [*names, DOC_LENGTHS] if is_packed else names), is_packed=is_packed)
        matches: dict[int, _Match] = {}
        for column in self._columns:
            for index, text in enumerate(self._texts.of_column(column, documents.columns[column.name])):
                if index not in matches and (match := self._match(column.name, text)):
                    matches[index] = match
        return [((int(documents.rows[n]), int(documents.numbers[n])), matches[n]) for n in sorted(matches)]

    def _match(self, column: str, text: str) -> _Match | None:
        plain = text.lower() if self._ignore_case else text
        for spelling in self._spellings:  # This is many times as fast as the pattern.
            if spelling in plain and (found := self._pattern.search(text)):
                start, end = found.span()
                before, after = text[max(start - _CHARACTERS_AROUND, 0) : start], text[end : end + _CHARACTERS_AROUND]
                return _Match(column, before, found[0], after, occurrences=plain.count(spelling))
        return None
