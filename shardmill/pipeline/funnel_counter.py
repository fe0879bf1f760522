"""Count a shard's *funnel*: what each stage of curation took in, dropped and let through."""

from functools import partial

import numpy as np

from shardmill.curate.documents import Documents
from shardmill.format.fates import Fate
from shardmill.format.funnel import FunnelStage, Loss, Replacement
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.drop_log import Drops
from shardmill.pipeline.stage import Context


def count_judgement(
    stage: CurationStage, judgement: Judgement, context: Context, *, before: Batch, after: Documents
) -> None:
    """Enter one batch in the ledger's funnel, and its drops in the log.

    `after` holds the same documents as `before`, with any edits that the stage made.
    """
    reasons = np.asarray(judgement.reasons, np.uint16)
    sizes = before.documents.sizes
    losses = []
    for number in np.unique(reasons[reasons > 0]).tolist():
        reason = stage.reasons[number - 1]
        places = np.flatnonzero(reasons == number)
        losses.append(Loss(reason, documents=len(places), bytes=int(sizes[places].sum())))
        drops = Drops(
            fate=Fate(stage.name, reason),
            records=before.records,
            documents=before.documents,
            places=places,
            first=before.first,
            explain=partial(stage.explain, context=context),
        )
        context.drop_log.note_dropped(drops)
    sizes_left = after.sizes[reasons == 0]
    context.ledger.funnel[stage.name] += FunnelStage(
        stage=stage.name,
        documents_in=len(sizes),
        bytes_in=int(sizes.sum()),
        documents_out=len(sizes_left),
        bytes_out=int(sizes_left.sum()),
        dropped=losses,
        replaced=[Replacement(kind, count) for kind, count in judgement.replaced.items()],
    )
