"""Turn a job into a plan. Every mistake that can be found before a cluster starts is found here."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain

import msgspec

from shardmill.common.text import format_size, parse_size, size_flag
from shardmill.common.threads import map_ahead
from shardmill.errors import DatasetError, SourceError, UsageError
from shardmill.format.index import read_index
from shardmill.format.manifest import Manifest, latest_manifest
from shardmill.format.receipt import Receipts, StoredFile
from shardmill.options import Job, is_chat
from shardmill.options.budget import Budget
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.run import describe, fingerprint, held_memory, with_columns
from shardmill.pipeline.user_function import find_transform
from shardmill.sources.content import SourceBytes
from shardmill.sources.detect import detect
from shardmill.sources.files import COMPRESSED, SourceFile
from shardmill.sources.formats.csv import find_cuts
from shardmill.sources.listing import Listing, list_sources
from shardmill.sources.read import can_cut
from shardmill.storage import Location
from shardmill.storage.location import pin_commits
from shardmill.tasks.build.receipts import read_bundle
from shardmill.tasks.plan.chat_options import with_chat_settled
from shardmill.tasks.plan.curation import check_curated_sources, check_edited_column, index_evals, with_curation_settled
from shardmill.tasks.plan.datasets import inherit
from shardmill.tasks.plan.reuse import EarlierShards
from shardmill.tasks.plan.schema import resolve_columns
from shardmill.tasks.plan.shards import Shard, plan_shards, weight, with_unique_keys
from shardmill.tokenizer.encoder import borrow_engines
from shardmill.tokenizer.fetch import fetch_tokenizer
from shardmill.tokenizer.resolve import resolve_tokenizer


@dataclass
class PreparedJob:
    """A job with its files listed and its recipe settled. Getting this far writes nothing."""

    job: Job
    listing: Listing
    recipe: Recipe
    tokenizer_files: dict[str, bytes]
    eval_runs: bytes  # the content of the recipe's eval_index

    @property
    def budget(self) -> Budget:
        return Budget(parse_size(self.job.run.worker_memory), held_memory(self.recipe))

    def open(self, file: SourceFile) -> SourceBytes:
        return SourceBytes(file, self.job.source_options, self.budget)


@dataclass
class Plan(PreparedJob):
    output: Location
    latest: Manifest | None
    bundle: Receipts  # the latest version's receipts
    shards: list[Shard]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    scans: Receipts = field(default_factory=Receipts)  # These two are known once duplicates have been looked for.
    duplicates: StoredFile | None = None

    @property
    def new_shards(self) -> int:
        """Those that the latest version lacks. With --max-tokens, it isn't known which of them are needed."""
        return 0 if self.job.encode.max_tokens else sum(shard.key not in self.bundle for shard in self.shards)

    @property
    def source_bytes(self) -> int:
        return sum(shard.size for shard in self.shards)


def prepare(job: Job, latest: Manifest | None = None, *, for_preview: bool = False) -> PreparedJob:
    """A preview does without a fast engine, and keeps the tokenizer loaded. That saves it half a second."""
    sources = [*job.sources, *chain.from_iterable(job.splits.values()), *job.curate.decontaminate]
    job = with_curation_settled(job)
    job = job.model_copy(update={"source_options": pin_commits(sources, job.source_options)})
    listing = list_sources(job)
    transform = find_transform(job.read.transform, job.read.transform_version) if job.read.transform else None
    files, spec = {}, None
    if job.tokenizer:
        job = with_chat_settled(job, listing, latest)
        assert job.tokenizer
        files = fetch_tokenizer(job.tokenizer, job.source_options, for_chat=is_chat(job.encode))
        spec, reference = resolve_tokenizer(job.tokenizer, files, job.encode, try_fast=not for_preview)
        if for_preview:
            with borrow_engines(spec, lambda: files["tokenizer.json"], reference):
                pass
        del reference  # sampling may need its memory
    inherited = inherit(job, listing, spec)
    job, spec, files = inherited.job, inherited.tokenizer or spec, inherited.tokenizer_files or files
    if job.encode.max_tokens and all(file.split != "train" for file in listing.files):
        raise UsageError("--max-tokens limits the split train, and the sources have none. Leave it out.")
    recipe = Recipe(job.read, job.encode, job.write.parquet_encoding, transform, job.curate)
    recipe = replace(recipe, tokenizer=spec, tokenized=inherited.token_columns)
    check_curated_sources(recipe, listing)
    recipe = replace(recipe, kept=resolve_columns(job, listing, with_columns(recipe), inherited.columns, latest))
    check_edited_column(recipe)
    eval_index, eval_runs = index_evals(job, listing)
    prepared = PreparedJob(job, listing, with_columns(replace(recipe, eval_index=eval_index)), files, eval_runs)
    if prepared.budget.total < (least := prepared.budget.needed()):
        raise UsageError(
            f"--worker-memory of {format_size(prepared.budget.total)} is too small: a worker needs "
            f"{format_size(least)} for this job. Pass --worker-memory {size_flag(least)} or more."
        )
    return prepared


