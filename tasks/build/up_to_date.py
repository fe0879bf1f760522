"""Ask of a plan whether the latest version is all that it calls for. That needs no lease and no flow."""

from shardmill.format.receipt import Receipts
from shardmill.report.summary import Summary
from shardmill.tasks.build.closing import closing_summary, closing_warnings
from shardmill.tasks.build.first_tokens import build_step
from shardmill.tasks.build.protocol import report_plan
from shardmill.tasks.build.publish import (
    Published,
    check_counts,
    has_sound_own_files,
    is_bundled,
    unsound_assets,
    version_fingerprint,
)
from shardmill.tasks.build.steps import BuildShards
from shardmill.tasks.card import refresh_card
from shardmill.tasks.dedup.protocol import with_published_duplicates
from shardmill.tasks.dedup.scan import ScanShards
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.run.executor import Requirements
from shardmill.tasks.run.reporter import Reporter
from shardmill.tasks.run.step import Stats

_NO_WORKERS = Requirements(reads=[])


def is_up_to_date(plan: Plan) -> bool:
    """Return whether a build would leave the latest version as the latest. This writes nothing."""
    return _finished_step(plan) is not None


def summary_if_up_to_date(plan: Plan, reporter: Reporter) -> Summary | None:
    """Do and return what a build would, if it would write only the card. Otherwise do nothing, and return None."""
    step = _finished_step(plan)
    if step is None:
        return None
    plan = step.plan
    receipts = step.final_receipts()
    latest = plan.latest
    assert latest is not None
    if not is_bundled(plan, receipts) or unsound_assets(plan):
        return None

    check_counts(plan, receipts.values())  # --max-rejected may have been lowered.
    refresh_card(plan.output)
    report_plan(plan, reporter)
    reporter.note(step.describe_work(shards_wanted=0))
    for warning in closing_warnings(plan, latest, receipts):
        reporter.warn(warning)
    return closing_summary(plan, Published(latest, is_new=False), receipts, Stats(), for_prefect=False)


def _finished_step(plan: Plan) -> BuildShards | None:
    """Return the step that builds the plan's shards, if the latest version has just those."""
    latest = plan.latest
    if latest is None or plan.job.write.repair or plan.unconfirmed:
        return None
    reporter = Reporter()
    if plan.has_dedup:
        scans = _receipts_if_done(ScanShards(plan, _NO_WORKERS, reporter))
        deduplicated = with_published_duplicates(plan, scans) if scans else None
        if deduplicated is None:
            return None
        plan = deduplicated
    step = build_step(plan, _NO_WORKERS, reporter)
    receipts = _receipts_if_done(step)
    if receipts is None or version_fingerprint(plan, receipts) != latest.fingerprint:
        return None
    return step if has_sound_own_files(plan.output, latest) else None


def _receipts_if_done(step: BuildShards) -> Receipts | None:
    step.receipts = step.find_receipts()
    return None if step.first_wanted() else step.final_receipts()
