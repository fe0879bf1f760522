"""What a stage of curation is: it judges each document, and drops some of them for a reason.

The *funnel* is the table of what each of these stages took in and let through.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from shardmill.curate.documents import Documents
from shardmill.errors import UsageError
from shardmill.format.arrays import Array
from shardmill.format.dropped import Evidence
from shardmill.format.manifest import StoredColumn
from shardmill.pipeline.drop_log import Case
from shardmill.pipeline.stage import Context, Stage
from shardmill.records.batch import Records, Values
from shardmill.sources.columns import match_name


@dataclass(frozen=True, kw_only=True)
class Batch:
    """What a stage is given to judge: those records of a batch that the earlier stages kept."""

    records: Records
    documents: Documents
    """The records as curation sees them, in the same order."""
    first: int
    """The number within the shard of the first document that came to curation in this batch, kept or not."""
    verdicts: Array
    """The earlier stages' verdict on each document that came in this batch. It is 0 for those that were kept."""
    edited_sizes: Array
    """A row for each of those documents, with the bytes of its text after each stage that edits, up to --dedup."""

    @classmethod
    def of(cls, records: Records, documents: Documents, *, first: int, edits: int = 0) -> "Batch":
        """Return a batch that no stage has judged yet."""
        return cls(
            records=records,
            documents=documents,
            first=first,
            verdicts=np.zeros(len(records), np.uint16),
            edited_sizes=np.zeros((len(records), edits), np.uint32),
        )

    @property
    def texts(self) -> list[str]:
        """The text of each record. That of a conversation is all of its turns, without the system message."""
        texts: list[str] = self.documents.bodies.to_pylist()
        return texts

    def where(self, mask: Array) -> "Batch":
        return replace(self, records=self.records.where(mask), documents=self.documents.where(mask))


@dataclass(frozen=True)
class Judgement:
    """What a stage decides of a batch."""

    reasons: ArrayLike
    """For each document, 0 to keep it, 1 to drop it for the first of the stage's reasons, and so on."""
    columns: Mapping[str, Values] = field(default_factory=dict)
    """The values of each column that the stage `computes`."""
    texts: pa.Array | None = None
    """The new texts, from a stage that `edits` records of a single text."""
    records: Records | None = None
    """The changed records, from a stage that `edits` records of any shape. It must come after --dedup."""
    replaced: Mapping[str, int] = field(default_factory=dict)
    """How many things of each kind it has replaced within the texts."""


class CurationStage(Stage, ABC):
    """A stage that drops or edits documents. It gets a row in the funnel, and examples of what it drops are stored.

    A subclass sets `flag`, `reasons` and `advice`, and writes `applies` and `judge`.
    """

    flag: str
    """The option that turns the stage on, as messages show it."""
    reasons: Sequence[str] = ()
    """Why it may drop a document. The funnel shows these names."""
    advice = ""
    """What to tell a user when the stage has dropped nearly everything."""
    edits = False
    """Whether it changes the texts that it keeps."""
    reads_texts = True
    """Whether it needs the records to have texts. If it looks only at other columns, they may have ids or nothing."""

    @abstractmethod
    def judge(self, batch: Batch, context: Context) -> Judgement:
        """Return the fate of each document. The batch may be empty."""

    def computes(self) -> list[StoredColumn]:
        """Return the columns of its judgements. Later stages find them among the inputs, stored or not."""
        return self.adds()

    def most_in_sample(self) -> int | None:
        """Return how many documents a preview may give the stage, if it is too slow for more."""
        return None

    def meaning(self, reason: str) -> str:
        """Return a sentence about a document that is dropped for this reason, with any threshold.

        This is also called for a published dataset, so it must not use the stage's assets.
        """
        return ""

    def explain(self, case: Case, context: Context) -> Evidence | None:
        """Return what shows why a document was dropped. This is called for the examples that are stored."""
        return None

    def check_columns(self) -> None:
        """Make sure that no copy of a text is stored without its edits."""
        if self.edits:
            for name in self.recipe.shape.texts.values():
                self._check_edits_are_stored(name)

    def _check_edits_are_stored(self, name: str) -> None:
        kept = {column.name: column for column in self.recipe.kept}
        if stored := match_name(name, kept):
            if self.recipe.shape.is_single_text and kept[stored].describe().type != "string":
                raise UsageError(
                    f'{self.flag} edits "{stored}", so it must be stored as text. Pass --keep {stored}:string.'
                )
            return
        is_within_kept_column = match_name(name.partition(".")[0], kept)
        if self.recipe.encode.no_tokenize or is_within_kept_column:
            raise UsageError(
                f'{self.flag} edits "{name}", which would not be stored as a column of its own. Pass --keep {name}, '
                "with any other columns to store."
            )
