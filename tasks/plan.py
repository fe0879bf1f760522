"""Turn a job into a plan. Every mistake that can be found before a cluster starts is found here."""

from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from shardmill.config import Job
from shardmill.encode.encoder import least_memory, make_engines, return_engines
from shardmill.encode.fetch import fetch_tokenizer
from shardmill.encode.resolve import resolve_encoding
from shardmill.errors import DatasetError, SourceError, UsageError
from shardmill.format.index import read_index
from shardmill.format.manifest import Manifest, latest_manifest
from shardmill.sources.compression import SUFFIXES
from shardmill.sources.content import Content
from shardmill.sources.csv import find_cuts
from shardmill.sources.dialect import sniff
from shardmill.sources.listing import Listing, SourceFile, list_sources
from shardmill.sources.transform import find_transform
from shardmill.storage import Location
from shardmill.tasks.recipe import Recipe
from shardmill.tasks.schema import resolve_fields
from shardmill.tasks.shards import Shard, plan_shards, weight
from shardmill.text import format_size, listed, parse_size, plural, size_flag
from shardmill.threads import map_ahead


@dataclass
class Prepared:
    """A job with its files listed and its recipe settled. Getting this far writes nothing."""

    job: Job
    listing: Listing
    recipe: Recipe
    tokenizer_files: dict[str, bytes]

    @property
    def memory(self) -> int:
        return parse_size(self.job.run.worker_memory)

    @property
    def least_memory(self) -> int:
        return least_memory(len(self.tokenizer_files.get("tokenizer.json", b"")))

    def open(self, file: SourceFile) -> Content:
        return Content(file, self.job.source_options, self.memory)


@dataclass
class Plan(Prepared):
    output: Location
    latest: Manifest | None
    shards: list[Shard]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def source_bytes(self) -> int:
        return sum(shard.size for shard in self.shards)


def prepare(job: Job, *, for_preview: bool = False) -> Prepared:
    """A preview does without trying gigatoken, and keeps the tokenizer loaded. That saves it half a second."""
    listing = list_sources(job)
    transform = find_transform(job.read.transform) if job.read.transform else None
    kept = resolve_fields(job, listing, transform)
    files, encoding = {}, None
    if job.tokenizer:
        files = fetch_tokenizer(job.tokenizer, job.source_options)
        encoding, reference = resolve_encoding(job.tokenizer, files, job.encode, try_fast=not for_preview)
        if for_preview:
            return_engines(make_engines(encoding, files["tokenizer.json"], reference))
    recipe = Recipe(job.read, job.encode, job.write.parquet_encoding, kept, encoding, transform)
    prepared = Prepared(job, listing, recipe, files)
    if prepared.memory < (least := prepared.least_memory):
        raise UsageError(
            f"--worker-memory {job.run.worker_memory} is too small: a worker needs {format_size(least)} for "
            f"this job. Pass --worker-memory {size_flag(least)} or more."
        )
    return prepared


def make_plan(job: Job) -> Plan:
    if not job.output:
        raise UsageError("there is no output. Pass --output with a folder or a URL.")
    prepared = prepare(job)
    output = Location(job.output, job.output_options)
    shard_size = parse_size(job.read.shard_size)
    splittable = _find_splittable(prepared, shard_size)
    shards = plan_shards(prepared.listing.sources, splittable, prepared.recipe.fingerprint(), shard_size)
    plan = Plan(**vars(prepared), output=output, latest=latest_manifest(output), shards=shards)
    if plan.latest and not job.write.replace:
        _guard_latest(plan, plan.latest)
    _add_remarks(plan, shard_size)
    return plan


