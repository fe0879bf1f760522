"""Plan an export: check that the format can hold the dataset, and divide each split into export parts."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.export import PARQUET, TOKEN_FORMATS, ExportFormat, Parquet
from shardmill.export.format import TokenFormat
from shardmill.format.arrays import Array
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LABELS, LOSS_MASKS
from shardmill.format.manifest import Manifest, id_columns
from shardmill.format.splits import is_training
from shardmill.format.versions import open_version
from shardmill.options import ExportJob
from shardmill.reader.io.catalog import Catalog, catalog_of_version
from shardmill.storage import Location
from shardmill.tasks.export.claim import Claim, files_to_remove, holds_export_of
from shardmill.tasks.export.parquet_part import ParquetPart
from shardmill.tasks.export.part import ExportPart
from shardmill.tasks.export.shuffled import ShuffledOrder

_PARTS_PER_SPLIT = 16  # This is the aim, as far as the limits below allow.
MIN_PART_TOKENS = 1 << 24
MAX_PART_TOKENS = 1 << 30
_MAX_PART_DOCUMENTS = 1 << 22  # Their lengths are held in memory until the export part ends.

AnyPart = ExportPart | ParquetPart


@dataclass(frozen=True)
class ExportPlan:
    """Everything that one export will write. `plan_export` makes it, and `export` carries it out."""

    root: Location  # The dataset.
    dataset_url: str  # That of `root`, unless `root` is a stand-in.
    manifest: Manifest
    to: str  # The name of the format.
    output: Location
    format: ExportFormat
    export_parts: list[AnyPart]
    seed: int | None  # That of the training splits' order, if they are shuffled.
    replace: bool

    def claim(self) -> Claim:
        return Claim(
            format=self.to,
            digests={name: split.digest for name, split in self.manifest.splits.items()},
            tokenizer=self.manifest.tokenizer.hash if self.manifest.tokenizer else "",
            files=[*(path for part in self.export_parts for path in part.paths), *self.format.shared_files()],
            seed=self.seed,
            dataset=self.dataset_url,
        )


def plan_export(job: ExportJob, *, follows_dataset: bool = False, stands_in_for: str | None = None) -> ExportPlan:
    """Return the plan for an export, or raise. Nothing is written.

    Unless the job says otherwise, the training splits are shuffled if it has a seed, or if the trainer needs it.

    Args:
        follows_dataset: Whether to replace an export of another version of the same dataset, as a workflow does.
        stands_in_for: The dataset that is meant, if the job names only a small sample of it.
    """
    root, manifest = open_version(job.dataset, job.source_options, job.version)
    output = Location(job.output, job.output_options)
    export_format: ExportFormat
    export_parts: list[AnyPart]
    seed = None
    if job.to == PARQUET:
        if job.shuffle or job.seed is not None:
            raise UsageError("--to parquet keeps the rows in their order. Leave out --shuffle and --seed.")
        export_format = Parquet()
        export_parts = list(_parquet_parts(root, manifest, output, tokens_only=job.tokens_only))
    else:
        export_format = token_format = _token_format(root, manifest, job.to, tokens_only=job.tokens_only)
        seed = _choose_seed(export_format, shuffle=job.shuffle, seed=job.seed)
        export_parts = list(_token_parts(root, manifest, output, token_format, seed))
    for label, count in Counter(export_part.label for export_part in export_parts).items():
        if count > 1:
            raise UsageError(f"two splits of {root} would both be {label}. Build it with other names for them.")

    plan = ExportPlan(
        root=root,
        dataset_url=Location(stands_in_for).url if stands_in_for else root.url,
        manifest=manifest,
        to=job.to,
        output=output,
        format=export_format,
        export_parts=export_parts,
        seed=seed,
        replace=job.replace,
    )
    if follows_dataset and holds_export_of(output, plan.claim()):
        plan = dataclasses.replace(plan, replace=True)
    files_to_remove(output, plan.claim(), export_format, replace=plan.replace)  # It raises if the output is taken.
    return plan


def _parquet_parts(root: Location, manifest: Manifest, output: Location, *, tokens_only: bool) -> Iterator[ParquetPart]:
    """Yield an export part for each data file."""
    if tokens_only and manifest.tokenizer is None:
        raise UsageError(f"{root} has no tokens, so --tokens-only would leave nothing. Leave it out.")
    for split in manifest.splits:
        catalog = catalog_of_version(root, manifest, split)
        columns = [
            name for name in catalog.columns if not tokens_only or name in (*id_columns(manifest.schema), DOC_LENGTHS)
        ]
        for number in range(len(catalog.files)):
            key = Parquet().prefix(split, number)
            yield ParquetPart(key=key, catalog=catalog.of_files(number, number + 1), columns=columns, output=output)


def _token_format(root: Location, manifest: Manifest, to: str, *, tokens_only: bool) -> TokenFormat:
    """Return a trainer's format, or raise if it can't hold the dataset."""
    if manifest.tokenizer is None:
        raise UsageError(f"{root} has no tokens, and that is all that {to} files hold. Build it with a tokenizer.")
    sequences = id_columns(manifest.schema)
    if sequences != [INPUT_IDS]:
        raise UsageError(f"{to} files hold one sequence a row, and {root} has {listed(sequences)}. Stream it instead.")
    if not tokens_only:
        _refuse_lost_columns(root, manifest, to)
    return TOKEN_FORMATS[to](manifest.tokenizer)


def _token_parts(
    root: Location, manifest: Manifest, output: Location, token_format: TokenFormat, seed: int | None
) -> Iterator[ExportPart]:
    for split in manifest.splits:
        catalog = catalog_of_version(root, manifest, split)
        whole = ExportPart(key="", catalog=catalog, format=token_format, output=output)
        is_shuffled = seed is not None and is_training(split)
        divided = _divide_shuffled(dataclasses.replace(whole, seed=seed)) if is_shuffled else _divide(whole)
        for number, export_part in enumerate(divided):
            yield dataclasses.replace(export_part, key=token_format.prefix(split, number))


def _refuse_lost_columns(root: Location, manifest: Manifest, to: str) -> None:
    lost = [column.name for column in manifest.schema if column.name not in (INPUT_IDS, DOC_LENGTHS)]
    if not lost:
        return
    problem = f"{to} files can't hold {listed(lost)} of {root}."
    if {*LOSS_MASKS, LABELS}.intersection(lost):
        problem += " The trainer would train on every token, prompts too. shardmill's own trainers and streams don't."
    raise UsageError(f"{problem} To leave that out, pass --tokens-only.")


def _choose_seed(export_format: ExportFormat, *, shuffle: bool | None, seed: int | None) -> int | None:
    if shuffle is False and seed is not None:
        raise UsageError("--seed decides how to shuffle. Leave out either that or --no-shuffle.")
    if shuffle is None:
        shuffle = seed is not None or export_format.is_read_in_order
    return (seed or 0) if shuffle else None


def _divide(split: ExportPart) -> Iterator[ExportPart]:
    """Divide a whole split into export parts, between its Parquet files."""
    catalog = split.catalog
    files = [np.arange(first, stop) for first, stop in pairwise(catalog.first_groups)]
    for first, stop in _cuts(split, files):
        yield dataclasses.replace(split, catalog=catalog.of_files(first, stop))


def _divide_shuffled(split: ExportPart) -> Iterator[ExportPart]:
    """Divide a whole split into export parts, between the windows of its shuffled order."""
    windows = ShuffledOrder(split.catalog, split.seed or 0).windows()
    for first, stop in _cuts(split, [window.groups for window in windows]):
        yield dataclasses.replace(split, windows=tuple(windows[first:stop]))


def _cuts(split: ExportPart, pieces: list[Array]) -> Iterator[tuple[int, int]]:
    """Yield the range of pieces that each export part has, given each piece's row groups.

    The cuts depend on the data and its order alone, so that a run that resumes makes the same ones.
    """
    catalog = split.catalog
    token_goal = _token_goal(catalog)
    first = tokens = rows = 0
    for stop, groups in enumerate(pieces, start=1):
        tokens += int(catalog.tokens[groups].sum())
        rows += int(catalog.rows[groups].sum())
        is_full = tokens >= token_goal or rows >= _MAX_PART_DOCUMENTS
        if stop == len(pieces) or (is_full and not split.format.one_file_per_split):
            yield first, stop
            first = stop
            tokens = rows = 0


def _token_goal(catalog: Catalog) -> int:
    """Return the number of tokens at which an export part of this split is full."""
    assert catalog.manifest
    counts = catalog.manifest.counts
    even_share = int(catalog.tokens.sum()) // _PARTS_PER_SPLIT
    tokens_of_max_documents = _MAX_PART_DOCUMENTS * counts.tokens // counts.documents
    return min(max(even_share, MIN_PART_TOKENS), MAX_PART_TOKENS, tokens_of_max_documents)