def make_plan(job: Job) -> Plan:
    if not job.output:
        raise UsageError("there is no output. Pass --output with a folder or a URL.")
    output = Location(job.output, job.output_options)
    latest = latest_manifest(output)
    prepared = prepare(job, latest)
    shard_size = parse_size(job.read.shard_size)
    bundle = read_bundle(output, latest) if latest else Receipts()
    shards = _choose_shards(prepared, bundle, shard_size)
    if limit := job.encode.max_tokens:
        shards = [
            msgspec.structs.replace(s, token_limit=limit) if s.ranges[0].file.split == "train" else s for s in shards
        ]
    plan = Plan(**vars(prepared), output=output, latest=latest, bundle=bundle, shards=shards)
    if plan.latest and not job.write.replace:
        _guard_latest(plan, plan.latest)
    _add_remarks(plan, shard_size)
    return plan


def cut_csv_shards(plan: Plan, shards: list[Shard]) -> list[Shard]:
    """The shards, ready to read. Only CSV files with a part among them are scanned."""
    offsets: dict[SourceFile, set[int]] = defaultdict(set)
    for span in (shard.ranges[0] for shard in shards if shard.ranges[0].needs_cuts):
        offsets[span.file] |= {span.start, span.end}
    request = plan.recipe.request

    def scan(file: SourceFile) -> dict[int, int] | str | None:
        content, wanted = plan.open(file), sorted(offsets[file])
        try:
            if (dialect := detect(content, request)).format != "csv":  # of a kept shard, that isn't known before
                return None
            return dict(zip(wanted, find_cuts(content, dialect, request, wanted), strict=True))
        except SourceError as error:  # its shards report that, as any other corrupt file's do
            return error.causes[file.url]

    cuts = dict(zip(offsets, map_ahead(scan, offsets, 2), strict=True))

    def ready(shard: Shard) -> Shard:
        span = shard.ranges[0]
        if not span.needs_cuts:
            return shard
        if (found := cuts[span.file]) is None:
            span = msgspec.structs.replace(span, needs_cuts=False)
        elif isinstance(found, str):
            span = msgspec.structs.replace(span, failure=found)
        else:
            span = msgspec.structs.replace(span, cuts=(found[span.start], found[span.end]))
        return msgspec.structs.replace(shard, ranges=(span,))

    return [ready(shard) for shard in shards]


def _choose_shards(prepared: PreparedJob, bundle: Receipts, shard_size: int) -> list[Shard]:
    recipe = fingerprint(prepared.recipe)
    is_scanned = prepared.job.curate.dedup != "none"  # then the plan's shards are scans, whose keys lead to the builds'
    receipts = (receipt for receipt in bundle.values() if bool(receipt.scan) == is_scanned)
    earlier = EarlierShards(receipts, recipe, shard_size, prepared.recipe.request, prepared.open)
    parts = [part for files in prepared.listing.sources for part in earlier.carry_over(files)]
    cuttable = _find_cuttable(prepared, [file for part in parts if isinstance(part, list) for file in part], shard_size)
    shards: list[Shard] = []
    for part in parts:
        shards += [part] if isinstance(part, Shard) else plan_shards([part], cuttable, recipe, shard_size)
    return list(with_unique_keys(shards, earlier.kept))


