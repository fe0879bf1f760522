"""Write the words of a dataset's card: what a version holds, how it was made, and how to read it."""

from shardmill.common.markdown import code_block
from shardmill.common.text import format_size, inert
from shardmill.explore.lineage import describe_options, how_it_was_made
from shardmill.explore.version import Version
from shardmill.format.splits import default_split
from shardmill.report.funnel import describe_funnel
from shardmill.report.records import describe_counts

_FOLDER = "path/to/this/folder"


def card_text(version: Version, hub_splits: dict[str, str]) -> str:
    """Return the card's Markdown. `hub_splits` has the name that `datasets` is given for each split."""
    manifest = version.manifest
    blocks = [
        f"## Version {manifest.version}",
        f"Built by {inert(manifest.written_by)} on {manifest.created[:10]}.",
        f"Records: {describe_counts(manifest.counts)}.",
        _table_of_splits(version, hub_splits),
        code_block("\n".join(inert(f"{column.name}: {column.type}") for column in manifest.schema)),
        "### How it was made",
        code_block("\n".join(f"{label:<7} {line}" for label, line in how_it_was_made(version))),
    ]
    if manifest.funnel:
        blocks.append(code_block(describe_funnel(manifest.funnel)))
    for upstream in manifest.lineage.upstream if manifest.lineage else ():
        lines = [f"Upstream: {upstream.url}@{upstream.version}", *describe_options(upstream.job)]
        blocks.append(code_block("\n".join([*map(inert, lines), describe_funnel(upstream.funnel)]).rstrip()))
    split = default_split(manifest.splits)
    python = (
        f'import datasets\nrows = datasets.load_dataset("{_FOLDER}", split="{hub_splits[split]}")\n\n'
        f'import shardmill\ndataset = shardmill.Dataset("{_FOLDER}@{manifest.version}", split="{split}")\n'
        "stream = shardmill.Stream(dataset, batch_size=8)"
    )
    commands = (
        f"shardmill browse {_FOLDER}           # look through it\n"
        f"shardmill inspect {_FOLDER} --job    # print a job file that builds it again\n"
        f"shardmill export {_FOLDER} --to parquet --output plain"
    )
    blocks += [
        "### How to read it",
        code_block(python, "python"),
        code_block(commands, "sh"),
        "Don't take `data/` with a glob, since it may hold other versions too. For a tool that needs one, export.",
    ]
    return "\n\n".join(blocks)


def _table_of_splits(version: Version, hub_splits: dict[str, str]) -> str:
    lines = ["| split | rows | tokens | size |", "|---|--:|--:|--:|"]
    for name, split in version.manifest.splits.items():
        title = f"`{name}`" if hub_splits[name] == name else f"`{name}`, which is `{hub_splits[name]}` in `datasets`"
        tokens = f"{split.tokens:,}" if version.manifest.tokenizer else ""
        lines.append(f"| {title} | {split.rows:,} | {tokens} | {format_size(split.size)} |")
    return "\n".join(lines)
