"""Export a version to another trainer's format: plan the parts, claim the folder, and write those that are missing."""

from collections import Counter
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from shardmill.common.text import format_size, listed, plural, size_flag
from shardmill.common.threads import map_ahead
from shardmill.errors import MissingError, StorageError, TransientError, UsageError
from shardmill.export import FORMATS, ExportFormat
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.manifest import Manifest, id_columns, read_manifest
from shardmill.format.paths import final_name, inside, manifest_path
from shardmill.options.budget import Budget
from shardmill.reader.catalog import Catalog, catalog_of_version
from shardmill.storage import Location
from shardmill.storage.upload import abort_upload, unfinished_uploads, upload_memory
from shardmill.tasks.export.part import ExportPart
from shardmill.tasks.run.executor import Executor, Requirements, Work
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, Step, run_step

_CLAIM = "export.json"
_PARTS = 16  # as far as the next two lines allow
PART_TOKENS = (1 << 24, 1 << 30)
_PART_DOCUMENTS = 1 << 22  # their lengths are held until the part's end


@dataclass(frozen=True)
class ExportResult:
    """A version that was exported whole."""

    output: str
    version: int
    tokens: int
    parts_written: int
    parts_reused: int
    settings: str  # to paste into the trainer's

    def __str__(self) -> str:
        parts = f"{plural(self.parts_written, 'part')} written, {self.parts_reused:,} already there"
        return f"Exported version {self.version} to {self.output}: {self.tokens:,} tokens; {parts}."


@dataclass(frozen=True)
class ExportPlan:
    root: Location
    manifest: Manifest
    to: str
    output: Location
    format: ExportFormat
    parts: list[ExportPart]
    replace: bool


class _Claim(msgspec.Struct):
    """Which export a folder's files are of. With it, a file of the right size is its own receipt."""

    format: str
    digests: dict[str, str]
    tokenizer: str
    files: list[str]
    is_complete: bool = False


def plan_export(
    root: Location, output: Location, to: str, version: int | None, *, tokens_only: bool, replace: bool
) -> ExportPlan:
    if to not in FORMATS:
        raise UsageError(f'"{to}" is no export format. Pass --to with one of {listed(FORMATS)}.')
    manifest = read_manifest(root, version)
    if manifest.tokenizer is None:
        raise UsageError(f"{root} has no tokens, and that is all that {to} files hold. Build it with a tokenizer.")
    if (columns := id_columns(manifest.schema)) != [INPUT_IDS]:
        raise UsageError(f"{to} files hold one sequence a row, and {root} has {listed(columns)}. Stream it instead.")
    kind = FORMATS[to](manifest.tokenizer)
    held = {INPUT_IDS, DOC_LENGTHS, *[LOSS_MASK] * bool(kind.mask_suffix)}
    if not tokens_only and (lost := [column.name for column in manifest.schema if column.name not in held]):
        mask = " Without its mask, prompts would be trained on; --to nanotron keeps it." * (LOSS_MASK in lost)
        raise UsageError(
            f"{to} files can't hold {listed(lost)} of {root}.{mask} To leave that out, pass --tokens-only."
        )
    parts = [
        ExportPart(kind.name(split, number), catalog, kind, output)
        for split in manifest.splits
        for number, catalog in enumerate(_divide(catalog_of_version(root, manifest, split), manifest, kind))
    ]
    if doubled := [label for label, count in Counter(part.label for part in parts).items() if count > 1]:
        raise UsageError(f"two splits of {root} would both be {doubled[0]}. Build it with other names for them.")
    plan = ExportPlan(root, manifest, to, output, kind, parts, replace)
    _in_the_way(plan)
    return plan


