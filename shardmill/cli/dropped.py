"""What `shardmill inspect` shows of dropped documents: examples, all of them, or their counts by source."""

import click

from shardmill.cli.looking import echo, progress_shown
from shardmill.cli.rows import json_text, print_json
from shardmill.common.text import inert, listed, plural
from shardmill.errors import UsageError
from shardmill.explore.breakdown import Grouping, break_down
from shardmill.explore.examples import DroppedFinder, unrecorded_drops
from shardmill.explore.reasons import Reason, reasons_of
from shardmill.explore.version import Version
from shardmill.explore.words import describe_breakdown, describe_example, describe_reason
from shardmill.format.dropped import EXAMPLES

_EXAMPLES_AT_A_GLANCE = 3
_GROUPS_SHOWN = 30


def show_examples(version: Version, reason_name: str | None, *, as_json: bool) -> None:
    reasons = _chosen_reasons(version, reason_name)
    most = EXAMPLES if as_json or reason_name else _EXAMPLES_AT_A_GLANCE
    finder = DroppedFinder(version)
    sample = finder.sample([reason.fate for reason in reasons], most)
    for reason in reasons:
        if not as_json:
            click.secho(describe_reason(reason), bold=True)
            click.echo(f"  {inert(reason.meaning)}")
        for shard, dropped in sample:
            if (dropped.stage, dropped.reason) != reason.fate:
                continue
            example = finder.explain(shard, dropped)
            if as_json:
                print_json(example.as_json())
            else:
                click.echo("\n".join(f"  {line}" for line in describe_example(example)))
    if not sample:
        click.echo("No example is stored." if reasons else "Curation dropped no document.", err=True)
    elif any(reason.documents > most for reason in reasons) and most < EXAMPLES:
        click.echo(
            f"For up to {EXAMPLES} examples of one reason, add --reason NAME. For every drop, add --all.", err=True
        )


def show_all(version: Version, reason_name: str | None, *, as_json: bool) -> None:
    fates = [reason.fate for reason in _chosen_reasons(version, reason_name)]
    with progress_shown("Drops read") as on_progress:
        for example in DroppedFinder(version).all(fates, on_progress):
            if as_json:
                echo(json_text(example.as_json()))
                continue
            heading = f"{example.place}: {example.dropped.stage}, {example.dropped.reason}"
            _, *details = describe_example(example, characters=None)
            echo("\n".join([inert(heading), *details]))
    if unrecorded := unrecorded_drops(version):
        click.echo(f"Not listed: {plural(unrecorded, 'drop')} whose origins were not recorded.", err=True)


def show_breakdown(version: Version, by: Grouping, *, as_json: bool, everything: bool) -> None:
    with progress_shown("Sources counted") as on_progress:
        breakdown = break_down(version, by, on_progress)
    if as_json:
        for group in breakdown.groups:
            print_json(group.as_json())
        if breakdown.caveat:
            click.echo(breakdown.caveat, err=True)
        return
    click.echo(describe_breakdown(breakdown, by, len(breakdown.groups) if everything else _GROUPS_SHOWN))
    if len(breakdown.groups) > _GROUPS_SHOWN and not everything:
        click.echo("For the others, add --all.", err=True)


def _chosen_reasons(version: Version, name: str | None) -> list[Reason]:
    """Return the reasons with this name, or of the stage with this name. With no name, return all."""
    reasons = reasons_of(version.manifest)
    chosen = [reason for reason in reasons if name is None or name in reason.fate]
    if name is not None and not chosen:
        known = listed((reason.fate.reason for reason in reasons), len(reasons)) or "none"
        raise UsageError(f'{version} dropped nothing as "{inert(name)}". Its reasons: {known}.')
    return chosen
