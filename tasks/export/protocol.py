"""Carry out an export: claim the output folder, write the export parts that are missing, and mark it complete."""

from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from shardmill.common.text import format_size, plural, size_flag
from shardmill.common.threads import map_ahead
from shardmill.errors import StorageError, TransientError, UsageError
from shardmill.export.splits import ExportedSplit, choose_splits, training_warning
from shardmill.format.paths import final_name, manifest_path
from shardmill.options.budget import Budget
from shardmill.storage import Location
from shardmill.storage.upload import abort_upload, unfinished_uploads, upload_memory
from shardmill.tasks.export.claim import (
    CLAIM_PATH,
    check_claim,
    files_to_remove,
    mark_complete,
    mark_incomplete,
    take_claim,
)
from shardmill.tasks.export.plan import AnyPart, ExportPlan
from shardmill.tasks.run.executor import Executor, Requirements
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, Step, run_step
from shardmill.tasks.run.task import Work


@dataclass(frozen=True)
class ExportResult:
    """The result of an export that is complete."""

    output: str
    version: int
    tokens: int
    parts_written: int
    parts_reused: int
    settings: str  # The text to paste into the trainer's settings.

    def __str__(self) -> str:
        work = f"{plural(self.parts_written, 'part')} written, {self.parts_reused:,} already there"
        tokens = f"{self.tokens:,} tokens; " if self.tokens else ""
        return f"Exported version {self.version} to {self.output}: {tokens}{work}."


def export(plan: ExportPlan, executor: Executor, reporter: Reporter) -> ExportResult:
    _check_memory(plan, executor.budget)
    executor.call("claim", partial(take_claim, plan.output, plan.claim(), plan.format, replace=plan.replace))
    step = _WriteExportParts(plan, reporter)
    stats = Stats()
    run_step(step, executor, stats)
    executor.call("finish", partial(_finish, plan, step))

    splits = _exported_splits(plan)
    for warning in filter(None, [training_warning(splits), plan.format.warning()]):
        reporter.warn(warning)
    return ExportResult(
        output=plan.output.url,
        version=plan.manifest.version,
        tokens=sum(split.tokens for split in splits.values()),
        parts_written=len(stats.keys),
        parts_reused=len(plan.export_parts) - len(stats.keys),
        settings=plan.format.settings(splits, choose_splits(splits)),
    )


def parts_to_write(plan: ExportPlan) -> int:
    """Return how many export parts the export would write."""
    if files_to_remove(plan.output, plan.claim(), plan.format, replace=plan.replace):
        return len(plan.export_parts)
    return len(plan.export_parts) - len(_WriteExportParts(plan, Reporter()).find_receipts())


class _WriteExportParts(Step[AnyPart, None]):
    """The step that writes the files. It stores no receipts: an export part's own files show that it is done."""

    name = "export-part"
    progress_name = "Bytes exported"

    def __init__(self, plan: ExportPlan, reporter: Reporter) -> None:
        requirements = Requirements(reads=[plan.root / manifest_path(plan.manifest.version), plan.output / CLAIM_PATH])
        super().__init__(plan.export_parts, requirements, reporter)
        self._output = plan.output
        self._claim = plan.claim()

    def find_receipts(self) -> MutableMapping[str, None]:
        present = self._output.walk()
        findings = zip(self.units, map_ahead(lambda unit: unit.is_whole(present), self.units), strict=True)
        return {export_part.key: None for export_part, was_whole in findings if was_whole}

    def prepare(self) -> list[AnyPart]:
        if self.missing:  # An export that was complete has lost a file.
            mark_incomplete(self._output, self._claim)
        return self.missing

    def work(self, unit: AnyPart) -> Work:
        return unit


def _check_memory(plan: ExportPlan, budget: Budget) -> None:
    largest = max(plan.export_parts, key=lambda export_part: export_part.size)
    memory = upload_memory(plan.output, largest.size)
    if not budget.has_room(memory):
        raise UsageError(
            f"{largest.label} has {format_size(largest.size)}, and a store takes a file in at most 10,000 pieces. "
            f"To hold pieces that large, pass --worker-memory {size_flag(budget.needed(memory))}."
        )
    memory += max(export_part.held_memory for export_part in plan.export_parts)
    if not budget.has_room(memory):
        raise UsageError(
            f"a worker has too little memory for the rows that it shuffles together. Pass --worker-memory "
            f"{size_flag(budget.needed(memory))}, or --no-shuffle."
        )


def _finish(plan: ExportPlan, step: _WriteExportParts) -> None:
    claim = plan.claim()
    check_claim(plan.output, claim)
    if len(step.find_receipts()) < len(plan.export_parts):
        raise TransientError(f"files of {plan.output} went missing during the export. Run it again.")
    for path, content in plan.format.shared_files().items():
        (plan.output / path).write(content)
    mark_complete(plan.output, claim)
    with suppress(StorageError):
        _remove_leftovers(plan.output, set(claim.files))


def _remove_leftovers(output: Location, files: set[str]) -> None:
    """Remove the temporary files and unfinished uploads that killed workers left while writing these files."""
    for path in output.walk():
        if path not in files and final_name(path) in files:
            (output / path).delete()
    for path, upload_id in unfinished_uploads(output):
        if path in files:
            abort_upload(output / path, upload_id)


def _exported_splits(plan: ExportPlan) -> dict[str, ExportedSplit]:
    by_split: dict[str, dict[str, int]] = {}
    for export_part in plan.export_parts:
        by_split.setdefault(export_part.catalog.split, {})[(plan.output / export_part.key).url] = export_part.tokens
    return {name: ExportedSplit(tokens_by_prefix) for name, tokens_by_prefix in by_split.items()}
