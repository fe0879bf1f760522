"""Check a job's curation while it is planned, and index its test items."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np

from shardmill.chat.conversation import parse_cell
from shardmill.common.text import format_size, inert, parse_size, plural, size_flag
from shardmill.curate.contamination import LEAST_WORDS, RUN_WORDS, EvalIndex
from shardmill.curate.language import language_code
from shardmill.errors import SourceError, UsageError, missing_extra
from shardmill.format.arrays import Array, string_array
from shardmill.format.paths import curation_path
from shardmill.format.receipt import Reject, StoredFile
from shardmill.options import Job, ReadOptions, is_curated, needs_compiler
from shardmill.options.budget import COMPILER_MEMORY, Budget
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Records, as_list
from shardmill.sources.blocks import NOT_UTF8
from shardmill.sources.columns import ReadRequest, match_name
from shardmill.sources.content import SourceBytes
from shardmill.sources.files import SourceFile
from shardmill.sources.formats import FORMATS
from shardmill.sources.listing import Listing, list_sources
from shardmill.sources.read import FileRange, read_range

_MOST_SOURCES = 255
_BYTES_PER_RUN = 12
_LONGEST_NAME, _WRAPPED_AT = 24, 80  # characters


def with_curation_settled(job: Job) -> Job:
    if needs_compiler(job.curate) and not (find_spec("numba") and find_spec("regex")):
        raise missing_extra("curate", "--filter, --decontaminate and --dedup near use numba")
    codes = sorted(set(map(language_code, job.curate.language)))
    return job.model_copy(update={"curate": job.curate.model_copy(update={"language": codes})})


def check_curated_sources(recipe: Recipe, listing: Listing) -> None:
    if is_curated(recipe.curate) and recipe.tokenized:
        raise UsageError(
            f"{listing.datasets[0].root} is tokenized, and curation judges text. Name the files that it came from, or "
            "a dataset built with --no-tokenize."
        )


def check_edited_column(recipe: Recipe) -> None:
    if "c4" not in recipe.curate.filter:
        return
    name, kept = recipe.read.text_column, {column.name: column for column in recipe.kept}
    if (found := match_name(name, kept)) and kept[found].describe().type != "string":
        raise UsageError(f'--filter c4 edits "{found}", so it must be stored as text. Pass --keep {found}:string.')
    if not found and (recipe.encode.no_tokenize or match_name(name.partition(".")[0], kept)):
        raise UsageError(
            f'--filter c4 edits "{name}", which would not be stored as a column of its own. Pass --keep {name}, with '
            "any other columns to store."
        )


def index_evals(job: Job, listing: Listing) -> tuple[EvalIndex | None, bytes]:
    """The index, and its file's content. The listing gets a note of what went in."""
    sources = list(dict.fromkeys(job.curate.decontaminate))
    if not sources:
        return None, b""
    if len(sources) > _MOST_SOURCES:
        raise UsageError(f"--decontaminate can be given {_MOST_SOURCES} times. Name a folder or a glob instead.")
    from shardmill.curate.compiled.overlap import make_bloom

    indexer, urls = _Indexer(job), set()
    for number, source in enumerate(sources, 1):
        try:
            any_kind = ReadOptions(format="jsonl")  # with any format named, a folder may hold several kinds of file
            found = list_sources(Job(sources=[source], source_options=job.source_options, read=any_kind))
            listing.notes.append(indexer.add(source, number, found.files))
        except (SourceError, UsageError) as error:
            hint = (
                "\nBut the read options are for the sources alone. So name each test file, saved as UTF-8 JSON Lines."
            )
            needs_option = any(f"--{name.replace('_', '-')}" in str(error) for name in ReadOptions.model_fields)
            raise UsageError(f"--decontaminate {source}: {error}{hint * needs_option}") from None
        listing.warnings += found.warnings
        urls |= {file.url for file in found.files}
    bloom = make_bloom(_distinct(indexer.openings))
    data = bloom.tobytes() + _distinct(indexer.runs).tobytes()
    sha256 = hashlib.sha256(data).hexdigest()
    names = tuple(source.rstrip("/").rpartition("/")[2] for source in sources)
    if len(set(names)) < len(names):
        names = tuple("/".join(source.rstrip("/").split("/")[-2:]) for source in sources)
    own = tuple(file.url for file in listing.files if file.url in urls and file.split != "train")
    return EvalIndex(StoredFile(curation_path(sha256, "evals"), len(data), sha256), len(bloom), names, own), data


