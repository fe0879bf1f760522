"""The questions that a user can ask about one record, and the form of their answers."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.explore.examples import Example
from shardmill.explore.version import Address, Place, Version
from shardmill.format.fates import KEPT, Fate
from shardmill.storage import Location

_ROWS_SHOWN = 5


class Named(NamedTuple):
    """A question about the records that have a URL or an id."""

    kind: Literal["url", "id"]
    value: str

    def spellings(self) -> list[str]:
        """People leave out a URL's scheme, and its last slash."""
        value = self.value.strip()
        if self.kind == "id":
            return [value]
        urls = [value] if "://" in value else [value, f"https://{value}", f"http://{value}"]
        return [url.removesuffix("/") + end for url in urls for end in ("", "/")]


class Line(NamedTuple):
    """A question about the record at a line, a row or the like. `file` is a path, or the end of one."""

    file: str
    number: int

    @classmethod
    def parse(cls, text: str) -> "Line":
        file, _, number = text.strip().rpartition(":")
        if not file or not number.isdecimal():
            raise UsageError(f'"{text}" is no place in a file. Write it as FILE:NUMBER, such as crawl/a.jsonl:12.')
        return cls(file, int(number))

    def is_in(self, url: str) -> bool:
        return url == Location(self.file).url or f"/{url}".endswith("/" + self.file.removeprefix("./"))


@dataclass(frozen=True)
class Finding:
    """What one version did with one record."""

    version: Version
    place: Place
    outcome: Literal["kept", "dropped", "rejected", "not stored", "not found"]
    addresses: list[Address] = field(default_factory=list)  # if it was kept
    fate: Fate = KEPT
    explanation: str = ""
    example: Example | None = None  # if it was dropped, and is stored with its text

    @property
    def headline(self) -> str:
        if self.outcome == "dropped":
            return f"dropped by {self.fate.stage} as {self.fate.reason}"
        rows = dict.fromkeys(f"row {address.row} of {address.split}" for address in self.addresses)
        return f"kept as {listed(rows, _ROWS_SHOWN)}" if rows else self.outcome

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "dataset": self.version.root.url,
            "version": self.version.manifest.version,
            "file": self.place.file,
            "position": self.place.position,
            "outcome": self.outcome,
        }
        if self.addresses:
            fields["rows"] = [{"split": address.split, "row": address.row} for address in self.addresses]
        if self.fate != KEPT:
            fields |= self.fate._asdict()
        if self.explanation:
            fields["explanation"] = self.explanation
        return (self.example.as_json() if self.example else {}) | fields
