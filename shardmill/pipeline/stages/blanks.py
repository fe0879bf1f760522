"""Skip the records whose texts are all null, empty or only white space."""

import numpy as np
import pyarrow.compute as pc

from shardmill.format.arrays import Array, offsets, to_numpy
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import Values


class Blanks(StreamingStage):
    def applies(self) -> bool:
        return self.recipe.encodes_text

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        names = [column.name for column in self.recipe.text_columns.values()]
        for records in batches:
            blanks_by_column = [self._is_blank(records.inputs[name]) for name in names]
            yield account.skip(records, np.logical_and.reduce(blanks_by_column))

    def _is_blank(self, values: Values) -> Array:
        if isinstance(values, list):  # conversations
            return np.array([value in (None, "", []) for value in values])
        is_blank: Array = (np.diff(offsets(values)) == 0) | to_numpy(values.is_null())
        if not self.recipe.read.keep_blank:
            is_blank |= to_numpy(pc.utf8_is_space(values))
        return is_blank
