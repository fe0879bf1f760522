"""Run a recipe's stages. Builds, scans for duplicates, previews and estimates all come here."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from shardmill.common.cache import worker_cache
from shardmill.format.funnel import FunnelStage
from shardmill.pipeline.planning import funnel_stages, held_memory, redacted, stages_of, streaming_stages
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Batches, Context, Stage
from shardmill.pipeline.stages.dedup import Dedup
from shardmill.pipeline.stages.transform import Transform
from shardmill.pipeline.stages.write import CountRows


def run_stages(recipe: Recipe, context: Context) -> None:
    """Take the context's ranges through every stage, so that their rows go to `context.write`."""
    _run(recipe, stages_of(recipe), context)


def run_scan(recipe: Recipe, context: Context) -> None:
    """Run the stages as far as deduplication, so that `context.matcher` sees every document that comes to it."""
    _run(recipe, _up_to(recipe, Dedup(recipe).name), context)


def run_curation(recipe: Recipe, context: Context) -> None:
    """Run the stages as far as the end of curation, so that the ledger has the funnel."""
    _run(recipe, _up_to(recipe, funnel_stages(stages_of(recipe))[-1].name), context)


def _up_to(recipe: Recipe, last_name: str) -> list[Stage]:
    stages = stages_of(recipe)
    # A transform has its row in the funnel too.
    while stages[-1].name != last_name and not isinstance(stages[-1], Transform):
        stages.pop()
    return [*stages, CountRows(recipe)]


def _run(recipe: Recipe, stages: Sequence[Stage], context: Context) -> None:
    worker_cache.keep_only([stage.name for stage in stages_of(recipe)])
    context = replace(context, budget=replace(context.budget, held=held_memory(recipe)))
    context.ledger.funnel = {stage.name: FunnelStage(stage.name) for stage in funnel_stages(stages)}
    context.ledger.redact = partial(redacted, stages_of(recipe))
    batches: Batches = iter(())
    with ExitStack() as stack:  # When one stage fails, those before it let go of what they hold.
        for stage in streaming_stages(recipe, stages):
            output = context.ledger.track(stage.name, partial(stage.run, context=context), batches)
            batches = stack.enter_context(closing(output))
        for _ in batches:
            pass
    context.ledger.check()
