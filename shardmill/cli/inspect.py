"""The command `shardmill inspect`. Its imports wait until they are needed, so that --help is quick."""

from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING

import click

from shardmill.cli.options import storage_option, store_options, version_option
from shardmill.cli.rows import print_json, print_row
from shardmill.common.text import format_size, histogram, inert, listed, plural
from shardmill.errors import UsageError
from shardmill.format.splits import default_split

if TYPE_CHECKING:
    from shardmill.format.manifest import Manifest
    from shardmill.storage import Location
    from shardmill.tasks.dedup.originals import Original

_CHARACTERS_SHOWN = 200
_NAMES_SHOWN = 5


@click.command()
@click.argument("url")
@version_option
@click.option("--split", metavar="NAME", help="The split for --files and --rows. Default: the training split.")
@click.option("--json", "as_json", is_flag=True, help="Print the manifest, or the rows or records, as JSON.")
@click.option("--files", is_flag=True, help="Print the split's Parquet files, one a line, in row order.")
@click.option("--rows", type=click.IntRange(1), metavar="N", help="Show the first N rows.")
@click.option("--rejects", is_flag=True, help="Show the records that were rejected.")
@click.option("--dropped", is_flag=True, help="Show examples of what curation dropped, for each reason.")
@storage_option
def inspect(
    url: str,
    version: int | None,
    split: str | None,
    as_json: bool,
    files: bool,
    rows: int | None,
    rejects: bool,
    dropped: bool,
    storage: tuple[str, ...],
) -> None:
    """Describe the dataset at URL."""
    import msgspec

    from shardmill.format.manifest import read_manifest
    from shardmill.storage import Location

    if [files, bool(rows), rejects, dropped].count(True) > 1:
        raise UsageError("--files, --rows, --rejects and --dropped are alternatives. Give one.")
    root = Location(url, store_options(storage))
    manifest = read_manifest(root, version)
    if split and split not in manifest.splits:
        raise UsageError(f'{root} has no split "{split}". Its splits: {listed(manifest.splits)}.')
    if files or rows:
        _show_split(root, manifest, split or default_split(manifest.splits), rows, as_json)
    elif rejects:
        _show_rejects(root, manifest, as_json)
    elif dropped:
        _show_dropped(root, manifest, as_json)
    elif as_json:
        totals = {"rows": manifest.counts.rows, "tokens": manifest.counts.tokens}
        print_json(totals | msgspec.to_builtins(manifest), indent=2)
    else:
        _describe(root, manifest)


def _show_split(root: "Location", manifest: "Manifest", split: str, rows: int | None, as_json: bool) -> None:
    from shardmill import Dataset

    dataset = Dataset(root.url, split, manifest.version, root.options)
    if not rows:
        click.echo("\n".join(dataset.files))
        return
    decode = dataset.decode if manifest.tokenizer else None
    for number in range(min(rows, len(dataset))):
        if as_json:
            print_json(dataset[number])
        else:
            print_row(number, dataset[number], decode, has_target="target_column" in manifest.recipe)


def _show_rejects(root: "Location", manifest: "Manifest", as_json: bool) -> None:
    import msgspec

    from shardmill.format.index import read_receipts
    from shardmill.format.rejects import read_rejects
    from shardmill.report.records import describe_reject

    for reject in read_rejects(root, read_receipts(root, manifest)):
        if as_json:
            print_json(msgspec.to_builtins(reject))
        else:
            click.echo(describe_reject(reject))
    if not manifest.counts.all_rejected:
        click.echo("No record was rejected.", err=True)


def _show_dropped(root: "Location", manifest: "Manifest", as_json: bool) -> None:
    import msgspec

    from shardmill.tasks.dropped import find_examples

    examples = find_examples(root, manifest)
    if not examples:
        has_drops = any(stage.dropped for stage in manifest.funnel)
        click.echo("No example is stored." if has_drops else "Curation dropped no document.", err=True)
    totals = {(stage.stage, loss.reason): loss.documents for stage in manifest.funnel for loss in stage.dropped}
    for dropped, original in examples:
        if as_json:
            fields = msgspec.structs.asdict(dropped)
            del fields["document"]  # That number serves only to look up the original.
            if original:
                fields["repeats"] = vars(original)
            print_json(fields)
            continue
        if total := totals.pop((dropped.stage, dropped.reason), None):  # Each reason has one heading.
            click.secho(f"{dropped.stage}: {inert(dropped.reason)}, {plural(total, 'document')}", bold=True)
        click.echo(f"  {dropped.position} of {inert(dropped.file)}:")
        click.echo(f"    {inert(dropped.content, _CHARACTERS_SHOWN)}")
        if original:
            _show_original(original)


def _show_original(original: "Original") -> None:
    line = f"    repeats {original.position} of {inert(original.file)}"
    if original.content is None:
        click.echo(line)
        return
    click.echo(f"{line}, which is row {original.row} of {original.split}:")
    click.echo(f"    {inert(original.content, _CHARACTERS_SHOWN)}")


def _describe(root: "Location", manifest: "Manifest") -> None:
    from shardmill.report.funnel import describe_funnel
    from shardmill.report.scores import describe_scores

    click.echo(root.url)
    for name, value in _facts(root, manifest):
        click.echo(f"  {name:<10} {inert(value)}")
    if manifest.funnel:
        click.echo(f"\n{describe_funnel(manifest.funnel)}")
    if manifest.scores:
        click.echo(f"\n{describe_scores(manifest.scores)}")
    if manifest.lengths:
        click.echo(f"\nDocuments by length, in tokens:\n{histogram(manifest.lengths)}")


def _facts(root: "Location", manifest: "Manifest") -> Iterator[tuple[str, str]]:
    from shardmill.format.manifest import list_versions
    from shardmill.report.records import describe_counts

    published = datetime.fromisoformat(manifest.created)
    latest = list_versions(root)[-1]
    yield "Version", f"{manifest.version} (the latest is {latest}), published {published:%Y-%m-%d %H:%M:%S} UTC"
    tokenizer = manifest.tokenizer
    if tokenizer:
        special_ids = f"BOS {tokenizer.bos_id}, end {tokenizer.eos_id}, pad {tokenizer.pad_id}"
        yield "Tokenizer", f"{tokenizer.name}, {tokenizer.vocab_size:,} ids; {special_ids}"
    for column in manifest.schema:
        kind = f"{column.tensor.dtype} tensor of shape {column.tensor.shape}" if column.tensor else column.type
        yield "Column", f"{column.name}: {kind}"
    for name, split in manifest.splits.items():
        tokens = f"{split.tokens:,} tokens, " if tokenizer else ""
        stored = f"{format_size(split.size)} in {plural(split.files, 'file')}"
        yield "Split", f"{name}: {plural(split.rows, 'row')}, {tokens}{stored}"
    yield "Records", describe_counts(manifest.counts)
    if manifest.exclude:
        yield "Excluded", listed(manifest.exclude, _NAMES_SHOWN)
    if manifest.passed_over:
        yield "Not data", listed(manifest.passed_over, _NAMES_SHOWN)