def _find_cuttable(prepared: PreparedJob, files: list[SourceFile], shard_size: int) -> dict[str, str]:
    request = prepared.recipe.request
    large = [f for f in files if f.size > shard_size and f.seekable and not f.name.lower().endswith(COMPRESSED)]

    def cuttable_format(file: SourceFile) -> str | None:
        try:
            dialect = detect(prepared.open(file), request)
        except SourceError:
            return None  # its shard will say why
        if dialect.format == "csv" and prepared.job.encode.max_tokens:
            return None  # finding its cuts would read all of it
        return dialect.format if can_cut(dialect, request) else None

    found = zip(large, map_ahead(cuttable_format, large), strict=True)
    return {file.url: name for file, name in found if name}


def _guard_latest(plan: Plan, latest: Manifest) -> None:
    """A wrong flag or an unmounted disk must not quietly become the version that everyone trains on."""
    remedy = "If that is meant, pass --replace; earlier versions stay readable."
    if latest.recipe.get("tokenizer") != describe(plan.recipe).get("tokenizer"):
        old = latest.tokenizer.name if latest.tokenizer else "no tokenizer"
        raise UsageError(f"{plan.output} was built with {old}, and this job's tokenizer differs. {remedy}")
    try:
        kept = _bytes_kept(plan, latest)
    except DatasetError:
        if not plan.job.write.repair:
            raise
        kept = plan.source_bytes
    if 2 * kept < latest.source_bytes:
        raise UsageError(
            f"these sources keep only {format_size(kept)} of the {format_size(latest.source_bytes)} behind "
            f"version {latest.version} of {plan.output}. Check that nothing is missing. {remedy}"
        )


def _bytes_kept(plan: Plan, latest: Manifest) -> int:
    """A file that is gone may have been moved, and grown since. Each new file stands in for one of its name."""
    sizes, kept, gone = {file.url: file.size for file in plan.listing.files}, 0, defaultdict(list)
    for batch in read_index(plan.output, latest, ["sources"]):
        ranges = batch["sources"].flatten()
        for url, size, start in zip(*(ranges.field(n).to_pylist() for n in ("url", "size", "start")), strict=True):
            if start == 0 and url in sizes:
                kept += min(sizes.pop(url), size)
            elif start == 0:
                gone[url.rpartition("/")[2]].append(size)
    new = defaultdict(list)
    for url, size in sizes.items():
        if (name := url.rpartition("/")[2]) in gone:
            new[name].append(size)
    pairs = (pair for name in new for pair in zip(sorted(gone[name])[::-1], sorted(new[name])[::-1], strict=False))
    return kept + sum(map(min, pairs))


def _add_remarks(plan: Plan, shard_size: int) -> None:
    plan.notes += plan.listing.notes
    if plan.recipe.tokenizer and (note := plan.recipe.tokenizer.slow_path_note()):
        plan.notes.append(note)
    if plan.recipe.tokenizer and (warning := plan.recipe.tokenizer.stop_warning()):
        plan.warnings.append(warning)
    whole = [shard.ranges[0].file for shard in plan.shards if shard.size == shard.ranges[0].file.size]
    if whole and (largest := max(whole, key=weight)).size > shard_size and 2 * largest.size > plan.source_bytes:
        plan.warnings.append(
            f"{largest.url} is most of the input, and must be read from start to end by one worker. "
            + (
                "To use more, cut it into several files, or store it as uncompressed JSON Lines or Parquet."
                if largest.seekable
                else "Its server doesn't send ranges. To use more, copy it to a disk or S3."
            )
        )
