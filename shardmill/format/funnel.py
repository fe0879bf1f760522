"""A funnel: the documents and bytes that each stage of curation took in and let through."""

from collections import Counter
from collections.abc import Iterable

import msgspec

EXTRACT = "extract"
TRANSFORM = "transform"
REMOVED = "removed"


class Loss(msgspec.Struct, gc=False):
    """What a stage dropped for one reason."""

    reason: str
    documents: int
    bytes: int


class Replacement(msgspec.Struct, gc=False):
    """How many things of one kind a stage has replaced within the texts."""

    kind: str
    count: int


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
    replaced: list[Replacement] = []

    def __add__(self, other: "FunnelStage") -> "FunnelStage":
        losses: dict[str, Loss] = {}
        for loss in (*self.dropped, *other.dropped):
            total = losses.setdefault(loss.reason, Loss(loss.reason, documents=0, bytes=0))
            total.documents += loss.documents
            total.bytes += loss.bytes
        replaced = Counter[str]()
        for replacement in (*self.replaced, *other.replaced):
            replaced[replacement.kind] += replacement.count
        return FunnelStage(
            stage=self.stage,
            documents_in=self.documents_in + other.documents_in,
            bytes_in=self.bytes_in + other.bytes_in,
            documents_out=self.documents_out + other.documents_out,
            bytes_out=self.bytes_out + other.bytes_out,
            dropped=sorted(losses.values(), key=lambda loss: (-loss.documents, loss.reason)),
            replaced=[Replacement(kind, count) for kind, count in replaced.items()],
        )


def add_funnels(funnels: Iterable[list[FunnelStage]]) -> list[FunnelStage]:
    """Return the sum of several shards' funnels, stage by stage."""
    totals: dict[str, FunnelStage] = {}
    for funnel in funnels:
        for row in funnel:
            totals[row.stage] = totals.get(row.stage, FunnelStage(row.stage)) + row
    return list(totals.values())


def with_transform(funnel: list[FunnelStage], records_in: int, records_out: int) -> list[FunnelStage]:
    """Return a funnel with the row of its transform, which follows from the counts of records. No shard stores it.

    The row has no bytes, since a transform's records need not have a text.
    """
    if not records_in:
        return funnel
    row = FunnelStage(TRANSFORM, documents_in=records_in, documents_out=records_out)
    if records_out < records_in:
        row.dropped = [Loss(REMOVED, documents=records_in - records_out, bytes=0)]
    place = 1 if funnel and funnel[0].stage == EXTRACT else 0
    return [*funnel[:place], row, *funnel[place:]]
