"""Move a share of train to validation, by a hash of each record's text."""

import json
from dataclasses import replace

import numpy as np
import xxhash

from shardmill.format.arrays import Array, to_numpy
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.records.batch import Records, as_list
from shardmill.sources.columns import match_name

CONTENT_HASH = "\0content hash"  # an input that stands in for the texts, once they are cut up


class Split(Stage):
    def applies(self) -> bool:
        return self.recipe.read.validation_fraction > 0

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        for records in batches:
            if records.split == "train":
                held_out = is_for_validation(self.recipe, records)
                yield records.where(~held_out)
                yield replace(records.where(held_out), split="validation")
            else:
                yield records


def is_for_validation(recipe: Recipe, records: Records) -> Array:
    return content_hashes(recipe, records) < np.uint64(int(recipe.read.validation_fraction * 2**64))


def content_hashes(recipe: Recipe, records: Records, seed: int = 0) -> Array:
    """Of each record's text, so that its fate depends on no other record, and copies of a text share theirs."""
    if CONTENT_HASH in records.inputs:
        return to_numpy(records.inputs[CONTENT_HASH])
    if recipe.tokenized and records.tokens is not None:
        contents = (records.tokens.document(row).tobytes() for row in range(len(records)))
    else:
        columns = [records.inputs[column.name] for column in recipe.text_columns]
        if not columns:
            text = match_name(recipe.read.text_column, records.columns)
            columns = [records.columns[text]] if text else list(records.columns.values())
        contents = (_identify(row) for row in zip(*map(as_list, columns), strict=True))
    return np.fromiter((xxhash.xxh3_64_intdigest(content, seed) for content in contents), np.uint64, len(records))


def _identify(values: tuple[object, ...]) -> bytes:
    if len(values) == 1 and isinstance(values[0], str):
        return values[0].encode()
    return json.dumps(values, sort_keys=True, default=str).encode()
