"""List a job's files and settle its recipe. Every mistake in the options that can be found early is found here."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from shardmill.common.text import format_size, parse_size, size_flag
from shardmill.errors import UsageError
from shardmill.format.manifest import Manifest
from shardmill.format.receipt import StoredFile
from shardmill.format.splits import is_training
from shardmill.options import Job
from shardmill.options.budget import Budget
from shardmill.options.shape import shape_of
from shardmill.pipeline.assets import AssetContent, Planning
from shardmill.pipeline.draws import draws_behind
from shardmill.pipeline.planning import (
    check_columns,
    check_options,
    curation_stages,
    held_memory,
    with_assets,
    with_columns,
)
from shardmill.pipeline.recipe import Recipe
from shardmill.sources.content import SourceBytes
from shardmill.sources.files import SourceFile
from shardmill.sources.listing import Listing, list_sources
from shardmill.storage.location import pin_commits
from shardmill.tasks.plan.chat_options import with_chat_settled
from shardmill.tasks.plan.datasets import inherit
from shardmill.tasks.plan.job_tokenizer import JobTokenizer
from shardmill.tasks.plan.lookup_columns import with_lookup_columns
from shardmill.tasks.plan.pages import settle_pages
from shardmill.tasks.plan.schema import resolve_columns
from shardmill.tasks.plan.user_code import call_user_code, find_transform
from shardmill.tokenizer.encoder import borrow_engines
from shardmill.tokenizer.fetch import fetch_tokenizer
from shardmill.tokenizer.resolve import resolve_tokenizer


@dataclass
class PreparedJob:
    """A job with its files listed and its recipe settled. That is all that a preview needs."""

    job: Job
    listing: Listing
    recipe: Recipe
    asset_contents: dict[str, AssetContent]
    """The content of each of `asset_files`, by path."""

    @property
    def budget(self) -> Budget:
        return Budget(parse_size(self.job.run.worker_memory), held=held_memory(self.recipe))

    @property
    def has_dedup(self) -> bool:
        return self.job.curate.dedup != "none"

    @property
    def asset_files(self) -> list[StoredFile]:
        """The files that workers read from the output: the tokenizer's, and the stages' assets."""
        tokenizer_files = self.recipe.tokenizer.info.files if self.recipe.tokenizer else []
        return [*tokenizer_files, *(asset.file for asset in self.recipe.assets.values())]

    def read_asset(self, file: StoredFile) -> bytes:
        content = self.asset_contents[file.path]
        return content.read_bytes() if isinstance(content, Path) else content

    def fetch_asset(self, file: StoredFile) -> Path:
        content = self.asset_contents[file.path]
        assert isinstance(content, Path), "only an asset that was given as a file can be fetched as one"
        return content

    def open(self, file: SourceFile) -> SourceBytes:
        return SourceBytes(file, self.job.source_options, self.budget)


def prepare(job: Job, latest: Manifest | None = None, *, for_preview: bool = False) -> PreparedJob:
    """Settle all that a job leaves to its data, its tokenizer and its dataset's `latest` version."""
    check_options(Recipe.of(job))
    named_urls = [*job.sources, *chain.from_iterable(job.splits.values()), *job.curate.decontaminate]
    named_urls += job.curate.block_urls
    job = job.model_copy(update={"source_options": pin_commits(named_urls, job.source_options)})
    listing = list_sources(job)
    transform = find_transform(job)
    pages = settle_pages(job, listing, transform)

    job = with_chat_settled(job, listing, latest)
    loaded = _load_tokenizer(job, for_preview=for_preview) if job.tokenizer else None
    inherited = inherit(job, listing, loaded.spec if loaded else None)
    job = inherited.job
    loaded = inherited.tokenizer or loaded
    tokenizer, contents = loaded.to_store(None if job.write.replace else latest) if loaded else (None, {})
    recipe = replace(
        Recipe.of(job),
        transform=transform,
        pages=pages,
        tokenizer=tokenizer,
        tokenized=inherited.token_columns,
        source_templates=inherited.chat_templates,
        earlier_draws=draws_behind(layout.manifest for layout in listing.datasets if layout.manifest),
    )
    check_options(recipe)  # The sources may have called for a further stage.
    _check_sources_suit(recipe, listing)

    # The stages' inputs are needed to sample the records, and may change once the kept columns are known.
    recipe = replace(recipe, kept=resolve_columns(job, listing, with_columns(recipe), inherited.columns, latest))
    check_columns(recipe)
    recipe, asset_contents = with_assets(recipe, Planning(job, listing, partial(call_user_code, job.run)))
    recipe = with_lookup_columns(job, listing, with_columns(recipe))
    prepared = PreparedJob(job, listing, recipe, {**contents, **asset_contents})
    _check_memory(prepared.budget)
    return prepared


def check_without_sources(job: Job) -> None:
    """Raise for those of a job's mistakes that show without its sources, which may not exist yet."""
    check_options(Recipe.of(job))
    find_transform(job)
    if job.tokenizer:
        fetch_tokenizer(job.tokenizer, job.source_options)


def _load_tokenizer(job: Job, *, for_preview: bool) -> JobTokenizer:
    assert job.tokenizer
    files = fetch_tokenizer(job.tokenizer, job.source_options, for_chat=shape_of(job.encode).is_chat)
    # A preview does without a fast engine, and keeps the tokenizer loaded. That saves it half a second.
    spec, reference = resolve_tokenizer(job.tokenizer, files, job.encode, try_fast=not for_preview)
    files["tokenizer.json"] = reference.definition
    if for_preview:
        with borrow_engines(spec, lambda: files["tokenizer.json"], reference):
            pass
    return JobTokenizer.of_given_files(spec, files)


def _check_sources_suit(recipe: Recipe, listing: Listing) -> None:
    if recipe.encode.max_tokens and not any(is_training(file.split) for file in listing.files):
        raise UsageError("--max-tokens limits the training splits, and the sources have none. Leave it out.")
    if recipe.tokenized and any(stage.reads_texts for stage in curation_stages(recipe)):
        raise UsageError(
            f"{listing.datasets[0].root} is tokenized, and curation judges text. Name the files that it came from, or "
            "a dataset built with --no-tokenize."
        )


def _check_memory(budget: Budget) -> None:
    least = budget.needed()
    if budget.total < least:
        raise UsageError(
            f"--worker-memory of {format_size(budget.total)} is too small: a worker needs "
            f"{format_size(least)} for this job. Pass --worker-memory {size_flag(least)} or more."
        )
