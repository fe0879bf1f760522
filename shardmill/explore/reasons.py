"""The reasons for which a version dropped documents, each with what it means."""

from contextlib import suppress
from typing import NamedTuple

from shardmill.errors import UsageError
from shardmill.explore.job import options_of
from shardmill.format.fates import Fate
from shardmill.format.funnel import TRANSFORM
from shardmill.format.manifest import Manifest
from shardmill.options import CurateOptions, EncodeOptions, ReadOptions
from shardmill.pipeline.planning import curation_stages
from shardmill.pipeline.recipe import Recipe
from shardmill.sources.columns import Pages


class Reason(NamedTuple):
    fate: Fate
    documents: int
    meaning: str  # a sentence about such a document, with any threshold


def reasons_of(manifest: Manifest) -> list[Reason]:
    """Return the reasons in the funnel's order."""
    stages = {stage.name: stage for stage in curation_stages(_recipe_of(manifest))}
    reasons = []
    for row in manifest.funnel:
        for loss in row.dropped:
            meaning = "The function of --transform removed it." if row.stage == TRANSFORM else ""
            if row.stage in stages:
                with suppress(UsageError):  # It may need an extra that only the machine of the build had.
                    meaning = stages[row.stage].meaning(loss.reason)
            reasons.append(Reason(Fate(row.stage, loss.reason), loss.documents, meaning))
    return reasons


def _recipe_of(manifest: Manifest) -> Recipe:
    """Return a recipe that has every stage of the version's funnel. It serves only to ask them what they mean."""
    options = {"decontaminate": ["unrecorded"]} | options_of(manifest).get("curate", {})
    known = {name: value for name, value in options.items() if name in CurateOptions.model_fields}
    return Recipe(
        read=ReadOptions(),
        encode=EncodeOptions(),
        curate=CurateOptions.model_construct(**known),
        parquet_encoding="",
        pages=Pages.AS_TEXT,
    )
