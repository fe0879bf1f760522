"""Settle what becomes of the web pages among a job's sources: whether their main text is taken, or they stay raw."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from shardmill.common.text import parse_size
from shardmill.errors import SourceError
from shardmill.options import Job
from shardmill.options.budget import Budget
from shardmill.options.curate import is_curated
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.user_function import Columns, UserFunction
from shardmill.records.batch import Records, as_list
from shardmill.sources.columns import Pages, match_name
from shardmill.sources.content import SourceBytes
from shardmill.sources.files import SourceFile, stem_and_suffix
from shardmill.sources.formats.html import UnforeseenPages
from shardmill.sources.kinds import TABLES
from shardmill.sources.listing import Listing
from shardmill.sources.read import FileRange, read_range
from shardmill.tasks.plan.user_code import call_user_code

_NEVER_PAGES = (TABLES - {"warc", "arc", "zip", "tar"}) | {"txt"}
_SOURCES_TRIED = 8
_FILES_TRIED = 32
_ITEMS_TRIED = 100  # batches and rejects


def settle_pages(job: Job, listing: Listing, transform: UserFunction | None) -> Pages:
    recipe = Recipe.of(job)
    if recipe.pages is not Pages.UNFORESEEN:  # The options say.
        return recipe.pages
    crawl = None
    for file in islice(_one_of_each_kind(job, listing), _FILES_TRIED):
        try:
            _first_batch(job, recipe, file)
        except UnforeseenPages as found:
            if not found.is_crawl:
                return Pages.AS_TEXT
            crawl = crawl or file
        except SourceError:
            continue  # Its shard will say why.
    if crawl is None:
        return Pages.UNFORESEEN
    return Pages.RAW if _wants_only_bodies(job, crawl, transform) else Pages.AS_TEXT


def _one_of_each_kind(job: Job, listing: Listing) -> Iterator[SourceFile]:
    """Yield the first file with each suffix that pages may have. Of the first sources, each has its own turn."""
    seen = set()
    for number, files in enumerate(listing.sources):
        for file in files:
            _, suffix = stem_and_suffix(file.name)
            kind = (min(number, _SOURCES_TRIED), suffix)
            is_empty = file.seekable and not file.size
            if kind in seen or is_empty or file.in_repository or file.row:
                continue
            seen.add(kind)
            if suffix not in _NEVER_PAGES or job.read.format in ("warc", "html"):
                yield file


def _first_batch(job: Job, recipe: Recipe, file: SourceFile) -> Records | None:
    content = SourceBytes(file, job.source_options, Budget(parse_size(job.run.worker_memory)))
    request = replace(recipe.request, wanted=None, closed=False, sampling=True)
    with closing(read_range(content, FileRange.whole(file), request)) as items:
        return next((item for item in islice(items, _ITEMS_TRIED) if isinstance(item, Records)), None)


def _wants_only_bodies(job: Job, crawl: SourceFile, transform: UserFunction | None) -> bool:
    """Return whether a job makes its own use of a crawl's responses, and has none for their main text."""
    recipe = replace(Recipe.of(job), transform=transform, pages=Pages.RAW)
    text_column = job.read.text_column
    needs_text = not job.encode.no_tokenize or is_curated(job.curate) or match_name(text_column, recipe.named_by_keep)
    if transform is None:
        return not needs_text and bool(job.read.keep)

    responses = None
    with suppress(SourceError):
        responses = _first_batch(job, recipe, crawl)
    if responses is None:
        return True
    given = {name: as_list(values) for name, values in responses.columns.items()}
    made = call_user_code(job.run, partial(_columns_made, transform, given, text_column), transform.title)
    if made is None:
        return False
    makes_texts = all(match_name(name, made) for name in recipe.shape.texts.values())
    return makes_texts or (not needs_text and bool(made - given.keys()))


def _columns_made(transform: UserFunction, responses: Columns, text_column: str) -> set[str] | None:
    """Return the names in a transform's result for raw responses, or None if it looks for their text."""
    function = transform.load()
    try:
        return set(function(responses))
    except KeyError as error:
        if error.args == (text_column,):
            return None
    except (Exception, SystemExit):
        pass
    return {text_column}  # It may work only on the workers. If it fails there too, they will say where.
