"""What the stages tell of each document that they drop or keep. `tasks/build/stored_drops.py` stores it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.curate.documents import Documents
from shardmill.format.arrays import Array
from shardmill.format.dropped import Evidence
from shardmill.format.fates import Fate
from shardmill.records.batch import Records


@dataclass(frozen=True)
class Case:
    """One dropped document, as its stage is asked to explain it."""

    reason: str
    text: str
    whole_text: str
    """The text with any system messages and tools."""
    inputs: dict[str, Any]
    """The record's value in each column that a stage needs or has computed."""


@dataclass(frozen=True, kw_only=True)
class Drops:
    """The documents of one batch that one stage drops for one reason."""

    fate: Fate
    records: Records
    documents: Documents
    places: Array
    """Which of those records and documents are dropped."""
    first: int = 0
    """The number within the shard of the batch's first document, kept or not."""
    explain: Callable[[Case], Evidence | None] = lambda case: None


class DropLog:
    """A log that stores nothing, which is all that a preview or a scan for duplicates needs."""

    def note_dropped(self, drops: Drops) -> None:
        pass

    def note_kept(self, records: Records) -> None:
        """Take note of records that have come through all of curation."""

    def needs_texts(self, fate: Fate, count: int) -> Array:
        """Return which of the next so many documents of this fate may be stored with their texts, as indices."""
        return np.zeros(0, np.int64)
