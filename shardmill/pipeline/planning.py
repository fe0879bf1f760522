"""Gather what a recipe's stages say of themselves: their columns, assets, memory, advice and key.

Planning asks here, and so never needs to know which stages there are.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from typing import Any, cast

import msgspec

from shardmill.common.cache import Slot
from shardmill.common.packages import installed_version
from shardmill.common.text import parse_size
from shardmill.errors import UsageError, missing_extra
from shardmill.format.columns import RESERVED
from shardmill.format.manifest import StoredColumn, id_columns
from shardmill.options.budget import COMPILER_MEMORY
from shardmill.options.declare import values_in_key
from shardmill.pipeline.assets import AssetContent, Planning
from shardmill.pipeline.curation import CurationStage
from shardmill.pipeline.curation_pass import CurationPass
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Stage, StreamingStage
from shardmill.pipeline.stages import STAGES
from shardmill.pipeline.stages.extract import ExtractFirst
from shardmill.report.funnel import Advice


def stages_of(recipe: Recipe) -> list[Stage]:
    return [stage for kind in STAGES for stage in kind.for_recipe(recipe)]


def curation_stages(recipe: Recipe) -> list[CurationStage]:
    return [stage for stage in stages_of(recipe) if isinstance(stage, CurationStage)]


def funnel_stages(stages: Sequence[Stage]) -> list[CurationStage]:
    """Return the stages whose rows of the funnel a shard stores: those of curation, and any extraction before them."""
    unwrapped = [stage.stage if isinstance(stage, ExtractFirst) else stage for stage in stages]
    return [stage for stage in unwrapped if isinstance(stage, CurationStage)]


def redacted(stages: Sequence[Stage], text: str) -> str:
    for stage in stages:
        text = stage.redact(text)
    return text


def streaming_stages(recipe: Recipe, stages: Sequence[Stage]) -> list[StreamingStage]:
    """Return the stages as they are run, with those of curation joined into one pass."""
    streaming: list[StreamingStage] = []
    for is_curation, neighbours in groupby(stages, key=lambda stage: isinstance(stage, CurationStage)):
        if is_curation:
            streaming.append(CurationPass(recipe, cast(list[CurationStage], list(neighbours))))
        else:
            streaming += cast(list[StreamingStage], list(neighbours))
    return streaming


def check_options(recipe: Recipe) -> None:
    for stage in curation_stages(recipe):
        if stage.uses_compiler and not (find_spec("numba") and find_spec("regex")):
            raise missing_extra("curate", f"{stage.flag} uses numba")
    for any_stage in stages_of(recipe):
        any_stage.check_options()


def check_columns(recipe: Recipe) -> None:
    for stage in stages_of(recipe):
        stage.check_columns()


def with_columns(recipe: Recipe) -> Recipe:
    """Return the recipe with its `inputs` and its `schema` filled in."""
    stages = stages_of(recipe)
    added = [column for stage in stages for column in stage.adds()]
    # The format has the ids first, whichever stage comes first.
    with_ids = id_columns(added)
    added.sort(key=lambda column: column.name not in with_ids)
    schema = added + [column.describe() for column in recipe.kept]
    _check_schema(schema, is_packed=bool(recipe.encode.pack))

    needed = [column for stage in streaming_stages(recipe, stages) for column in stage.needs()]
    needed += [column for stage in curation_stages(recipe) for column in stage.needs()]
    return replace(recipe, inputs=tuple(dict.fromkeys(needed)), schema=tuple(schema))


def _check_schema(schema: list[StoredColumn], *, is_packed: bool) -> None:
    for name, count in Counter(column.name for column in schema).items():
        if count > 1:
            raise UsageError(f'"{name}" is a name of shardmill\'s own output. Rename the column with --transform.')
        if is_packed and name not in RESERVED:
            raise UsageError(
                f'--pack joins documents into rows, so they can\'t have the column "{name}". Drop one of the two.'
            )


def with_assets(recipe: Recipe, planning: Planning) -> tuple[Recipe, dict[str, AssetContent]]:
    """Have each stage make its assets. Return the recipe that names them, and their content by path."""
    assets = {}
    contents = {}
    for stage in stages_of(recipe):
        for name, new_asset in stage.make_assets(planning).items():
            asset = new_asset.without_content()
            assets[Slot(stage.name, name)] = asset
            contents[asset.file.path] = new_asset.content
    return replace(recipe, assets=assets), contents


def held_memory(recipe: Recipe) -> int:
    """Return the bytes that the stages hold throughout a shard."""
    stages = stages_of(recipe)
    held = sum(stage.memory() for stage in stages)
    held += sum(asset.memory for asset in recipe.assets.values())
    if any(stage.uses_compiler for stage in stages):
        held += COMPILER_MEMORY
    return held


def package_versions(recipe: Recipe) -> dict[str, str]:
    """Return the installed version of each package whose version can change the stages' output."""
    return {name: installed_version(name) for stage in stages_of(recipe) for name in stage.packages}


def advice_by_stage(recipe: Recipe) -> dict[str, Advice]:
    return {stage.name: Advice(stage.flag, stage.advice) for stage in funnel_stages(stages_of(recipe))}


def describe(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as the manifest records it. Its hash is part of every shard's key.

    Options at their defaults are absent, so declaring a new option changes no key.
    """
    described: dict[str, Any] = {"revision": 1}  # Stored keys depend on this entry. Receipts carry the true revision.
    for options in (recipe.read, recipe.curate, recipe.encode):
        described |= values_in_key(options)
    described["max_record_size"] = parse_size(recipe.read.max_record_size)
    described["parquet_encoding"] = recipe.parquet_encoding
    described["keeps_all"] = recipe.keeps_all
    described["columns"] = list(recipe.schema)
    hashes = {f"{slot.stage}.{slot.name}": asset.file.sha256 for slot, asset in recipe.assets.items() if asset.in_key}
    if hashes:
        described["assets"] = hashes
    for stage in stages_of(recipe):
        described |= stage.key()
    return dict(msgspec.to_builtins(described))


def fingerprint(recipe: Recipe) -> str:
    return hashlib.sha256(msgspec.json.encode(describe(recipe), order="sorted")).hexdigest()
