"""Find the stored examples of what curation dropped from a version, for `shardmill inspect --dropped`."""

from collections import Counter
from typing import NamedTuple

import msgspec

from shardmill.format.funnel import EXAMPLES, Dropped, FunnelStage, with_transform
from shardmill.format.index import read_checked, read_receipts
from shardmill.format.manifest import Manifest
from shardmill.storage import Location
from shardmill.tasks.dedup.originals import Original, OriginalFinder


class Example(NamedTuple):
    """One dropped document that was stored to be shown."""

    dropped: Dropped
    original: Original | None  # for a duplicate, the document that it repeats


def find_examples(root: Location, manifest: Manifest) -> list[Example]:
    """Return the first few examples of each reason, in the funnel's order."""
    receipts = list(read_receipts(root, manifest))
    originals = OriginalFinder(root, manifest, receipts)
    decoder = msgspec.json.Decoder(Dropped)
    taken = Counter[tuple[str, str]]()
    examples = []
    for receipt in receipts:
        funnel = with_transform(receipt.funnel, receipt.counts.transform_in, receipt.counts.transform_out)
        has_more_to_give = any(taken[reason] < EXAMPLES for reason in _reasons_in(funnel))
        if not receipt.dropped or not has_more_to_give:
            continue
        for dropped in decoder.decode_lines(read_checked(root, receipt.dropped)):
            if taken[dropped.stage, dropped.reason] < EXAMPLES:
                taken[dropped.stage, dropped.reason] += 1
                examples.append(Example(dropped, originals.find(receipt, dropped)))
    order = _reasons_in(manifest.funnel)
    # A transform that adds as many records as it removes has no such reason in the funnel.
    examples = [example for example in examples if (example.dropped.stage, example.dropped.reason) in order]
    return sorted(examples, key=lambda example: order.index((example.dropped.stage, example.dropped.reason)))


def _reasons_in(funnel: list[FunnelStage]) -> list[tuple[str, str]]:
    """Return each stage and reason for which something was dropped."""
    return [(stage.stage, loss.reason) for stage in funnel for loss in stage.dropped]
