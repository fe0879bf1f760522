"""Skip the records whose texts are all null, empty or only white space."""

import numpy as np
import pyarrow.compute as pc

from shardmill.format.arrays import Array, offsets, to_numpy
from shardmill.options.shape import ShapeKind
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import Values

_NO_TURNS: tuple[object, ...] = (None, "", [])
_NO_MESSAGES = (*_NO_TURNS, "[]")  # A CSV cell spells its list as JSON. As a prompt, that would be a text.


class Blanks(StreamingStage):
    """The stage that skips records with nothing to tokenize. They are counted, and are not rejects."""

    def applies(self) -> bool:
        return self.recipe.encodes_text

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        names = [column.name for column in self.recipe.text_columns.values()]
        for records in batches:
            blanks_by_column = [self._is_blank(records.inputs[name]) for name in names]
            yield account.skip(records, np.logical_and.reduce(blanks_by_column))

    def _is_blank(self, values: Values) -> Array:
        if isinstance(values, list):  # conversations
            blanks = _NO_MESSAGES if self.recipe.shape.kind is ShapeKind.CHAT else _NO_TURNS
            return np.array([value in blanks for value in values])
        is_blank: Array = (np.diff(offsets(values)) == 0) | to_numpy(values.is_null())
        if not self.recipe.read.keep_blank:
            is_blank |= to_numpy(pc.utf8_is_space(values))
        return is_blank
