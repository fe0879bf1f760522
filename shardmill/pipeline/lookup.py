"""Note each record's URL and id, by which a user can ask what became of it. Neither needs to be a kept column."""

from dataclasses import replace

import numpy as np

from shardmill.format.arrays import Array
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Records, as_list, values_at
from shardmill.sources.columns import match_path

ID_COLUMN = "id"


def with_urls_and_ids(records: Records, recipe: Recipe) -> Records:
    """Return the records with the `urls` and `ids` of their origins filled in, from the columns as they were read."""
    urls = _texts_in(records, recipe.curate.url_column)
    ids = _texts_in(records, ID_COLUMN)
    return replace(records, origins=replace(records.origins, urls=urls, ids=ids))


def _texts_in(records: Records, name: str) -> Array:
    texts = np.full(len(records), "", object)
    if path := match_path(name, records.columns):
        values = as_list(values_at(records, path))
        texts[:] = [str(value).strip() if isinstance(value, str | int) else "" for value in values]
    return texts
