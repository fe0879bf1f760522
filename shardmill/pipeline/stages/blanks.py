"""Skip records whose text is null, empty or only white space."""

import numpy as np
import pyarrow.compute as pc

from shardmill.format.arrays import Array, offsets, to_numpy
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.records.batch import Values


class Blanks(Stage):
    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        for records in batches:
            blanks = [self._is_blank(records.inputs[column.name]) for column in self.recipe.text_columns]
            yield account.skip(records, np.logical_and.reduce(blanks)) if blanks else records

    def _is_blank(self, values: Values) -> Array:
        if isinstance(values, list):
            return np.array([value in (None, "", []) for value in values])
        empty: Array = (np.diff(offsets(values)) == 0) | to_numpy(values.is_null())
        return empty if self.recipe.read.keep_blank else empty | to_numpy(pc.utf8_is_space(values))
