"""The facts that come first in any description of a version."""

from collections.abc import Iterator
from datetime import datetime

from shardmill.common.text import format_size, listed, plural
from shardmill.explore.version import Version
from shardmill.format.manifest import list_versions
from shardmill.report.records import describe_counts

_NAMES_SHOWN = 5


def facts_of(version: Version) -> list[tuple[str, str]]:
    """Return some lines, each after its label."""
    return list(_facts(version))


def _facts(version: Version) -> Iterator[tuple[str, str]]:
    manifest = version.manifest
    published = datetime.fromisoformat(manifest.created)
    latest = list_versions(version.root)[-1]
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
