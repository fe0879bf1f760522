"""Revisions: how a fix to a wrong result reaches the shards that were built before it.

Each receipt carries the revision of the code that made it. A shard whose receipt is older than a fix is built again.
If it comes out the same, its old files stay, so an upgrade alone publishes no version.

Raise `REVISION` with every fix that changes what a shard may hold. If the fix can change only some shards, add a
function to `_SCOPES` that says which. The others are then not even read.
"""

from collections.abc import Callable

from shardmill.format.receipt import Receipt
from shardmill.format.splits import TRAIN, is_training
from shardmill.pipeline.identify import guessed_text_columns, identifying_inputs
from shardmill.pipeline.recipe import Recipe
from shardmill.tasks.plan.shards import Shard

REVISION = 3


def _depends_on_split_role_or_identity(shard: Shard, recipe: Recipe) -> bool:
    """Revision 3 gave every training split the role of `train`, and identified records by their shape."""
    options = recipe.read
    is_other_training_split = shard.split != TRAIN and is_training(shard.split)
    uses_roles = options.validation_fraction or recipe.encode.max_tokens or recipe.curate.dedup != "none"
    if uses_roles and (is_other_training_split or shard.may_hold_splits):
        return True
    uses_identity = options.validation_fraction or options.sample
    is_identified_anew = recipe.shape.is_chat or (
        recipe.encode.no_tokenize and (identifying_inputs(recipe) or guessed_text_columns(recipe))
    )
    return bool(uses_identity and is_identified_anew)


_SCOPES: dict[int, Callable[[Shard, Recipe], bool]] = {3: _depends_on_split_role_or_identity}


def is_current(receipt: Receipt, shard: Shard, recipe: Recipe) -> bool:
    """Return whether no fix that came after this receipt can change its shard."""
    for revision in range(receipt.revision + 1, REVISION + 1):
        if revision not in _SCOPES or _SCOPES[revision](shard, recipe):
            return False
    return True
