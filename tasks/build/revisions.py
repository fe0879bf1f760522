"""Revisions: how a fix to a wrong result reaches the shards that were built before it.

Each receipt carries the revision of the code that made it. A shard whose receipt is older than a fix is built again.
If it comes out the same, its old files stay, so an upgrade alone publishes no version.

Raise `REVISION` with every fix that changes what a shard may hold. If the fix can change only some shards, add a
function to `_FIXES` that says which. The others are then not even read.
"""

from collections.abc import Callable

from shardmill.format.receipt import Receipt
from shardmill.format.splits import TRAIN, is_training
from shardmill.options.curate import is_curated
from shardmill.options.shape import ShapeKind
from shardmill.pipeline.identify import guessed_text_columns, identifying_inputs
from shardmill.pipeline.recipe import Recipe
from shardmill.sources.file_paths import PATH
from shardmill.sources.files import ARCHIVES, stem_and_suffix
from shardmill.tasks.build.json_sources import JsonSources
from shardmill.tasks.plan.shards import Shard

REVISION = 4


def _has_other_roles(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 3, only the split `train` was treated as training data, and never an archive's members."""
    uses_roles = recipe.read.validation_fraction or recipe.encode.max_tokens or recipe.curate.dedup != "none"
    is_other_training_split = shard.split != TRAIN and is_training(shard.split)
    return bool(uses_roles) and (is_other_training_split or shard.may_hold_splits)


def _has_other_identities(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 3, a record's identity depended on how its messages were stored, and on --no-tokenize."""
    if not recipe.read.validation_fraction and not recipe.read.sample:
        return False
    if recipe.shape.is_chat:
        return True
    return recipe.encode.no_tokenize and bool(identifying_inputs(recipe) or guessed_text_columns(recipe))


def _may_transform_json_table(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 3, a transform got a whole JSON table as one record."""
    return recipe.transform is not None and recipe.read.format == "auto" and _has_suffix(shard, "json", *ARCHIVES)


def _may_repeat_members_name(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 4, only the last of an archive's members of one name was read, and no splits were noted."""
    return _has_suffix(shard, *ARCHIVES)


def _may_have_rejects_past_limit(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 4, bad records that were read past --max-tokens counted as rejects."""
    return receipt.is_cut_short and receipt.rejects is not None


def _may_have_crawler_notes(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 4, a crawler's notes were pages, some responses were lost, and an ARC file was prose."""
    may_take_bodies = recipe.transform is not None or recipe.encode.no_tokenize
    is_named_a_crawl = _has_suffix(shard, "warc", "arc") or recipe.read.format == "warc"
    return is_named_a_crawl or (may_take_bodies and _has_suffix(shard, ""))


def _may_be_read_as_other_than_text(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 4, a repository's file that looked like a table was read as one, and a private key was kept."""
    return any(span.file.in_repository for span in shard.ranges)


def _may_read_turns_otherwise(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 4, most switches on turns were passed over, and so were documents and some forms of content."""
    return recipe.shape.is_chat and (recipe.encodes_text or is_curated(recipe.curate))


def _may_have_nothing_to_train(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 4, preferences with equal sides were stored, and so were pieces with no token to train on."""
    if recipe.tokenized:
        return recipe.has_mask
    has_masked_pieces = recipe.has_mask and receipt.counts.divided > 0
    return has_masked_pieces or (recipe.encodes_text and recipe.shape.kind is ShapeKind.PREFERENCE)


def _may_have_null_paths(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 4, --keep path:TYPE stored nulls for a JSON file that has no such column."""
    has_typed_path = any(column.name == PATH and column.declared for column in recipe.kept)
    return has_typed_path and _has_suffix(shard, "json", "jsonl", "ndjson")


def _may_have_dropped_good_documents(shard: Shard, recipe: Recipe, receipt: Receipt) -> bool:
    """Before revision 4, one shared band made a near-duplicate, and the filters took a CR for part of its line."""
    return recipe.curate.dedup == "near" or bool(recipe.curate.filter)


def _has_suffix(shard: Shard, *suffixes: str) -> bool:
    return any(stem_and_suffix(span.file.name)[1] in suffixes for span in shard.ranges)


_FIXES: dict[int, list[Callable[[Shard, Recipe, Receipt], bool]]] = {
    3: [_has_other_roles, _has_other_identities, _may_transform_json_table],
    4: [
        _may_repeat_members_name,
        _may_have_rejects_past_limit,
        _may_have_crawler_notes,
        _may_have_null_paths,
        _may_be_read_as_other_than_text,
        _may_read_turns_otherwise,
        _may_have_nothing_to_train,
        _may_have_dropped_good_documents,
    ],
}
"""For each fix of a revision, whether it can change a shard. A revision that isn't listed can change any."""

_PARSES_JSON = 4
"""The first revision that parses the columns of the JSON type in Parquet and Arrow files."""


def is_current(receipt: Receipt, shard: Shard, recipe: Recipe, json_sources: JsonSources) -> bool:
    """Return whether no fix that came after this receipt can change its shard."""
    for revision in range(receipt.revision + 1, REVISION + 1):
        if revision not in _FIXES or any(can_change(shard, recipe, receipt) for can_change in _FIXES[revision]):
            return False
    # Only the files themselves can tell whether this last fix concerns them.
    return not (receipt.revision < _PARSES_JSON <= REVISION and json_sources.are_in(shard))
