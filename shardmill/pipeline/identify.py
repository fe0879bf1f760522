"""Find the columns that identify a recipe's records, and hash them for --sample and --validation-fraction.

Whether a record is taken then depends on no other record, and all copies of a record are treated alike.
"""

import numpy as np

from shardmill.format.arrays import Array
from shardmill.options import ReadOptions
from shardmill.options.curate import is_curated
from shardmill.options.known_shapes import known_shape
from shardmill.pipeline.draws import validation_draw
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Records
from shardmill.records.identity import content_hashes, token_hashes
from shardmill.sources.columns import ColumnRequest, match_name

_DEFAULT_TEXT_COLUMN = ReadOptions.model_fields["text_column"].default


def identifying_inputs(recipe: Recipe) -> list[ColumnRequest]:
    """Return the sources' columns that identify a record. There are none if its ids or its stored columns do."""
    if recipe.tokenized:
        return []
    required = list(recipe.text_columns.values())
    if recipe.encodes_text or not recipe.shape.is_single_text:
        return required
    name = recipe.read.text_column
    if match_name(name, {*recipe.kept_names, *recipe.named_by_keep}):
        return []
    if name != _DEFAULT_TEXT_COLUMN or is_curated(recipe.curate):
        return required
    # Nothing says that these records have a text at all. If every column is kept, they have none.
    # Otherwise the text column is read where a record has it, and nothing is wrong if it hasn't.
    return [] if recipe.keeps_all else [ColumnRequest(name, flag="", need="none")]


def guessed_text_columns(recipe: Recipe) -> list[str]:
    """Return the kept columns that hold a well-known kind of fine-tuning set, if no text column is kept."""
    if match_name(recipe.read.text_column, recipe.kept_names):
        return []
    shape = known_shape(recipe.kept_names)
    return list(shape.texts.values()) if shape else []


def record_hashes(recipe: Recipe, records: Records, seed: int, *, may_guess: bool = False) -> Array:
    """Return 64 bits for each record, from its texts. One with no text is identified by its stored columns.

    With `may_guess`, only the `guessed_text_columns` among the stored ones count, if there are any.
    """
    if recipe.tokenized:
        assert records.tokens is not None
        return token_hashes(records.tokens, seed)
    inputs = identifying_inputs(recipe)
    if not inputs:
        return _hash_stored_columns(recipe, records, seed, may_guess=may_guess)
    columns = [records.inputs[column.name] for column in inputs]
    hashes = content_hashes(columns, seed, may_hold_messages=recipe.shape.is_chat)
    every_record_has_text = inputs[0].need == "record"
    if every_record_has_text:
        return hashes
    has_text = [text is not None for text in columns[0]]
    return np.where(has_text, hashes, _hash_stored_columns(recipe, records, seed, may_guess=may_guess))


def _hash_stored_columns(recipe: Recipe, records: Records, seed: int, *, may_guess: bool) -> Array:
    if may_guess and (guessed := guessed_text_columns(recipe)):
        return content_hashes([records.columns[name] for name in guessed], seed, may_hold_messages=True)
    text_column = match_name(recipe.read.text_column, recipe.kept_names)
    names = [text_column] if text_column else recipe.kept_names
    return content_hashes([records.columns[name] for name in names], seed, may_hold_messages=False)


def is_for_validation(recipe: Recipe, records: Records) -> Array:
    """Return whether --validation-fraction takes each of these training records."""
    if records.for_validation is not None:  # It was settled before the records were cut into passages.
        return records.for_validation
    # A copy that differs only in a column such as its id must not end up in the other split. So if no option says
    # which columns hold the texts, well-known names do.
    hashes = record_hashes(recipe, records, seed=validation_draw(recipe).seed, may_guess=True)
    is_taken: Array = hashes < np.uint64(int(recipe.read.validation_fraction * 2**64))
    return is_taken
