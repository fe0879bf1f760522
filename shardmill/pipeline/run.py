"""Run a recipe's stages, and gather what they say of themselves. Builds, previews and estimates all come here."""

import hashlib
from collections import Counter, deque
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from shardmill.common.text import parse_size
from shardmill.errors import UsageError
from shardmill.format.columns import RESERVED
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Batches, Context, Stage
from shardmill.pipeline.stages import STAGES
from shardmill.pipeline.stages.curate import Curate

_NOT_AS_WRITTEN = {
    "exclude",
    "subset",
    "shard_size",
    "keep",
    "tensor",
    "transform",
    "eos",
    "chat_template",
    "template_date",
    "decontaminate",
}
"""Options that enter a key through what they lead to: the ranges, the schema or a stage's own key."""


def stages_of(recipe: Recipe) -> list[Stage]:
    return [stage for kind in STAGES if (stage := kind(recipe)).applies()]


def run_stages(recipe: Recipe, context: Context) -> None:
    batches: Batches = iter(())
    context = replace(context, budget=replace(context.budget, held=held_memory(recipe)))
    with ExitStack() as stack:  # when one stage fails, those before it let go of what they hold
        for stage in stages_of(recipe):
            name, run = type(stage).__name__.lower(), partial(stage.run, context=context)
            batches = stack.enter_context(closing(context.ledger.track(name, run, batches)))
            if isinstance(stage, Curate) and context.only_curation:
                break
        deque(batches, maxlen=0)
    context.ledger.check()


def held_memory(recipe: Recipe) -> int:
    return sum(stage.memory() for stage in stages_of(recipe))


def with_columns(recipe: Recipe) -> Recipe:
    """The recipe with its `inputs` and `schema` filled in."""
    stages = stages_of(recipe)
    schema = [column for stage in stages for column in stage.adds()] + [column.describe() for column in recipe.kept]
    if doubled := [name for name, count in Counter(column.name for column in schema).items() if count > 1]:
        raise UsageError(f'"{doubled[0]}" is a name of shardmill\'s own output. Rename the column with --transform.')
    if recipe.encode.pack and (extra := [column.name for column in schema if column.name not in RESERVED]):
        raise UsageError(
            f'--pack joins documents into rows, so they can\'t have the column "{extra[0]}". Drop one of the two.'
        )
    inputs = dict.fromkeys(column for stage in stages for column in stage.needs())
    return replace(recipe, inputs=tuple(inputs), schema=tuple(schema))


def describe(recipe: Recipe) -> dict[str, Any]:
    """As the manifest records it. Options left at their defaults are absent, so a new one changes no key."""
    described: dict[str, Any] = {"revision": 1}  # as first released; receipts now carry the revision
    for options in (recipe.read, recipe.curate, recipe.encode):
        described |= options.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_AS_WRITTEN)
    described |= {
        "max_record_size": parse_size(recipe.read.max_record_size),
        "parquet_encoding": recipe.parquet_encoding,
    }
    described |= {"keeps_all": recipe.keeps_all, "columns": list(recipe.schema)}
    for stage in stages_of(recipe):
        described |= stage.key()
    return dict(msgspec.to_builtins(described))


def fingerprint(recipe: Recipe) -> str:
    return hashlib.sha256(msgspec.json.encode(describe(recipe), order="sorted")).hexdigest()
