"""Find the columns that identify a recipe's records, and hash them for --sample and --validation-fraction.

A record's fate then depends on no other record, and copies of a record share theirs.
"""

import numpy as np

from shardmill.format.arrays import Array
from shardmill.options import ReadOptions
from shardmill.options.known_shapes import known_shape
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Records
from shardmill.records.identity import content_hashes, token_hashes
from shardmill.sources.columns import ColumnRequest, match_name

_DEFAULT_TEXT_COLUMN = ReadOptions.model_fields["text_column"].default


def identifying_inputs(recipe: Recipe) -> list[ColumnRequest]:
    """Return the sources' columns that identify a record. There are none if its ids or its stored columns do."""
    if recipe.tokenized:
        return []
    if recipe.encodes_text or not recipe.shape.is_single_text:
        return list(recipe.text_columns.values())
    # With --no-tokenize, the records need have no text at all, unless the user has named its column.
    name = recipe.read.text_column
    if name == _DEFAULT_TEXT_COLUMN or match_name(name, recipe.kept_names):
        return []
    return list(recipe.text_columns.values())


def record_hashes(recipe: Recipe, records: Records, seed: int) -> Array:
    """Return 64 bits for each record, from its texts. Records with no text are hashed whole."""
    if recipe.tokenized:
        assert records.tokens is not None
        return token_hashes(records.tokens, seed)
    if inputs := identifying_inputs(recipe):
        columns = [records.inputs[column.name] for column in inputs]
        return content_hashes(columns, seed, may_hold_messages=recipe.shape.is_chat)
    text_column = match_name(recipe.read.text_column, recipe.kept_names)
    names = [text_column] if text_column else recipe.kept_names
    return content_hashes([records.columns[name] for name in names], seed, may_hold_messages=False)


def guessed_text_columns(recipe: Recipe) -> list[str]:
    """Return the kept columns that hold a well-known kind of fine-tuning set, if no option says what a record is."""
    if recipe.tokenized or identifying_inputs(recipe) or match_name(recipe.read.text_column, recipe.kept_names):
        return []
    shape = known_shape(recipe.kept_names)
    return list(shape.texts.values()) if shape else []


def is_for_validation(recipe: Recipe, records: Records) -> Array:
    """Return whether --validation-fraction takes each of these training records."""
    if records.for_validation is not None:
        return records.for_validation
    # A copy that differs only in a column such as its id must not end up in the other split.
    if guessed := guessed_text_columns(recipe):
        hashes = content_hashes([records.columns[name] for name in guessed], seed=0, may_hold_messages=True)
    else:
        hashes = record_hashes(recipe, records, seed=0)
    is_taken: Array = hashes < np.uint64(int(recipe.read.validation_fraction * 2**64))
    return is_taken