def _divide(catalog: Catalog, manifest: Manifest, kind: ExportFormat) -> Iterator[Catalog]:
    """At files, and by the data alone, so that a run that resumes has the same parts."""
    least, most = PART_TOKENS
    by_documents = _PART_DOCUMENTS * manifest.counts.tokens // manifest.counts.documents
    goal = min(max(int(catalog.tokens.sum()) // _PARTS, least), most, by_documents)
    first = tokens = rows = 0
    for stop in range(1, len(catalog.files) + 1):
        groups = slice(*catalog.first_groups[stop - 1 : stop + 1])
        tokens, rows = tokens + int(catalog.tokens[groups].sum()), rows + int(catalog.rows[groups].sum())
        if stop == len(catalog.files) or (kind.in_parts and (tokens >= goal or rows >= _PART_DOCUMENTS)):
            yield catalog.of_files(first, stop)
            first, tokens, rows = stop, 0, 0


class _ExportParts(Step[ExportPart, None]):
    name, progress_name = "export-part", "Bytes of ids written"

    def __init__(self, plan: ExportPlan, reporter: Reporter) -> None:
        needs = Requirements([plan.root / manifest_path(plan.manifest.version), plan.output / _CLAIM])
        super().__init__(plan.parts, needs, reporter)
        self._output = plan.output

    def find_receipts(self) -> MutableMapping[str, None]:
        there = self._output.walk()
        whole = (part for part in self.units if all(path in there for path in part.paths))
        return {part.key: None for part in whole if there[part.label].size == part.size}

    def work(self, unit: ExportPart) -> Work:
        return unit


def export(plan: ExportPlan, executor: Executor, reporter: Reporter) -> ExportResult:
    _check_memory(plan, executor.budget)
    executor.call("claim", partial(_claim, plan))
    step, stats = _ExportParts(plan, reporter), Stats()
    run_step(step, executor, stats)
    executor.call("finish", partial(_finish, plan, step))
    by_split: dict[str, list[str]] = {}
    for part in plan.parts:
        by_split.setdefault(part.catalog.split, []).append((plan.output / part.key).url)
    tokens, written = sum(part.tokens for part in plan.parts), len(stats.keys)
    settings = plan.format.settings(by_split)
    return ExportResult(plan.output.url, plan.manifest.version, tokens, written, len(plan.parts) - written, settings)


def _check_memory(plan: ExportPlan, budget: Budget) -> None:
    largest = max(plan.parts, key=lambda part: part.size)
    if not budget.has_room(memory := upload_memory(plan.output, largest.size)):
        raise UsageError(
            f"{largest.label} has {format_size(largest.size)}, and a store takes a file in at most 10,000 pieces. "
            f"To hold pieces that large, pass --worker-memory {size_flag(budget.needed(memory))}."
        )


def _our_claim(plan: ExportPlan) -> _Claim:
    digests = {name: split.digest for name, split in plan.manifest.splits.items()}
    return _Claim(plan.to, digests, plan.format.tokenizer.hash, [path for part in plan.parts for path in part.paths])


def _stored_claim(output: Location) -> _Claim | None:
    try:
        claim = msgspec.json.decode((output / _CLAIM).read(), type=_Claim)
    except MissingError:
        return None
    except msgspec.DecodeError:
        raise UsageError(f"{output / _CLAIM} is not shardmill's. Move it, or pass another --output.") from None
    return msgspec.structs.replace(claim, is_complete=False)


def _in_the_way(plan: ExportPlan) -> list[str]:
    """The files to remove first. It raises if there are any that may not be."""
    ours, stored, there = _our_claim(plan), _stored_claim(plan.output), plan.output.walk()
    known = {*ours.files, *(stored.files if stored else ())}
    folders = tuple(f"{split}/" for split in plan.manifest.splits if plan.format.reads_folders)
    if strays := [p for p in there if p.startswith(folders) and p.endswith(plan.format.ids_suffix) and p not in known]:
        raise UsageError(
            f"{plan.output} has {listed(strays, 3)}, which the trainer would read too. Pass another --output."
        )
    old = [] if stored == ours else sorted(known & there.keys())
    if (old or stored not in (None, ours)) and not plan.replace:
        what = "an export of other data, or in another format" if stored else listed(old, 3)
        raise UsageError(f"{plan.output} already holds {what}. Pass another --output, or --replace to remove that.")
    return old + [_CLAIM] * (stored not in (None, ours))


def _claim(plan: ExportPlan) -> None:
    old = _in_the_way(plan)
    for paths in ([path for path in old if path != _CLAIM], [path for path in old if path == _CLAIM]):
        list(map_ahead(lambda path: inside(plan.output, path).delete(), paths))
    (plan.output / _CLAIM).create(_encode(_our_claim(plan)))
    _check_claim(plan)


def _finish(plan: ExportPlan, step: _ExportParts) -> None:
    _check_claim(plan)
    if len(step.find_receipts()) < len(plan.parts):
        raise TransientError(f"files of {plan.output} went missing during the export. Run it again.")
    claim = _our_claim(plan)
    (plan.output / _CLAIM).write(_encode(msgspec.structs.replace(claim, is_complete=True)))
    with suppress(StorageError):  # what killed attempts left
        files = set(claim.files)
        for path in plan.output.walk():
            if path not in files and final_name(path) in files:
                (plan.output / path).delete()
        for path, upload in unfinished_uploads(plan.output):
            if path in files:
                abort_upload(plan.output / path, upload)


def _check_claim(plan: ExportPlan) -> None:
    if _stored_claim(plan.output) != _our_claim(plan):
        raise UsageError(f"another export is writing to {plan.output}. When it has ended, run this with --replace.")


def _encode(claim: _Claim) -> bytes:
    return msgspec.json.format(msgspec.json.encode(claim)) + b"\n"
