"""List the files of a test set, and read every text in them, whatever their format and their columns."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardmill.common.text import inert
from shardmill.curate.eval_items import EvalTexts
from shardmill.errors import SourceError, UsageError
from shardmill.format.receipt import Reject
from shardmill.format.versions import split_version
from shardmill.options import Job, ReadOptions
from shardmill.records.batch import Records, as_list
from shardmill.sources.columns import Parsed, ReadRequest
from shardmill.sources.content import SourceBytes
from shardmill.sources.files import LAYOUT_MARKER, SourceFile, stem_and_suffix
from shardmill.sources.listing import every_file, list_sources
from shardmill.sources.media import media_kind
from shardmill.sources.read import FileRange, read_range
from shardmill.sources.rejects import NotUtf8
from shardmill.storage import Location
from shardmill.storage.patterns import expand

_WRAPPED_AT = 80
"""A paragraph whose lines all have at most this many characters is taken for one item that was wrapped."""
_SCRIPTS_AND_SETTINGS = ("py", "ipynb", "sh", "toml", "cfg", "ini", "lock", "yaml", "yml", "cff", "bib")
_NO_TEXT = ("pdf", "svg", "pyc")

OpenFile = Callable[[SourceFile], SourceBytes]


class EvalFiles(NamedTuple):
    """The files of one --decontaminate."""

    used: list[SourceFile]
    passed_over: list[SourceFile]


def list_test_files(source: str, storage_options: dict[str, Any]) -> EvalFiles:
    """Return every file that may hold test items: of each config and split, and of any kind."""
    location = Location(source, storage_options)
    names_version = split_version(location)[1] is not None and not expand(location).entries
    files = [] if names_version else every_file(source, storage_options)
    # A dataset's logs and its earlier versions are no test items.
    if names_version or any(LAYOUT_MARKER.search(file.name) for file in files):
        job = Job(sources=[source], source_options=storage_options, read=ReadOptions(format="jsonl"))
        return EvalFiles(list_sources(job).files, [])
    texts = [file for file in files if not media_kind(file.name) and stem_and_suffix(file.name)[1] not in _NO_TEXT]
    # The licence at the top of a script that loads the data would match all code under that licence.
    used = [file for file in texts if "/" in file.name or stem_and_suffix(file.name)[1] not in _SCRIPTS_AND_SETTINGS]
    used = used or texts or files
    urls = {file.url for file in used}
    return EvalFiles(used, passed_over=[file for file in files if file.url not in urls])


def read_test_texts(file: SourceFile, open_file: OpenFile, of_sources: ReadOptions) -> Iterator[EvalTexts]:
    """Yield a file's texts in batches. A record that can't be read is an error, since it would go unmatched."""
    options = _options_that_read(file, open_file, of_sources)
    has_plain_text = False
    for records in _read_records(open_file(file), options):
        has_plain_text |= records.source_format == "text"
        yield _texts_in(records)
    if not has_plain_text:
        return
    # Plain text was read by line. An item may also be a paragraph of wrapped lines.
    for records in _read_records(open_file(file), options.model_copy(update={"text_unit": "paragraph"})):
        yield EvalTexts([text for text in _texts_in(records).texts if _is_wrapped(text)])


def _options_that_read(file: SourceFile, open_file: OpenFile, of_sources: ReadOptions) -> ReadOptions:
    """Return the first options with which the whole file can be read: none, or else those of the job's sources."""
    encoded = ReadOptions(encoding=of_sources.encoding)
    attempts = [ReadOptions(), encoded]
    if stem_and_suffix(file.name)[1] in ("csv", "tsv"):  # Stray quotes are only punctuation to the index.
        attempts += [options.model_copy(update={"no_quotes": True}) for options in attempts]
    errors = []
    for options in attempts:
        try:
            for _ in _read_records(open_file(file), options):
                pass
        except (SourceError, UsageError) as error:
            errors.append(error)
        else:
            return options
    raise errors[0]


def _read_records(content: SourceBytes, options: ReadOptions) -> Iterator[Records]:
    request = ReadRequest(options, wanted=None, values_only=True)
    items: Parsed = read_range(content, FileRange.whole(content.file), request)
    for item in items:
        if isinstance(item, NotUtf8):
            raise UsageError(
                f"{item.position} of {inert(item.file)} is not UTF-8. Save it as that, or pass --encoding."
            )
        if isinstance(item, Reject):
            raise UsageError(f"{item.position} of {inert(item.file)} can't be read: {inert(item.reason)}. Mend it.")
        yield item


def _texts_in(records: Records) -> EvalTexts:
    found = EvalTexts()
    found.add(dict.fromkeys(records.columns))  # In a JSON object of questions and answers, the questions are the names.
    for values in zip(*map(as_list, records.columns.values()), strict=True):
        found.add(values)
    return found


def _is_wrapped(paragraph: str) -> bool:
    lines = paragraph.splitlines()
    return len(lines) > 1 and max(map(len, lines)) <= _WRAPPED_AT
