"""Check a version's files against its manifest and index."""

from dataclasses import dataclass, field
from functools import partial

from shardmill.common.text import MIB, format_size, plural
from shardmill.common.threads import map_ahead
from shardmill.errors import BadFilesError, DatasetError
from shardmill.format.funnel import TRANSFORM, add_funnels
from shardmill.format.index import REPAIR, read_receipts
from shardmill.format.inventory import files_of_version, find_damage
from shardmill.format.manifest import Manifest, summarize_splits
from shardmill.format.paths import manifest_path
from shardmill.format.receipt import Counts, Receipt, StoredFile
from shardmill.format.versions import open_version
from shardmill.options import RunOptions
from shardmill.options.budget import Budget
from shardmill.storage import Location
from shardmill.tasks.run.executor import Executor, Requirements
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats, Step, run_step
from shardmill.tasks.run.task import OnProgress, Outcome, Work

_BYTES_PER_UNIT = 256 * MIB
_FILES_PER_UNIT = 64
_FILES_AT_ONCE = 8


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


def verify(
    root: Location, version: int | None = None, executor: Executor | None = None, reporter: Reporter | None = None
) -> VerifyResult:
    """Read every file of a version. If any is bad, raise a DatasetError that names them all."""
    executor = executor or Executor(RunOptions())
    root, manifest = executor.watch("reading the manifest", partial(open_version, root.url, root.options, version))
    receipts = executor.watch("reading the index", lambda: list(read_receipts(root, manifest)))
    files = executor.watch("reading the duplicates", lambda: list(files_of_version(root, manifest, receipts)))
    problems: list[str] = []
    try:
        run_step(_VerifyFiles(root, manifest.version, files, reporter or Reporter()), executor, Stats())
    except _BadFiles as error:
        problems += error.problems.values()
    if not _totals_agree(manifest, receipts):
        problems.append(f"{root / manifest_path(manifest.version)} has other totals than its index")
    if problems:
        heading = f"version {manifest.version} of {root} has {plural(len(problems), 'bad file')}:"
        raise DatasetError("\n".join([heading, *(f"  {problem}" for problem in problems), REPAIR]))
    return VerifyResult(root.url, manifest.version, files=len(files), size=sum(file.size for file in files))


def _totals_agree(manifest: Manifest, receipts: list[Receipt]) -> bool:
    stored_rows = [row for row in manifest.funnel if row.stage != TRANSFORM]
    return (
        manifest.splits == summarize_splits(file for receipt in receipts for file in receipt.files)
        and manifest.counts == sum((receipt.counts for receipt in receipts), Counts())
        and stored_rows == add_funnels(receipt.funnel for receipt in receipts)
    )


class _BadFiles(DatasetError, BadFilesError):
    """Some files are missing or damaged. It is an error, so that Prefect shows their task as failed."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__(problems)
        self.problems = problems  # what is wrong with each, by its path

    @property
    def files(self) -> list[str]:
        return list(self.problems)

    def __str__(self) -> str:
        return "\n".join(self.problems.values())


@dataclass
class _FileGroup:
    """The files that one task checks."""

    key: str
    first_number: int  # The version's files are counted from 1.
    files: list[StoredFile] = field(default_factory=list)
    size: int = 0

    @property
    def label(self) -> str:
        return f"files {self.first_number:,} to {self.first_number + len(self.files) - 1:,}"

    @property
    def is_full(self) -> bool:
        return len(self.files) >= _FILES_PER_UNIT or self.size >= _BYTES_PER_UNIT


class _VerifyFiles(Step[_FileGroup, None]):
    """It stores no receipts, since a file that was whole yesterday may not be today."""

    name = "verify-files"
    progress_name = "Stored bytes checked"
    own_faults = (_BadFiles,)

    def __init__(self, root: Location, version: int, files: list[StoredFile], reporter: Reporter) -> None:
        super().__init__(_in_groups(files), Requirements(reads=[root / manifest_path(version)]), reporter)
        self._root = root

    def work(self, unit: _FileGroup) -> Work:
        return partial(_check_files, self._root, unit.files)

    def explain(self, failures: list[tuple[_FileGroup, BaseException]]) -> BaseException:
        problems: dict[str, str] = {}
        for _, error in failures:
            if not isinstance(error, _BadFiles):
                return error
            problems |= error.problems
        return _BadFiles(problems)


def _in_groups(files: list[StoredFile]) -> list[_FileGroup]:
    groups: list[_FileGroup] = []
    for number, file in enumerate(files, start=1):
        if not groups or groups[-1].is_full:
            groups.append(_FileGroup(key=file.path, first_number=number))
        groups[-1].files.append(file)
        groups[-1].size += file.size
    return groups


def _check_files(root: Location, files: list[StoredFile], _: Budget, on_progress: OnProgress) -> Outcome[None]:
    problems = {}
    checked_bytes = 0
    findings = map_ahead(partial(find_damage, root), files, _FILES_AT_ONCE)
    for file, problem in zip(files, findings, strict=True):
        if problem:
            problems[file.path] = problem
        checked_bytes += file.size
        on_progress(checked_bytes, 0)
    if problems:
        raise _BadFiles(problems)
    return Outcome(None)
