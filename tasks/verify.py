"""Check a version's files against its manifest and index."""

import hashlib
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import MIB, format_size, plural
from shardmill.common.threads import map_ahead
from shardmill.errors import DatasetError
from shardmill.format.funnel import add_funnels
from shardmill.format.index import REPAIR, read_receipts
from shardmill.format.manifest import read_manifest, summarize_splits
from shardmill.format.paths import inside, manifest_path
from shardmill.format.receipt import Counts, DataFile, StoredFile
from shardmill.format.sidecar import curation_files
from shardmill.options import RunOptions
from shardmill.options.budget import Budget
from shardmill.storage import Location
from shardmill.tasks.run.executor import Executor, OnProgress, Outcome, Requirements, Work
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, Step, run_step

_BYTES_PER_UNIT = 256 * MIB
_FILES_PER_UNIT = 64


@dataclass(frozen=True)
class VerifyResult:
    """A version that was found whole."""

    output: str
    version: int
    files: int
    size: int

    def __str__(self) -> str:
        checked = f"{plural(self.files, 'file')}, {format_size(self.size)}"
        return f"Version {self.version} of {self.output} is whole: {checked}."


def check_file(root: Location, file: StoredFile) -> str | None:
    """What is wrong with a file, if anything."""
    location = inside(root, file.path)
    if (entry := location.stat()) is None:
        return f"{location} is missing"
    if entry.size != file.size:
        return f"{location} has {entry.size:,} bytes, not {file.size:,}"
    sha256 = hashlib.sha256()
    for block in location.blocks(file.size):
        sha256.update(block)
    if sha256.hexdigest() != file.sha256:
        return f"{location} has the wrong checksum"
    if isinstance(file, DataFile):
        footer = pq.read_metadata(pa.BufferReader(location.read_range(file.size - file.footer_size, file.size)))
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        # The ids are in the first column, or in the first two.
        leaves = range(min(2, groups[0].num_columns) if groups and any(file.group_tokens) else 0)
        tokens = np.cumsum([[0, *(group.column(leaf).num_values for leaf in leaves)] for group in groups], axis=1)
        if [group.num_rows for group in groups] != file.group_rows or file.group_tokens not in tokens.T.tolist():
            return f"{location} has other row or token counts than the index"
    return None


@dataclass
class _FileGroup:
    key: str
    label: str
    files: list[StoredFile]
    size: int = 0


class _BadFiles(DatasetError):
    """Its message has a line for each."""


class _VerifyFiles(Step[_FileGroup, None]):
    """No receipt is stored, since a later run must look for itself."""

    name, progress_name, own_faults = "verify-files", "Stored bytes checked", (_BadFiles,)

    def __init__(self, root: Location, version: int, files: list[StoredFile], reporter: Reporter) -> None:
        groups: list[_FileGroup] = []
        for file in files:
            if not groups or len(groups[-1].files) >= _FILES_PER_UNIT or groups[-1].size >= _BYTES_PER_UNIT:
                groups.append(_FileGroup(file.path, file.path.rpartition("/")[2], []))
            groups[-1].files.append(file)
            groups[-1].size += file.size
        super().__init__(groups, Requirements([root / manifest_path(version)]), reporter)
        self._root = root

    def work(self, unit: _FileGroup) -> Work:
        return partial(_check_files, self._root, unit.files)

    def explain(self, failures: list[tuple[_FileGroup, BaseException]]) -> BaseException:
        errors = [error for _, error in failures]
        return next((e for e in errors if not isinstance(e, _BadFiles)), _BadFiles("\n".join(map(str, errors))))


def _check_files(root: Location, files: list[StoredFile], _: Budget, on_progress: OnProgress) -> Outcome[None]:
    problems, size = [], 0
    for file, problem in zip(files, map_ahead(partial(check_file, root), files, 8), strict=True):
        problems += [problem] if problem else []
        on_progress(size := size + file.size, 0)
    if problems:
        raise _BadFiles("\n".join(problems))
    return Outcome(None)


def verify(
    root: Location, version: int | None = None, executor: Executor | None = None, reporter: Reporter | None = None
) -> VerifyResult:
    """Raises a DatasetError that names every bad file."""
    executor = executor or Executor(RunOptions())
    manifest = executor.watch("reading the manifest", partial(read_manifest, root, version))
    receipts = executor.watch("reading the index", lambda: list(read_receipts(root, manifest)))
    files = [file for receipt in receipts for file in receipt.stored]
    files += manifest.tokenizer.files if manifest.tokenizer else []
    files += executor.watch("reading the duplicates", partial(curation_files, root, manifest))[0]
    step = _VerifyFiles(root, manifest.version, files, reporter or Reporter())
    try:
        run_step(step, executor, Stats())
        problems = []
    except _BadFiles as error:
        problems = str(error).split("\n")
    splits = summarize_splits(file for receipt in receipts for file in receipt.files)
    counts, funnel = sum((r.counts for r in receipts), Counts()), add_funnels(r.funnel for r in receipts)
    if (splits, counts, funnel) != (manifest.splits, manifest.counts, manifest.funnel):
        problems.append(f"{root / manifest_path(manifest.version)} has other totals than its index")
    if problems:
        heading = f"version {manifest.version} of {root} has {plural(len(problems), 'bad file')}:"
        raise DatasetError("\n  ".join([heading, *problems]) + f"\n{REPAIR}")
    return VerifyResult(root.url, manifest.version, len(files), sum(file.size for file in files))
