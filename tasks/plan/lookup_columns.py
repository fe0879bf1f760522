"""Find out whether a curated job's sources have URLs and ids, which the readers are then asked for."""

from dataclasses import replace

import pyarrow as pa

from shardmill.options import Job
from shardmill.pipeline.lookup import ID_COLUMN
from shardmill.pipeline.planning import funnel_stages, stages_of
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import as_list
from shardmill.sources.columns import ColumnRequest
from shardmill.sources.listing import Listing
from shardmill.tasks.plan.first_records import Sampler


def with_lookup_columns(job: Job, listing: Listing, recipe: Recipe) -> Recipe:
    """Return the recipe with its `lookup_columns`."""
    if not funnel_stages(stages_of(recipe)):
        return recipe
    names = dict.fromkeys((recipe.curate.url_column, ID_COLUMN))
    requests = tuple(ColumnRequest(name, "--url-column", need="none", is_for_lookup=True) for name in names)
    if recipe.transform or recipe.keeps_all:  # Every column is read anyway.
        return replace(recipe, lookup_columns=requests)
    # JSON is parsed much faster if every column that is asked for has a type. The first records show which.
    samples = Sampler(job, recipe, listing).sample(requests)
    typed = []
    for request in requests:
        columns = [as_list(records.columns.get(request.name, [])) for records in samples]
        kinds = {type(value) for column in columns for value in column if value is not None}
        typed.append(replace(request, type=pa.int64() if kinds == {int} else pa.string()))
    return replace(recipe, lookup_columns=tuple(typed))
