"""Count a shard's *funnel*: what each stage of curation took in, dropped and let through.

The counts go into the shard's ledger, with the first examples of each reason for a drop.
"""

from collections import Counter

import numpy as np

from shardmill.curate.documents import Documents
from shardmill.format.arrays import Array
from shardmill.format.funnel import EXAMPLES, Dropped, FunnelStage, Loss, Replacement
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.stage import Context


class FunnelCounter:
    """Counts what each stage of curation does with each batch of one shard."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._examples_taken = Counter[tuple[str, str]]()  # by stage and reason

    def count(self, stage: CurationStage, judgement: Judgement, *, before: Batch, after: Documents) -> None:
        """Add one batch. `after` holds the same documents as `before`, with any edits that the stage made."""
        reasons = np.asarray(judgement.reasons, np.uint16)
        sizes = before.documents.sizes
        losses = []
        for number in np.unique(reasons[reasons > 0]).tolist():
            reason = stage.reasons[number - 1]
            places = np.flatnonzero(reasons == number)
            losses.append(Loss(reason, documents=len(places), bytes=int(sizes[places].sum())))
            self._take_examples(stage, reason, before, places)
        sizes_left = after.sizes[reasons == 0]
        self._context.ledger.funnel[stage.name] += FunnelStage(
            stage=stage.name,
            documents_in=len(sizes),
            bytes_in=int(sizes.sum()),
            documents_out=len(sizes_left),
            bytes_out=int(sizes_left.sum()),
            dropped=losses,
            replaced=[Replacement(kind, count) for kind, count in judgement.replaced.items()],
        )

    def _take_examples(self, stage: CurationStage, reason: str, batch: Batch, places: Array) -> None:
        still_wanted = EXAMPLES - self._examples_taken[stage.name, reason]
        for place in places[:still_wanted].tolist():
            example = Dropped(
                stage=stage.name,
                reason=reason,
                file=batch.records.origins.url(place),
                position=batch.records.origins.place(place),
                content=stage.excerpt(batch, place, self._context),
                document=batch.first + int(batch.documents.rows[place]),
            )
            self._context.ledger.add_example(example)
            self._examples_taken[stage.name, reason] += 1
