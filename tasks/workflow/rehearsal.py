"""Plan every node of a workflow before any runs, so that a mistake in the last shows before the first has begun.

A node may read a dataset that doesn't exist yet, or whose columns are about to change. It is then planned against a
stand-in for that dataset. Nothing is written to any output.
"""

import re
import tempfile
from dataclasses import dataclass

import msgspec

from shardmill.common.text import format_size, listed, plural
from shardmill.errors import ShardmillError, UsageError
from shardmill.options import ExportJob, Job
from shardmill.options.workflow import Node, Workflow
from shardmill.pipeline.planning import describe
from shardmill.storage import Location
from shardmill.tasks.build.receipts import find_receipts
from shardmill.tasks.build.up_to_date import is_up_to_date
from shardmill.tasks.export.plan import ExportPlan, plan_export
from shardmill.tasks.export.protocol import parts_to_write
from shardmill.tasks.plan.compare_sources import compared_here
from shardmill.tasks.plan.planner import Plan, make_plan
from shardmill.tasks.plan.prepare import check_without_sources
from shardmill.tasks.workflow.stand_in import make_stand_in


@dataclass(frozen=True)
class Forecast:
    """What a node would do."""

    is_up_to_date: bool
    text: str


def check_workflow(workflow: Workflow) -> None:
    """Raise one error with the mistakes of all nodes, if any has one."""
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        _Rehearsal(workflow, Location(folder), with_forecasts=False).run()


def forecast_workflow(workflow: Workflow) -> dict[str, Forecast]:
    """Check as `check_workflow` does, and return what each node would do, by its name."""
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        rehearsal = _Rehearsal(workflow, Location(folder), with_forecasts=True)
        rehearsal.run()
        return rehearsal.forecasts


class _Rehearsal:
    def __init__(self, workflow: Workflow, folder: Location, *, with_forecasts: bool) -> None:
        self.forecasts: dict[str, Forecast] = {}
        self._workflow = workflow
        self._folder = folder
        self._with_forecasts = with_forecasts
        self._stand_ins: dict[str, str] = {}  # by the output that each stands in for
        self._readable: set[str] = set()  # the names of the nodes that others can be planned against

    def run(self) -> None:
        mistakes = []
        for node in self._workflow.nodes:
            try:
                self._rehearse(node)
            except ShardmillError as error:
                mistakes.append((node, error))
        if mistakes:
            are_all_in_options = all(isinstance(error, UsageError) for _, error in mistakes)
            error_class = UsageError if are_all_in_options else ShardmillError
            lines = [f"{node.title}: {node.worded(self._with_real_urls(str(error)))}" for node, error in mistakes]
            raise error_class("\n".join([*lines, "Nothing was run."]))

    def _rehearse(self, node: Node) -> None:
        job = node.reading(self._stand_ins)
        plan: Plan | ExportPlan | None = None
        if not self._readable.issuperset(node.upstream):
            if isinstance(job, Job):
                check_without_sources(job)
        elif isinstance(job, Job):
            plan = make_plan(job, has_stand_ins=bool(node.upstream))
        else:
            assert isinstance(node.job, ExportJob)
            meant = node.job.dataset if job.dataset != node.job.dataset else None
            plan = plan_export(job, follows_dataset=True, stands_in_for=meant)
        if self._with_forecasts:
            self.forecasts[node.name] = self._forecast(node, plan)
        if plan is not None and self._is_read(node):
            self._make_readable(node, plan)

    def _make_readable(self, node: Node, plan: Plan | ExportPlan) -> None:
        """Give the nodes that read this one's output something to be planned against, if that can be done."""
        is_unchanged = node.name in self.forecasts and self.forecasts[node.name].is_up_to_date
        if isinstance(plan, ExportPlan):
            if not parts_to_write(plan):
                self._readable.add(node.name)
        elif is_unchanged or _keeps_its_form(plan):
            self._readable.add(node.name)
        elif make_stand_in(plan, self._folder / node.name):
            self._stand_ins[node.output] = (self._folder / node.name).url
            self._readable.add(node.name)

    def _is_read(self, node: Node) -> bool:
        return any(node.name in other.upstream for other in self._workflow.nodes)

    def _with_real_urls(self, message: str) -> str:
        for output, stand_in in sorted(self._stand_ins.items(), key=lambda pair: -len(pair[1])):
            # The real dataset will have files of other names.
            message = re.sub(rf"{re.escape(stand_in)}/data/\S+\.parquet", stand_in, message).replace(stand_in, output)
        return message

    def _forecast(self, node: Node, plan: Plan | ExportPlan | None) -> Forecast:
        changing = [
            name for name in node.upstream if name not in self.forecasts or not self.forecasts[name].is_up_to_date
        ]
        if changing or plan is None:
            verb = "build what is new in" if isinstance(node.job, Job) else "export the next version of"
            return Forecast(is_up_to_date=False, text=f"would {verb} {listed(changing or node.upstream)}")
        return _forecast_build(plan) if isinstance(plan, Plan) else _forecast_export(plan)


def _keeps_its_form(plan: Plan) -> bool:
    """Return whether the latest version has the columns and the options that the next will have."""
    latest = plan.latest
    if latest is None:
        return False
    return msgspec.json.encode([latest.schema, latest.recipe]) == msgspec.json.encode(
        [plan.recipe.schema, describe(plan.recipe)]
    )


def _forecast_build(plan: Plan) -> Forecast:
    plan = compared_here(plan)
    if plan.latest and is_up_to_date(plan):
        return Forecast(is_up_to_date=True, text=f"up to date at version {plan.latest.version}")
    done = find_receipts(plan.output, plan.shards, plan.recipe, plan.bundle, plan.job.source_options)
    missing = [shard for shard in plan.shards if shard.key not in done]
    verb = "scan" if plan.has_dedup else "build"
    if plan.job.encode.max_tokens:
        verb += " up to"
    size = format_size(sum(shard.size for shard in missing))
    version = plan.latest.version + 1 if plan.latest else 1
    work = f"{verb} {len(missing):,} of {plural(len(plan.shards), 'shard')} ({size})"
    return Forecast(is_up_to_date=False, text=f"would {work}, and publish version {version}")


def _forecast_export(plan: ExportPlan) -> Forecast:
    version = plan.manifest.version
    if missing := parts_to_write(plan):
        work = f"{missing:,} of {plural(len(plan.export_parts), 'part')}"
        return Forecast(is_up_to_date=False, text=f"would write {work} of version {version}")
    return Forecast(is_up_to_date=True, text=f"up to date with version {version}")
