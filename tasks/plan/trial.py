"""Run the stages on the start of some files, writing nothing. Previews and estimates are made this way."""

from collections.abc import Callable, Iterable
from functools import partial

import pyarrow as pa

from shardmill.common.text import MIB
from shardmill.dedup.matchers import Matcher, SampleMatcher
from shardmill.pipeline.ledger import Ledger
from shardmill.pipeline.planning import curation_stages
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.run import run_stages
from shardmill.pipeline.stage import Context
from shardmill.records.batch import Records
from shardmill.sources.files import SourceFile
from shardmill.sources.read import FileRange
from shardmill.tasks.plan.prepare import PreparedJob
from shardmill.tasks.plan.user_code import call_user_code

BYTES_JUDGED = 16 * MIB
"""Curation may drop every document, so that no row ever comes to end a trial. It then ends after this many bytes."""
_SMALL_RECORD = 512  # A smaller record counts as this many bytes, since each takes its time.


class Enough(Exception):
    """Whoever takes a trial's rows or rejects raises this to end it."""


def sample_matcher(prepared: PreparedJob) -> Matcher | None:
    """Return what finds the duplicates within a trial, if the job has --dedup."""
    return SampleMatcher(near=prepared.job.curate.dedup == "near") if prepared.has_dedup else None


def run_trial(
    prepared: PreparedJob,
    files: Iterable[SourceFile],
    ledger: Ledger,
    *,
    matcher: Matcher | None,
    write: Callable[[pa.RecordBatch, Records], None] = lambda rows, records: None,
    run: Callable[[Recipe, Context], None] = run_stages,
    bytes_judged: int = BYTES_JUDGED,
    token_limit: int | None = None,
) -> bool:
    """Run the stages until someone has had enough. Return whether the files were read to their end."""
    share = bytes_judged / BYTES_JUDGED
    limits = {stage.name: stage.most_in_sample() for stage in curation_stages(prepared.recipe)}

    def stop_if_judged_enough() -> None:
        if any(most and ledger.funnel[name].documents_in >= share * most for name, most in limits.items()):
            raise Enough
        records_read = ledger.accounts["read"].added
        if ledger.funnel and max(ledger.tallies.read_bytes, records_read * _SMALL_RECORD) >= bytes_judged:
            raise Enough

    context = Context(
        ranges=map(FileRange.whole, files),
        source_options=prepared.job.source_options,
        budget=prepared.budget,
        ledger=ledger,
        read_asset=prepared.read_asset,
        fetch_asset=prepared.fetch_asset,
        write=write,
        matcher=matcher,
        on_progress=stop_if_judged_enough,
        call_user_code=partial(call_user_code, prepared.job.run),
        sampling=True,
        token_limit=token_limit,
        may_have_held_out=True,
    )
    try:
        run(prepared.recipe, context)
    except Enough:
        return False
    return True
