"""Drop the documents that share a run of words with an item of the test sets that --decontaminate names."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardmill.common.text import format_size, parse_size, plural, size_flag
from shardmill.curate.contamination import LEAST_WORDS, MOST_TEST_SETS, EvalIndex, EvalIndexBuilder
from shardmill.curate.documents import Documents
from shardmill.curate.eval_sets import read_test_texts
from shardmill.errors import SourceError, UsageError
from shardmill.format.arrays import Array, byte_values, string_array
from shardmill.format.paths import eval_index_path
from shardmill.format.splits import is_training
from shardmill.options import Job, ReadOptions
from shardmill.options.budget import COMPILER_MEMORY, Budget
from shardmill.pipeline.assets import NewAsset, Planning
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.stage import Context
from shardmill.records.batch import Records
from shardmill.sources.content import SourceBytes
from shardmill.sources.files import SourceFile
from shardmill.sources.listing import list_sources

INDEX = "index"

_HOW_TEST_SETS_ARE_READ = (
    "A test set is read without the read options, which are for the sources alone. If it needs one, name each of its "
    "files, saved as UTF-8 JSON Lines."
)


@dataclass(frozen=True)
class _IndexDetails:
    bloom_size: int
    """How many of the stored index's first numbers are its Bloom filter."""
    own_files: tuple[str, ...]
    """The test files that are also the sources of a held-out split. Their items are not dropped from that split."""


class Decontaminate(CurationStage):
    """The stage that looks each document up in an index of the test sets. A drop's reason is the test set's name."""

    flag = "--decontaminate"
    advice = "Check that the files hold only test items, with no prompt that the sources share."
    uses_compiler = True

    @property
    def reasons(self) -> list[str]:  # type: ignore[override]
        """The name of each test set, with its folder if the names alone don't tell them apart."""
        paths = [source.rstrip("/").split("/") for source in self._test_sets]
        names = [path[-1] for path in paths]
        if len(set(names)) == len(names):
            return names
        return ["/".join(path[-2:]) for path in paths]

    def applies(self) -> bool:
        return bool(self.recipe.curate.decontaminate)

    def check_options(self) -> None:
        if len(self._test_sets) > MOST_TEST_SETS:
            raise UsageError(f"--decontaminate can be given {MOST_TEST_SETS} times. Name a folder or a glob instead.")

    def make_assets(self, planning: Planning) -> dict[str, NewAsset]:
        indexer = _Indexer(planning)
        for number, source in enumerate(self._test_sets, start=1):
            indexer.add(source, number)
        index = indexer.builder.finish()
        held_out = [file for file in planning.listing.files if not is_training(file.split)]
        details = _IndexDetails(
            bloom_size=len(index.bloom),
            own_files=tuple(file.url for file in held_out if file.url in indexer.urls),
        )
        return {INDEX: NewAsset(index.to_bytes(), details=details, in_key=False, path_of=eval_index_path)}

    def key(self) -> dict[str, Any]:
        own_names = [url.rpartition("/")[2] for url in self._details.own_files]
        sha256 = self.asset(INDEX).file.sha256
        return {"decontaminate": {"names": self.reasons, "sha256": sha256, "held_out": own_names}}

    def judge(self, batch: Batch, context: Context) -> Judgement:
        # Each document gets the number of the test set that it matches, from 1 on, or 0 to be kept.
        test_sets = self._index(context).find(batch.documents.wholes).test_sets
        test_sets[self._are_test_items(batch.records)] = 0
        return Judgement(test_sets)

    def excerpt(self, documents: Documents, place: int, context: Context) -> str:
        text = documents.wholes[place : place + 1]
        start = self._index(context).find(text).starts[0]
        from_the_match = byte_values(text)[start:].tobytes().decode()
        return f"…{from_the_match}" if start else from_the_match

    @property
    def _test_sets(self) -> list[str]:
        return list(dict.fromkeys(self.recipe.curate.decontaminate))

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
        self._listing = planning.listing
        self._budget = Budget(parse_size(planning.job.run.worker_memory), held=COMPILER_MEMORY)
        self.builder = EvalIndexBuilder()
        self.urls: set[str] = set()

    def add(self, source: str, number: int) -> None:
        used = too_short = 0
        try:
            for file in self._list(source):
                for texts in read_test_texts(file, self._open):
                    more_used, more_too_short = self.builder.add(string_array(texts), number)
                    used += more_used
                    too_short += more_too_short
                    self._check_size()
        except SourceError as error:
            raise UsageError(f"--decontaminate {source}: {error}\n{_HOW_TEST_SETS_ARE_READ}") from None
        except UsageError as error:
            raise UsageError(f"--decontaminate {source}: {error}") from None
        if not used:
            raise UsageError(
                f"--decontaminate {source}: it has no text of {LEAST_WORDS} words or more, so nothing could match. "
                "Check the file."
            )
        note = f"Decontaminating against {plural(used, 'text')} in {source}."
        if too_short:
            note += f" Too short to match: {plural(too_short, 'text')} of under {LEAST_WORDS} words."
        self._listing.notes.append(note)

    def _list(self, source: str) -> list[SourceFile]:
        any_kind = ReadOptions(format="jsonl")  # With any format named, a folder may hold several kinds of file.
        found = list_sources(Job(sources=[source], source_options=self._source_options, read=any_kind))
        self._listing.warnings += found.warnings
        self.urls.update(file.url for file in found.files)
        return found.files

    def _open(self, file: SourceFile) -> SourceBytes:
        return SourceBytes(file, self._source_options, self._budget)

    def _check_size(self) -> None:
        size = 2 * self.builder.size  # A worker copies the index as it fetches it.
        if not self._budget.has_room(size):
            raise UsageError(
                f"its test items need over {format_size(size)} in every worker. Name only the test files, or pass "
                f"--worker-memory {size_flag(2 * self._budget.total)} or more."
            )
