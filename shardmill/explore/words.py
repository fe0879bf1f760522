"""Put dropped documents and the funnel of each source into words, for a terminal and for Prefect's report."""

from collections.abc import Iterator

from shardmill.common.text import as_table, inert, plural
from shardmill.dedup.keys import NEAR
from shardmill.explore.breakdown import Breakdown
from shardmill.explore.examples import DroppedFinder, Example
from shardmill.explore.originals import Original
from shardmill.explore.reasons import Reason, reasons_of
from shardmill.explore.version import Version

_CHARACTERS_SHOWN = 200
_REASONS_EXPLAINED = 25
_WIDEST_TABLE = 90


def describe_reason(reason: Reason) -> str:
    return inert(f"{reason.fate.stage}: {reason.fate.reason}, {plural(reason.documents, 'document')}")


def describe_example(example: Example, characters: int | None = _CHARACTERS_SHOWN) -> Iterator[str]:
    """Yield a line for the document's origin, and indented ones for its evidence and the start of its text."""
    yield f"{inert(str(example.place))}:"
    yield from (f"  {line}" for line in describe_evidence(example, characters))


def describe_evidence(example: Example, characters: int | None = _CHARACTERS_SHOWN) -> Iterator[str]:
    dropped, evidence = example.dropped, example.evidence
    values = {"url": dropped.url, "id": dropped.id} | dropped.columns
    if shown := [f"{name}: {value}" for name, value in values.items() if value is not None]:
        yield inert(", ".join(shown), 2 * _CHARACTERS_SHOWN)
    if evidence.summary:
        yield f"why: {inert(evidence.summary)}"
    for line in evidence.passage.splitlines():
        yield f"> {inert(line, _CHARACTERS_SHOWN)}"
    if example.test_item:
        yield f"test item: {inert(example.test_item, 2 * _CHARACTERS_SHOWN)}"
    if dropped.content:
        yield inert(dropped.content, characters)
    if example.original:
        yield from _describe_original(example.original, is_near=dropped.reason == NEAR)


def _describe_original(original: Original, *, is_near: bool) -> Iterator[str]:
    line = f"repeats {inert(str(original.place))}"
    if original.address is None or original.content is None:
        yield line
        return
    yield f"{line}, which is row {original.address.row} of {original.address.split}:"
    if is_near and not original.differences:
        yield "As far as they are stored, with any addresses masked, the two have the same words."
    elif not is_near:
        yield inert(original.content, _CHARACTERS_SHOWN)
    for before, in_duplicate, in_original, after in original.differences:
        yield inert(f"differs: {before} [dropped: {in_duplicate}] [kept: {in_original}] {after}")


def describe_breakdown(breakdown: Breakdown, title: str, most: int, width: int | None = None) -> str:
    """Return a table of the `most` notable groups. To fit a `width`, each one's commonest reason stands below it."""
    groups = breakdown.notable(most)
    rows = [(inert(one.name), f"{one.documents:,}", f"{one.kept:,}", f"{one.kept_share:.0%}") for one in groups]
    header, *table = as_table([(title, "documents", "kept", "share"), *rows], width or _WIDEST_TABLE).split("\n")
    lines = [header if width else f"{header}  most often dropped as"]
    for line, group in zip(table, groups, strict=True):
        losses = [f"{inert(fate.reason)} {count:,}" for fate, count in group.losses]
        if width:
            lines += [line, *(f"  most often dropped as {loss}" for loss in losses[:1])]
        else:
            lines.append(f"{line}  {', '.join(losses[:2])}".rstrip())
    if len(groups) < len(breakdown.groups):
        lines.append(f"These are the largest of {len(breakdown.groups):,}, and then those that lost the most.")
    return "\n".join([*lines, breakdown.caveat]).rstrip()


def describe_reasons(version: Version) -> str:
    """Return what each of the commoner reasons means, with one example."""
    reasons = reasons_of(version.manifest)
    commonest = sorted(reasons, key=lambda reason: -reason.documents)[:_REASONS_EXPLAINED]
    finder = DroppedFinder(version)
    sample = finder.sample([reason.fate for reason in commonest], most=1)
    examples = {(dropped.stage, dropped.reason): finder.explain(shard, dropped) for shard, dropped in sample}
    paragraphs = []
    for reason in (reason for reason in reasons if reason in commonest):
        lines = [describe_reason(reason), f"  {inert(reason.meaning)}"]
        if example := examples.get(reason.fate):
            place, *details = describe_example(example)
            lines += [f"  For example, {place}", *(f"  {line}" for line in details)]
        paragraphs.append("\n".join(lines))
    if len(reasons) > len(commonest):
        paragraphs.append(f"Left out: {plural(len(reasons) - len(commonest), 'rarer reason')}.")
    return "\n\n".join(paragraphs)
