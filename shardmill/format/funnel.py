"""A funnel: the documents and bytes that each stage of curation took in and let through."""

from collections.abc import Iterable

import msgspec

EXAMPLES = 3
"""How many of the documents that were dropped for one reason a shard stores as examples."""


class Loss(msgspec.Struct, gc=False):
    """What a stage dropped for one reason."""

    reason: str
    documents: int
    bytes: int


class FunnelStage(msgspec.Struct, gc=False):
    """One row of the funnel. Bytes are those of the text, in UTF-8.

    `dropped` counts only whole documents, so it leaves out the bytes that a stage cuts from a text that it keeps.
    """

    stage: str
    documents_in: int = 0
    bytes_in: int = 0
    documents_out: int = 0
    bytes_out: int = 0
    dropped: list[Loss] = []  # the commonest reason first

    def __add__(self, other: "FunnelStage") -> "FunnelStage":
        losses: dict[str, Loss] = {}
        for loss in (*self.dropped, *other.dropped):
            total = losses.setdefault(loss.reason, Loss(loss.reason, documents=0, bytes=0))
            total.documents += loss.documents
            total.bytes += loss.bytes
        return FunnelStage(
            stage=self.stage,
            documents_in=self.documents_in + other.documents_in,
            bytes_in=self.bytes_in + other.bytes_in,
            documents_out=self.documents_out + other.documents_out,
            bytes_out=self.bytes_out + other.bytes_out,
            dropped=sorted(losses.values(), key=lambda loss: (-loss.documents, loss.reason)),
        )


def add_funnels(funnels: Iterable[list[FunnelStage]]) -> list[FunnelStage]:
    """Return the sum of several shards' funnels, stage by stage."""
    totals: dict[str, FunnelStage] = {}
    for funnel in funnels:
        for row in funnel:
            totals[row.stage] = totals.get(row.stage, FunnelStage(row.stage)) + row
    return list(totals.values())


class Dropped(msgspec.Struct):
    """An example of a dropped document. It is one line of a shard's file of examples."""

    stage: str
    reason: str
    file: str
    position: str
    content: str
    document: int  # its number among the documents of its shard that came to curation