class _Indexer:
    def __init__(self, job: Job) -> None:
        self._job, self._budget = job, Budget(parse_size(job.run.worker_memory), COMPILER_MEMORY)
        self.openings: list[Array] = []
        self.runs: list[Array] = []
        self._count = 0

    def add(self, source: str, number: int, files: list[SourceFile]) -> str:
        from shardmill.curate.compiled.overlap import hash_runs
        from shardmill.curate.compiled.shingles import PUNCTUATIONS, hash_words

        used = short = 0
        for texts in (string_array(texts) for file in files for texts in self._read(file)):
            # Each way with punctuation is indexed, so that a copy is found however it was stripped.
            words = [hash_words(texts, punctuation) for punctuation in PUNCTUATIONS]
            lengths = np.diff(words[0].edges)
            is_used = lengths >= LEAST_WORDS
            used, short = used + int(is_used.sum()), short + int(np.count_nonzero(lengths[~is_used]))
            hashes = [hash_runs(w.hashes, w.edges, is_used, LEAST_WORDS, RUN_WORDS, number) for w in words]
            self.openings.append(_distinct([openings for openings, _ in hashes]))
            self.runs.append(_distinct([runs for _, runs in hashes]))
            self._count += len(self.runs[-1])
            self._check_size()
        if not used:
            raise UsageError(f"it has no text of {LEAST_WORDS} words or more, so nothing could match. Check the file.")
        left_out = f" Too short to match: {plural(short, 'text')} of under {LEAST_WORDS} words." if short else ""
        return f"Decontaminating against {plural(used, 'text')} in {source}.{left_out}"

    def _check_size(self) -> None:
        if not self._budget.has_room(size := 2 * _BYTES_PER_RUN * self._count):  # it is copied as it is fetched
            raise UsageError(
                f"its test items need over {format_size(size)} in every worker. Name only the test files, or pass "
                f"--worker-memory {size_flag(2 * self._budget.total)} or more."
            )

    def _read(self, file: SourceFile) -> Iterator[list[str]]:
        content = SourceBytes(file, self._job.source_options, self._budget)
        for item in _read_all(content, ReadOptions()):
            if isinstance(item, Reject):
                cause = "it is not UTF-8. Save it as that" if item.reason == NOT_UTF8 else f"{item.reason}. Mend it"
                raise UsageError(f"{item.position} of {inert(item.file)} can't be read: {inert(cause)}.")
            yield _texts(item)
        if any(f"as {FORMATS['text'].title}" in how for how in content.read_as):
            content = SourceBytes(file, self._job.source_options, self._budget)
            for item in _read_all(content, ReadOptions(text_unit="paragraph")):
                yield [] if isinstance(item, Reject) else list(filter(_is_wrapped, _texts(item)))


def _read_all(content: SourceBytes, options: ReadOptions) -> Iterator[Records | Reject]:
    return read_range(content, FileRange.whole(content.file), ReadRequest(options, None, values_only=True))


def _texts(records: Records) -> list[str]:
    """Every string at any depth, and the keys that are long enough to be more than names."""
    texts = []
    items: list[Any] = [{name: as_list(column) for name, column in records.columns.items()}]
    for item in items:  # it grows
        if isinstance(item, dict):
            items += [*item.values(), *(key for key in item if len(str(key)) > _LONGEST_NAME)]
        elif isinstance(item, list | tuple):
            items += item
        elif isinstance(item, bytes):
            with suppress(UnicodeDecodeError):  # an image, say
                texts.append(item.decode())
        elif isinstance(item, str) and item[:1] in "[{" and not isinstance(parsed := parse_cell(item), str):
            items.append(parsed)
        elif isinstance(item, str):
            texts.append(item.encode(errors="replace").decode())
    return texts


def _is_wrapped(paragraph: str) -> bool:
    """Otherwise its lines are items of their own, which have been read."""
    lines = paragraph.splitlines()
    return len(lines) > 1 and max(map(len, lines)) <= _WRAPPED_AT


def _distinct(parts: list[Array]) -> Array:
    values = np.concatenate(parts)
    values.sort()
    return values[np.append(values[1:] != values[:-1], True)] if len(values) else values
