"""Drop the documents that share a run of words with an item of the test sets that --decontaminate names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from shardmill.common.text import format_size, listed, parse_size, plural, size_flag
from shardmill.curate.contamination import LEAST_WORDS, RUN_WORDS, EvalIndex, EvalIndexBuilder
from shardmill.curate.eval_sets import list_test_files, read_test_texts
from shardmill.errors import SourceError, UsageError
from shardmill.format.arrays import Array, string_array
from shardmill.format.dropped import Evidence
from shardmill.format.paths import eval_index_path
from shardmill.format.splits import is_training
from shardmill.options.budget import COMPILER_MEMORY, Budget
from shardmill.pipeline.assets import NewAsset, Planning
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.drop_log import Case
from shardmill.pipeline.replay import MOST_REASONS
from shardmill.pipeline.stage import Context
from shardmill.records.batch import Records
from shardmill.sources.content import SourceBytes
from shardmill.sources.files import SourceFile

INDEX = "index"
_NAMES_SHOWN = 5
_PASSAGE = 400  # characters


@dataclass(frozen=True)
class _IndexDetails:
    bloom_size: int
    """How many of the stored index's first numbers are its Bloom filter."""
    names: tuple[str, ...]
    """The name of each test file, by its number."""
    own_files: tuple[str, ...]
    """The test files that are also the sources of a held-out split. Their items are not dropped from that split."""


class Decontaminate(CurationStage):
    """The stage that looks each document up in an index of the test sets. A drop's reason is the test file's name."""

    flag = "--decontaminate"
    advice = "Check that the files hold only test items, with no prompt that the sources share."
    uses_compiler = True

    @property
    def reasons(self) -> list[str]:  # type: ignore[override]
        return list(self._details.names)

    def applies(self) -> bool:
        return bool(self.recipe.curate.decontaminate)

    def make_assets(self, planning: Planning) -> dict[str, NewAsset]:
        indexer = _Indexer(planning)
        indexer.add_all(list(dict.fromkeys(self.recipe.curate.decontaminate)))
        index = indexer.builder.finish()
        held_out = [file for file in planning.listing.files if not is_training(file.split)]
        details = _IndexDetails(
            bloom_size=len(index.bloom),
            names=tuple(indexer.names),
            own_files=tuple(file.url for file in held_out if file.url in indexer.urls),
        )
        return {INDEX: NewAsset(index.to_bytes(), details=details, in_key=False, path_of=eval_index_path)}

    def key(self) -> dict[str, Any]:
        own_names = [url.rpartition("/")[2] for url in self._details.own_files]
        sha256 = self.asset(INDEX).file.sha256
        return {"decontaminate": {"names": self.reasons, "sha256": sha256, "held_out": own_names}}

    def judge(self, batch: Batch, context: Context) -> Judgement:
        # Each document gets the number of the test file that it matches, from 1 on, or 0 to be kept.
        test_files = self._index(context).find(batch.documents.wholes).test_files
        test_files[self._are_test_items(batch.records)] = 0
        return Judgement(test_files)

    def meaning(self, reason: str) -> str:
        return f"It shares {RUN_WORDS} words in a row with an item of this test file, or has all of a shorter item."

    def explain(self, case: Case, context: Context) -> Evidence:
        """The passage starts with the shared words. `tasks/build/matched_items.py` finds the item by them."""
        start = self._index(context).find(string_array([case.whole_text])).starts[0]
        from_the_match = case.whole_text.encode()[start:].decode()
        words = from_the_match[:_PASSAGE].split()
        is_cut = len(from_the_match) > _PASSAGE and len(words) > LEAST_WORDS  # Half a word may be half an address.
        return Evidence(passage=" ".join(words[:-1] if is_cut else words))

    @property
    def _details(self) -> _IndexDetails:
        details: _IndexDetails = self.asset(INDEX).details
        return details

    def _index(self, context: Context) -> EvalIndex:
        return self.load_asset(INDEX, partial(EvalIndex.from_bytes, bloom_size=self._details.bloom_size), context)

    def _are_test_items(self, records: Records) -> Array:
        """Return whether each record is held out and was read from a test file, so that it would match itself."""
        # An archive's members are named as if it were a folder.
        prefixes = tuple(f"{url}/" for url in self._details.own_files)
        if not prefixes or is_training(records.split):
            return np.zeros(len(records), np.bool_)
        return np.array([f"{file.url}/".startswith(prefixes) for file in records.origins.files], np.bool_)


