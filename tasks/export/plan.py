"""Plan an export: check that the format can hold the dataset, and divide each split into export parts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.export import FORMATS, ExportFormat
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.manifest import Manifest, id_columns, read_manifest
from shardmill.reader.io.catalog import Catalog, catalog_of_version
from shardmill.storage import Location
from shardmill.tasks.export.claim import Claim, files_to_remove
from shardmill.tasks.export.part import ExportPart

_PARTS_PER_SPLIT = 16  # This is the aim, as far as the limits below allow.
MIN_PART_TOKENS = 1 << 24
MAX_PART_TOKENS = 1 << 30
_MAX_PART_DOCUMENTS = 1 << 22  # Their lengths are held in memory until the export part ends.


@dataclass(frozen=True)
class ExportPlan:
    """Everything that one export will write. `plan_export` makes it, and `export` carries it out."""

    root: Location  # The dataset.
    manifest: Manifest
    to: str  # The name of the format.
    output: Location
    format: ExportFormat
    export_parts: list[ExportPart]
    replace: bool

    def claim(self) -> Claim:
        return Claim(
            format=self.to,
            digests={name: split.digest for name, split in self.manifest.splits.items()},
            tokenizer=self.format.tokenizer.hash,
            files=[path for export_part in self.export_parts for path in export_part.paths],
        )


def plan_export(
    root: Location, output: Location, to: str, version: int | None, *, tokens_only: bool, replace: bool
) -> ExportPlan:
    """Return the plan for exporting a version of the dataset at `root`, or raise. Nothing is written."""
    if to not in FORMATS:
        raise UsageError(f'"{to}" is no export format. Pass --to with one of {listed(FORMATS)}.')
    manifest = read_manifest(root, version)
    if manifest.tokenizer is None:
        raise UsageError(f"{root} has no tokens, and that is all that {to} files hold. Build it with a tokenizer.")
    sequences = id_columns(manifest.schema)
    if sequences != [INPUT_IDS]:
        raise UsageError(f"{to} files hold one sequence a row, and {root} has {listed(sequences)}. Stream it instead.")
    export_format = FORMATS[to](manifest.tokenizer)
    if not tokens_only:
        _refuse_lost_columns(root, manifest, to, export_format)

    export_parts = []
    for split in manifest.splits:
        catalogs = _divide(catalog_of_version(root, manifest, split), manifest, export_format)
        for number, catalog in enumerate(catalogs):
            export_parts.append(ExportPart(export_format.prefix(split, number), catalog, export_format, output))
    for label, count in Counter(export_part.label for export_part in export_parts).items():
        if count > 1:
            raise UsageError(f"two splits of {root} would both be {label}. Build it with other names for them.")

    plan = ExportPlan(
        root=root,
        manifest=manifest,
        to=to,
        output=output,
        format=export_format,
        export_parts=export_parts,
        replace=replace,
    )
    files_to_remove(output, plan.claim(), export_format, replace=replace)  # It raises if the output is taken.
    return plan


def _refuse_lost_columns(root: Location, manifest: Manifest, to: str, export_format: ExportFormat) -> None:
    exported = {INPUT_IDS, DOC_LENGTHS}
    if export_format.mask_suffix:
        exported.add(LOSS_MASK)
    lost = [column.name for column in manifest.schema if column.name not in exported]
    if not lost:
        return
    problem = f"{to} files can't hold {listed(lost)} of {root}."
    if LOSS_MASK in lost:
        problem += " Without its mask, prompts would be trained on; --to nanotron keeps it."
    raise UsageError(f"{problem} To leave that out, pass --tokens-only.")


def _divide(catalog: Catalog, manifest: Manifest, export_format: ExportFormat) -> Iterator[Catalog]:
    """Yield a catalog for each export part of one split.

    The cuts lie between Parquet files and depend on the data alone, so that a run that resumes makes the same ones.
    """
    token_goal = _token_goal(catalog, manifest)
    first_file = tokens = rows = 0
    for file in range(len(catalog.files)):
        groups = slice(catalog.first_groups[file], catalog.first_groups[file + 1])
        tokens += int(catalog.tokens[groups].sum())
        rows += int(catalog.rows[groups].sum())
        is_full = tokens >= token_goal or rows >= _MAX_PART_DOCUMENTS
        is_last = file == len(catalog.files) - 1
        if is_last or (is_full and not export_format.one_file_per_split):
            yield catalog.of_files(first_file, file + 1)
            first_file = file + 1
            tokens = rows = 0


def _token_goal(catalog: Catalog, manifest: Manifest) -> int:
    """Return the number of tokens at which an export part of this split is full."""
    even_share = int(catalog.tokens.sum()) // _PARTS_PER_SPLIT
    tokens_of_max_documents = _MAX_PART_DOCUMENTS * manifest.counts.tokens // manifest.counts.documents
    return min(max(even_share, MIN_PART_TOKENS), MAX_PART_TOKENS, tokens_of_max_documents)
