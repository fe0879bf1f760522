"""What a stage of curation is: it judges each document, and drops some of them for a reason.

The *funnel* is the table of what each of these stages took in and let through.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
from numpy.typing import ArrayLike

from shardmill.curate.documents import Documents
from shardmill.format.arrays import Array
from shardmill.pipeline.stage import Context, Stage
from shardmill.records.batch import Records, Values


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

    @property
    def texts(self) -> list[str]:
        """The text of each record. That of a conversation is all of its turns, without the system message."""
        texts: list[str] = self.documents.bodies.to_pylist()
        return texts


@dataclass(frozen=True)
class Judgement:
    """What a stage decides. Each field has an item for every document of the batch."""

    reasons: ArrayLike
    """0 keeps a document, 1 drops it for the first of the stage's reasons, and so on."""
    columns: Mapping[str, Values] = field(default_factory=dict)
    """The values of each column that the stage `adds`."""
    texts: pa.Array | None = None
    """The new texts, from a stage that `edits`."""


class CurationStage(Stage, ABC):
    """A stage that drops documents. It gets a row in the funnel, and examples of what it drops are stored.

    A subclass sets `flag`, `reasons` and `advice`, and writes `applies` and `judge`.
    """

    flag: str
    """The option that turns the stage on, as messages show it."""
    reasons: Sequence[str]
    """Why it may drop a document. The funnel shows these names."""
    advice: str
    """What to tell a user when the stage has dropped nearly everything."""
    edits = False
    """Whether it changes the texts that it keeps."""

    @abstractmethod
    def judge(self, batch: Batch, context: Context) -> Judgement:
        """Return the fate of each document. The batch may be empty."""

    def excerpt(self, documents: Documents, place: int, context: Context) -> str:
        """Return the text of a dropped document to store as an example, from the part that shows why."""
        return str(documents.bodies[place].as_py())
