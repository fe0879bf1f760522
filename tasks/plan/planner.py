"""Turn a job into a plan: its recipe, and the shards that a version of its dataset would have."""

from dataclasses import dataclass, field

import msgspec

from shardmill.common.text import parse_size
from shardmill.common.threads import map_ahead
from shardmill.errors import SourceError, UsageError
from shardmill.format.manifest import Manifest, latest_manifest
from shardmill.format.receipt import Receipts, StoredFile
from shardmill.format.splits import is_training
from shardmill.format.versions import refuse_version
from shardmill.options import Job
from shardmill.pipeline.planning import fingerprint
from shardmill.sources.detect import detect
from shardmill.sources.files import COMPRESSED, SourceFile
from shardmill.sources.read import can_cut
from shardmill.storage import Location
from shardmill.tasks.build.receipts import read_bundle
from shardmill.tasks.card import check_card
from shardmill.tasks.plan.guard import guard_sources, guard_tokenizer
from shardmill.tasks.plan.prepare import PreparedJob, prepare
from shardmill.tasks.plan.reuse import EarlierShards, SourceDigests
from shardmill.tasks.plan.shards import Shard, plan_shards, weight, with_unique_keys


@dataclass
class Plan(PreparedJob):
    """All that a build is to do, and the state of the dataset that this was decided on."""

    given_job: Job  # without what planning has filled in
    output: Location
    latest: Manifest | None
    bundle: Receipts  # the latest version's receipts
    shards: list[Shard]
    unconfirmed: list[Shard]  # Until `with_sources_compared` has emptied this, `shards` may be wrong.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # These are shown only if there is a shard to build.
    # With --dedup, these two are filled in once the duplicates have been found.
    scans: Receipts = field(default_factory=Receipts)
    duplicates: StoredFile | None = None

    @property
    def new_shards(self) -> int:
        """How many shards are sure to need work. With --max-tokens, it isn't known yet which are needed at all."""
        if self.job.encode.max_tokens:
            return 0
        return sum(shard.key not in self.bundle for shard in self.shards)

    @property
    def source_bytes(self) -> int:
        return sum(shard.size for shard in self.shards)


def make_plan(job: Job, *, has_stand_ins: bool = False) -> Plan:
    """Return the job's plan. `has_stand_ins` says that small samples take the place of some of its sources."""
    if not job.output:
        raise UsageError("there is no output. Pass --output with a folder or a URL.")
    output = Location(job.output, job.output_options)
    refuse_version(output, "A build makes the next version, so give --output the dataset alone.")
    latest = latest_manifest(output)
    check_card(output)
    prepared = prepare(job, latest)
    bundle = read_bundle(output, latest) if latest else Receipts()
    shards, unconfirmed = choose_shards(prepared, bundle, digests={})
    if latest and not job.write.replace:
        guard_tokenizer(prepared, output, latest)
        if not has_stand_ins:
            guard_sources(prepared, output, latest)

    plan = Plan(
        **vars(prepared),
        given_job=job,
        output=output,
        latest=latest,
        bundle=bundle,
        shards=shards,
        unconfirmed=unconfirmed,
    )
    plan.notes += plan.listing.notes
    if tokenizer := plan.recipe.tokenizer:
        if note := tokenizer.slow_path_note():
            plan.notes.append(note)
        if warning := tokenizer.stop_warning():
            plan.warnings.append(warning)
    if warning := _one_worker_warning(plan, parse_size(job.read.shard_size)):
        plan.warnings.append(warning)
    return plan


def _with_limit(shard: Shard, max_tokens: int) -> Shard:
    return msgspec.structs.replace(shard, token_limit=max_tokens) if is_training(shard.split) else shard


def choose_shards(prepared: PreparedJob, bundle: Receipts, digests: SourceDigests) -> tuple[list[Shard], list[Shard]]:
    """Keep the latest version's shards where their files are unchanged, and divide the other files.

    Return all shards, and those of the kept ones whose bytes have yet to be compared.
    """
    shard_size = parse_size(prepared.job.read.shard_size)
    recipe_hash = fingerprint(prepared.recipe)
    # With --dedup the plan's shards are those to scan. The keys of those to build are derived from theirs.
    receipts = (receipt for receipt in bundle.values() if (receipt.scan is not None) == prepared.has_dedup)
    earlier = EarlierShards(
        receipts,
        recipe_hash=recipe_hash,
        shard_size=shard_size,
        cuts_csv=_cuts_csv(prepared.job),
        request=prepared.recipe.request,
        open_file=prepared.open,
        digests=digests,
    )
    stretches = [stretch for files in prepared.listing.sources for stretch in earlier.carry_over(files)]
    undivided = [file for stretch in stretches if isinstance(stretch, list) for file in stretch]
    cuttable = _find_cuttable(prepared, undivided, shard_size)
    shards: list[Shard] = []
    for stretch in stretches:
        if isinstance(stretch, Shard):
            shards.append(stretch)
        else:
            shards += plan_shards([stretch], cuttable, recipe_hash, shard_size)
    shards = list(with_unique_keys(shards, earlier.kept))
    if max_tokens := prepared.job.encode.max_tokens:
        shards = [_with_limit(shard, max_tokens) for shard in shards]
    return shards, earlier.unconfirmed


def _cuts_csv(job: Job) -> bool:
    """Return whether large CSV files are read in ranges. Not with --max-tokens, since finding the cuts reads it all."""
    return not job.encode.max_tokens


def _find_cuttable(prepared: PreparedJob, files: list[SourceFile], shard_size: int) -> dict[str, str]:
    """Return the format of each file that is larger than a shard and can be read in ranges, by URL."""
    request = prepared.recipe.request

    def cuttable_format(file: SourceFile) -> str | None:
        try:
            dialect = detect(prepared.open(file), request)
        except SourceError:
            return None  # Its shard will say why.
        if dialect.format == "csv" and not _cuts_csv(prepared.job):
            return None
        return dialect.format if can_cut(dialect, request) else None

    large = [file for file in files if file.size > shard_size]
    candidates = [file for file in large if file.seekable and not file.name.lower().endswith(COMPRESSED)]
    formats = map_ahead(cuttable_format, candidates)
    return {file.url: name for file, name in zip(candidates, formats, strict=True) if name}


def _one_worker_warning(plan: Plan, shard_size: int) -> str | None:
    """Return a warning if most of the input is one file that can't be divided."""
    uncut = [shard.ranges[0].file for shard in plan.shards if shard.size == shard.ranges[0].file.size]
    largest = max(uncut, key=weight, default=None)
    if largest is None or largest.size <= shard_size or largest.size <= plan.source_bytes / 2:
        return None
    if largest.seekable:
        remedy = "To use more, cut it into several files, or store it as uncompressed JSON Lines or Parquet."
    else:
        remedy = "Its server doesn't send ranges. To use more, copy it to a disk or S3."
    return f"{largest.url} is most of the input, and must be read from start to end by one worker. {remedy}"
