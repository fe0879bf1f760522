"""Read rejected records back, and explain them."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice

import msgspec

from shardmill.common.text import inert, plural
from shardmill.errors import ShardmillError
from shardmill.format.funnel import FunnelStage, describe_funnel, funnel_warnings
from shardmill.format.paths import inside
from shardmill.format.receipt import Counts, Receipt, Reject
from shardmill.storage import Location

SHOWN = 5


def read_rejects(root: Location, receipts: Iterable[Receipt]) -> Iterator[Reject]:
    for file in (receipt.rejects for receipt in receipts if receipt.rejects):
        rest = b""
        for block in inside(root, file.path).blocks(file.size):
            *lines, rest = (rest + block).split(b"\n")
            yield from (msgspec.json.decode(line, type=Reject) for line in lines)


def describe_reject(reject: Reject) -> str:
    place = f"{reject.position} of {inert(reject.file)}"
    return f"{place}:\n    {inert(reject.reason, 400)}\n    {inert(reject.content, 120)}"


def first_rejects(rejects: Iterable[Reject]) -> list[Reject]:
    """A few, in the order of their files. Within a batch they are stored stage by stage, not line by line."""
    by_file = groupby(islice(rejects, 10_000), lambda reject: reject.file)
    ordered = (
        sorted(found, key=lambda r: ("byte" in r.position, *map(int, re.findall(r"\d+", r.position))))
        for _, found in by_file
    )
    return list(islice(chain.from_iterable(ordered), SHOWN))


def is_hopeless(counts: Counts, limit: float) -> bool:
    """Whether a build's first records are all bad, and the user doesn't expect most to be."""
    return (
        limit < 0.5
        and counts.all_rejected > 0
        and not counts.tokens + counts.rows + counts.dropped
        and counts.rejected_share > 0.9
    )


def too_many_rejects(
    counts: Counts, limit: float, examples: Iterable[Reject], *, so_far: bool = False
) -> ShardmillError:
    read = f"the first {counts.read:,}" if so_far else f"{counts.read:,}"
    shown = "\n".join(f"  {describe_reject(reject)}" for reject in first_rejects(examples))
    return ShardmillError(
        f"{plural(counts.all_rejected, 'record')} of {read} can't be used: {counts.rejected_share:.2%} "
        f"of the records or their bytes, which is over --max-rejected {limit:g}. The first:\n{shown}\n"
        + ("Mend them, or raise --max-rejected to publish without them." if counts.rows else "Mend them.")
    )


def no_rows(counts: Counts, funnel: list[FunnelStage], examples: Iterable[Reject] = ()) -> ShardmillError:
    if funnel and funnel[0].documents_in and not funnel[-1].documents_out:
        lines = ["every document was dropped, so there is nothing to publish.", describe_funnel(funnel)]
        return ShardmillError("\n".join([*lines, *funnel_warnings(funnel)]))
    dropped = f", with {counts.dropped:,} dropped by --sample or --max-tokens" if counts.dropped else ""
    return ShardmillError(
        f"the sources give no rows: {plural(counts.read, 'record')} read, {counts.all_skipped:,} skipped as "
        f"blank and {counts.all_rejected:,} rejected{dropped}. Check the sources, the columns and any transform."
        + "".join(f"\n  {describe_reject(reject)}" for reject in first_rejects(examples))
    )
