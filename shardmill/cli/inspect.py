"""shardmill inspect."""

from typing import TYPE_CHECKING

import click

from shardmill.cli.options import storage_option, store_options, version_option
from shardmill.cli.rows import print_json, print_row
from shardmill.common.text import format_size, histogram, inert, listed, plural
from shardmill.errors import UsageError

if TYPE_CHECKING:
    from shardmill.format.manifest import Manifest
    from shardmill.storage import Location


@click.command()
@click.argument("url")
@version_option
@click.option("--split", metavar="NAME", help="The split for --files and --rows. Default: train.")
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

    if files + bool(rows) + rejects + dropped > 1:
        raise UsageError("--files, --rows, --rejects and --dropped are alternatives. Give one.")
    root = Location(url, store_options(storage))
    manifest = read_manifest(root, version)
    if split and split not in manifest.splits:
        raise UsageError(f'{root} has no split "{split}". Its splits: {listed(manifest.splits)}.')
    if files or rows:
        _show_split(root, manifest, split or "train", rows, as_json)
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
    for number in range(min(rows, len(dataset))):
        if as_json:
            print_json(dataset[number])
        else:
            print_row(
                number,
                dataset[number],
                dataset.decode if manifest.tokenizer else None,
                has_target="target_column" in manifest.recipe,
            )


def _show_rejects(root: "Location", manifest: "Manifest", as_json: bool) -> None:
    import msgspec

    from shardmill.format.index import read_receipts
    from shardmill.format.rejects import describe_reject, read_rejects

    for reject in read_rejects(root, read_receipts(root, manifest)):
        if as_json:
            print_json(msgspec.to_builtins(reject))
        else:
            click.echo(describe_reject(reject))
    if not manifest.counts.all_rejected:
        click.echo("No record was rejected.", err=True)


def _show_dropped(root: "Location", manifest: "Manifest", as_json: bool) -> None:
    import msgspec

    from shardmill.tasks.dedup.originals import find_examples

    examples = find_examples(root, manifest)
    totals = {(stage.stage, loss.reason): loss.documents for stage in manifest.funnel for loss in stage.dropped}
    for example, original in examples:
        if as_json:
            fields = {name: value for name, value in msgspec.structs.asdict(example).items() if name != "document"}
            print_json(fields | ({"repeats": vars(original)} if original else {}))
            continue
        if total := totals.pop((example.stage, example.reason), 0):
            click.secho(f"{example.stage}: {inert(example.reason)}, {plural(total, 'document')}", bold=True)
        click.echo(f"  {example.position} of {inert(example.file)}:\n    {inert(example.content, 200)}")
        if original:
            row = f", which is row {original.row} of {original.split}:" if original.content is not None else ""
            click.echo(f"    repeats {original.position} of {inert(original.file)}{row}")
        if original and original.content is not None:
            click.echo(f"    {inert(original.content, 200)}")
    if not examples:
        click.echo("Curation dropped no document.", err=True)


def _describe(root: "Location", manifest: "Manifest") -> None:
    from shardmill.format.funnel import describe_funnel
    from shardmill.format.manifest import list_versions

    counts, tokenizer = manifest.counts, manifest.tokenizer
    made = manifest.created[:19].replace("T", " ")
    facts = [("Version", f"{manifest.version} (the latest is {list_versions(root)[-1]}), published {made} UTC")]
    if tokenizer:
        ids = f"BOS {tokenizer.bos_id}, end {tokenizer.eos_id}, pad {tokenizer.pad_id}"
        facts.append(("Tokenizer", f"{tokenizer.name}, {tokenizer.vocab_size:,} ids; {ids}"))
    for column in manifest.schema:
        kind = f"{column.tensor.dtype} tensor of shape {column.tensor.shape}" if column.tensor else column.type
        facts.append(("Column", f"{column.name}: {kind}"))
    for name, split in manifest.splits.items():
        tokens = f"{split.tokens:,} tokens, " if tokenizer else ""
        stored = f"{format_size(split.size)} in {plural(split.files, 'file')}"
        facts.append(("Split", f"{name}: {plural(split.rows, 'row')}, {tokens}{stored}"))
    facts.append(("Records", counts.describe()))
    facts += [
        (name, listed(v, 5)) for name, v in (("Excluded", manifest.exclude), ("Not data", manifest.passed_over)) if v
    ]
    click.echo("\n".join([root.url, *(f"  {name:<10} {inert(value)}" for name, value in facts)]))
    if manifest.funnel:
        click.echo(f"\n{describe_funnel(manifest.funnel)}")
    if manifest.lengths:
        click.echo(f"\nDocuments by length, in tokens:\n{histogram(manifest.lengths)}")