class _Indexer:
    """Reads test sets into one index, and tells the user what went in."""

    def __init__(self, planning: Planning) -> None:
        self._source_options = planning.job.source_options
        self._read_options = planning.job.read
        self._listing = planning.listing
        self._budget = Budget(parse_size(planning.job.run.worker_memory), held=COMPILER_MEMORY)
        self.builder = EvalIndexBuilder()
        self.names: list[str] = []
        self.urls: set[str] = set()

    def add_all(self, sources: list[str]) -> None:
        files_by_source = {}
        for source in sources:
            with _errors_named(source):
                files_by_source[source] = self._list(source)
        name_of = _names_of_files(files_by_source)
        self.names = list(dict.fromkeys(name_of.values()))
        self.urls = set(name_of)
        if len(self.names) > MOST_REASONS:
            raise UsageError(f"--decontaminate can be given {MOST_REASONS:,} times. Name a folder or a glob instead.")
        numbers = {name: number for number, name in enumerate(self.names, start=1)}
        for source, files in files_by_source.items():
            with _errors_named(source):
                self._add(source, [(file, numbers[name_of[file.url]]) for file in files])

    def _list(self, source: str) -> list[SourceFile]:
        used, passed_over = list_test_files(source, self._source_options)
        if passed_over:
            names = listed((file.name for file in passed_over), _NAMES_SHOWN)
            self._listing.notes.append(f"Took {plural(len(passed_over), 'file')} in {source} for no test set: {names}")
        return used

    def _add(self, source: str, files_and_numbers: list[tuple[SourceFile, int]]) -> None:
        used = too_short = questions = 0
        for file, number in files_and_numbers:
            for found in read_test_texts(file, self._open, self._read_options):
                more_used, more_too_short = self.builder.add(string_array(found.texts), number)
                more_questions, _ = self.builder.add(string_array(found.questions), number, only_from_start=True)
                used += more_used
                too_short += more_too_short
                questions += more_questions
                self._check_size()
        if not used and not questions:
            raise UsageError(f"it has no text of {LEAST_WORDS} words or more, so nothing could match. Check the file.")
        files = f"{len(files_and_numbers):,} files of " if len(files_and_numbers) > 1 else ""
        note = f"Decontaminating against {plural(used, 'text')} in {files}{source}."
        if too_short:
            note += f" It also has {plural(too_short, 'text')} of under {LEAST_WORDS} words, too short to match alone."
        if questions:
            note += " A short question matches with its choices."
        self._listing.notes.append(note)

    def _open(self, file: SourceFile) -> SourceBytes:
        return SourceBytes(file, self._source_options, self._budget)

    def _check_size(self) -> None:
        size = 2 * self.builder.size  # A worker copies the index as it fetches it.
        if not self._budget.has_room(size):
            raise UsageError(
                f"its test items need over {format_size(size)} in every worker. Name only the test files, or pass "
                f"--worker-memory {size_flag(2 * self._budget.total)} or more."
            )


def _names_of_files(files_by_source: dict[str, list[SourceFile]]) -> dict[str, str]:
    """Return the name by which the funnel reports each test file, by its URL.

    That is its path within its folder, with as many of the folders above as tell the files apart. If there are too many
    files for that, each goes by the name of its --decontaminate.
    """
    files = {file.url: file for files in files_by_source.values() for file in files}
    if len(files) > MOST_REASONS:
        last_steps = {source: source.rstrip("/").rpartition("/")[2] for source in files_by_source}
        return {file.url: last_steps[source] for source, files in files_by_source.items() for file in files}
    for folders_above in count():
        names = {
            url: "/".join(url.split("/")[-1 - file.name.count("/") - folders_above :]) for url, file in files.items()
        }
        if len(set(names.values())) == len(names):
            break
    return names


@contextmanager
def _errors_named(source: str) -> Iterator[None]:
    try:
        yield
    except (SourceError, UsageError) as error:
        raise UsageError(f"--decontaminate {source}: {error}") from None
