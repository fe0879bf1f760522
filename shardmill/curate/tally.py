"""Enter a shard's funnel in its ledger, with the first examples of each reason."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from shardmill.curate.documents import Documents
from shardmill.curate.rule import Sieve
from shardmill.format.arrays import Array
from shardmill.format.funnel import EXAMPLES, Dropped, FunnelStage, Loss
from shardmill.pipeline.ledger import Ledger
from shardmill.records.batch import SHOWN_CONTENT, Records


class Tally:
    records: Records  # the batch in hand
    first = 0  # the number of its first document

    def __init__(self, ledger: Ledger, sieves: Sequence[Sieve]) -> None:
        self._ledger, self._examples = ledger, Counter[tuple[str, str]]()
        ledger.funnel = {sieve.name: FunnelStage(sieve.name) for sieve in sieves}

    def count(self, sieve: Sieve, reasons: Array, before: Documents, after: Documents) -> None:
        stage, sizes, origins, losses = sieve.name, before.sizes, self.records.origins, []
        for number in np.flatnonzero(np.bincount(reasons)[1:]).tolist():
            reason, places = sieve.reasons[number], np.flatnonzero(reasons == number + 1)
            losses.append(Loss(reason, len(places), int(sizes[places].sum())))
            for place in places[: EXAMPLES - self._examples[stage, reason]].tolist():
                row, content = int(before.rows[place]), sieve.excerpt(before, place)[:SHOWN_CONTENT]
                self._examples[stage, reason] += 1
                self._ledger.examples.append(
                    Dropped(stage, reason, origins.url(row), origins.place(row), content, self.first + row)
                )
        left = after.sizes[reasons == 0]
        self._ledger.funnel[stage] += FunnelStage(
            stage, len(sizes), int(sizes.sum()), len(left), int(left.sum()), losses
        )
