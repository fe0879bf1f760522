"""Say where a build's records went, and explain a build that has too few good ones to publish."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby, islice

from shardmill.common.text import inert, plural
from shardmill.errors import ShardmillError
from shardmill.format.funnel import FunnelStage
from shardmill.format.receipt import Counts, Reject
from shardmill.report.funnel import Advice, describe_funnel, funnel_warnings

REJECTS_SHOWN = 5
_REJECTS_SORTED = 10_000  # The ones to show are picked from no more than this many.
_NUMBER = re.compile(r"\d+")


def describe_counts(counts: Counts) -> str:
    phrases = [f"{counts.read:,} read", _describe_skipped(counts), f"{counts.all_rejected:,} rejected"]
    if counts.transform_in:
        phrases.append(f"{counts.transform_in:,} transformed into {counts.transform_out:,}")
    shown_if_any = {
        "dropped": counts.dropped,
        "truncated": counts.truncated,
        "divided": counts.divided,
        "of their pieces skipped with nothing to train on": counts.untrained_pieces,
        "lone surrogates replaced": counts.surrogates,
        "without earlier turns' reasoning": counts.without_reasoning,
        "with tools or messages that the chat template leaves out": counts.with_losses,
    }
    phrases += [f"{count:,} {what}" for what, count in shown_if_any.items() if count]
    return ", ".join(phrases)


def _describe_skipped(counts: Counts) -> str:
    by_reason = {
        "as blank": counts.all_skipped - counts.nothing_to_train - counts.equal_sides,
        "with nothing to train on": counts.nothing_to_train,
        "with equal sides": counts.equal_sides,
    }
    reasons = [reason for reason, count in by_reason.items() if count] or ["as blank"]
    if len(reasons) == 1:
        return f"{counts.all_skipped:,} skipped {reasons[0]}"
    details = ", ".join(f"{by_reason[reason]:,} {reason}" for reason in reasons)
    return f"{counts.all_skipped:,} skipped ({details})"


def describe_reject(reject: Reject) -> str:
    place = f"{reject.position} of {inert(reject.file)}"
    return f"{place}:\n    {inert(reject.reason, 400)}\n    > {inert(reject.content, 120)}"


def first_rejects(rejects: Iterable[Reject]) -> list[Reject]:
    """Return the first few rejects, in the order in which they stand in their files.

    That takes sorting, since the rejects of one batch are stored stage by stage.
    """
    first: list[Reject] = []
    for _, of_one_file in groupby(islice(rejects, _REJECTS_SORTED), key=lambda reject: reject.file):
        first += _by_position(of_one_file)
        if len(first) >= REJECTS_SHOWN:
            break
    return first[:REJECTS_SHOWN]


def _by_position(rejects: Iterable[Reject]) -> list[Reject]:
    """Sort one file's rejects. Early positions may be in lines and later ones in bytes, so each unit is kept apart."""
    by_unit: dict[str, list[Reject]] = {}
    for reject in rejects:
        by_unit.setdefault(_NUMBER.sub("", reject.position), []).append(reject)
    return [reject for group in by_unit.values() for reject in sorted(group, key=lambda reject: reject.number)]


def too_many_rejects(
    counts: Counts, limit: float, examples: Iterable[Reject], *, so_far: bool = False
) -> ShardmillError:
    """Return the error for a build that is over --max-rejected. `so_far` says that it stopped before the end."""
    read = f"the first {counts.read:,}" if so_far else f"{counts.read:,}"
    remedy = "Mend them, or raise --max-rejected to publish without them." if counts.rows else "Mend them."
    problem = (
        f"{plural(counts.all_rejected, 'record')} of {read} can't be used: {counts.rejected_share:.2%} "
        f"of the records or their bytes, which is over --max-rejected {limit:g}. The first:"
    )
    return ShardmillError("\n".join([problem, *_indented(examples), remedy]))


def no_rows(
    counts: Counts, funnel: list[FunnelStage], advice: Mapping[str, Advice], examples: Iterable[Reject] = ()
) -> ShardmillError:
    """Return the error for a build that has nothing to publish."""
    if funnel and funnel[0].documents_in and not funnel[-1].documents_out:
        problem = "every document was dropped, so there is nothing to publish."
        return ShardmillError("\n".join([problem, describe_funnel(funnel), *funnel_warnings(funnel, advice)]))
    dropped = f", with {counts.dropped:,} dropped by --sample or --max-tokens" if counts.dropped else ""
    problem = (
        f"the sources give no rows: {plural(counts.read, 'record')} read, {_describe_skipped(counts)} "
        f"and {counts.all_rejected:,} rejected{dropped}. Check the sources, the columns and any transform."
    )
    return ShardmillError("\n".join([problem, *_indented(examples)]))


def _indented(rejects: Iterable[Reject]) -> list[str]:
    return [f"  {describe_reject(reject)}" for reject in first_rejects(rejects)]