def cut_csv_shards(plan: Plan, shards: list[Shard]) -> list[Shard]:
    """The shards, ready to read. Only CSV files with a part among them are scanned."""
    offsets: dict[SourceFile, set[int]] = defaultdict(set)
    for piece in (shard.pieces[0] for shard in shards if shard.pieces[0].needs_cuts):
        offsets[piece.file] |= {piece.start, piece.end}
    request = plan.recipe.request(plan.memory)

    def scan(file: SourceFile) -> dict[int, int]:
        content, wanted = plan.open(file), sorted(offsets[file])
        try:
            return dict(zip(wanted, find_cuts(content, sniff(content, request), request, wanted), strict=True))
        except SourceError:  # the last part takes it all, and reports the cause as any shard would
            return {offset: offset if offset == file.size else 0 for offset in wanted} | {wanted[-1]: file.size}

    cuts = dict(zip(offsets, map_ahead(scan, offsets, 2), strict=True))

    def ready(shard: Shard) -> Shard:
        piece = shard.pieces[0]
        if not piece.needs_cuts:
            return shard
        span = (cuts[piece.file][piece.start], cuts[piece.file][piece.end])
        return Shard(shard.key, shard.split, (msgspec.structs.replace(piece, cuts=span),))

    return [ready(shard) for shard in shards]


def _find_splittable(prepared: Prepared, shard_size: int) -> dict[str, str]:
    request = prepared.recipe.request(prepared.memory)
    files = prepared.listing.files
    large = [f for f in files if f.size > shard_size and f.seekable and not f.name.lower().endswith(SUFFIXES)]

    def splittable_format(file: SourceFile) -> str | None:
        try:
            dialect = sniff(prepared.open(file), request)
        except SourceError:
            return None  # its shard will say why
        return dialect.format if dialect.can_split(request) else None

    found = zip(large, map_ahead(splittable_format, large), strict=True)
    return {file.url: name for file, name in found if name}


def _guard_latest(plan: Plan, latest: Manifest) -> None:
    """A wrong flag or an unmounted disk must not quietly become the version that everyone trains on."""
    remedy = "If that is meant, pass --replace; earlier versions stay readable."
    if latest.recipe.get("tokenizer") != plan.recipe.describe().get("tokenizer"):
        old = latest.tokenizer.name if latest.tokenizer else "no tokenizer"
        raise UsageError(f"{plan.output} was built with {old}, and this job's tokenizer differs. {remedy}")
    files = plan.listing.files
    sizes = {file.url: file.size for file in files}
    moved = {(file.url.rpartition("/")[2], file.size) for file in files}
    kept = 0
    try:
        for batch in read_index(plan.output, latest, ["sources"]):
            ranges = batch["sources"].flatten()
            for url, size, start in zip(*(ranges.field(n).to_pylist() for n in ("url", "size", "start")), strict=True):
                if start == 0:
                    kept += size if (url.rpartition("/")[2], size) in moved else min(sizes.get(url, 0), size)
    except DatasetError:
        if not plan.job.write.repair:
            raise
        kept = plan.source_bytes
    if 2 * kept < latest.source_bytes:
        raise UsageError(
            f"these sources keep only {format_size(kept)} of the {format_size(latest.source_bytes)} behind "
            f"version {latest.version} of {plan.output}. Check that nothing is missing. {remedy}"
        )


def _add_remarks(plan: Plan, shard_size: int) -> None:
    if passed := plan.listing.passed_over:
        plan.notes.append(f"Passed over {plural(len(passed), 'file')} with no data: {listed(passed, 5)}")
    if excluded := plan.listing.excluded:
        plan.notes.append(f"Excluded {plural(len(excluded), 'file')}: {listed(excluded, 5)}")
    if plan.recipe.encoding and (note := plan.recipe.encoding.slow_path_note()):
        plan.notes.append(note)
    whole = [shard.pieces[0].file for shard in plan.shards if shard.size == shard.pieces[0].file.size]
    if whole and (largest := max(whole, key=weight)).size > shard_size and 2 * largest.size > plan.source_bytes:
        plan.warnings.append(
            f"{largest.url} is most of the input, and must be read from start to end by one worker. "
            "To use more, cut it into several files, or store it as uncompressed JSON Lines or Parquet."
        )
