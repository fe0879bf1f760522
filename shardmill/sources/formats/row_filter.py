"""The `filters` of a Hub dataset's card, which say that only some rows of its Parquet files are records."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.text import inert
from shardmill.errors import ColumnError
from shardmill.format.arrays import Array, from_numpy, one_array, to_numpy
from shardmill.sources.settings import Filters

_ROW_NUMBERS = "shardmill row"


def parse_filters(written: Any) -> Filters | None:
    """Return a list of conditions, or a list of such lists, as `Filters`, or None if it is neither."""
    try:
        pq.filters_to_expression(written)
        groups = [written] if isinstance(written[0][0], str) else written
        filters = tuple(tuple(_frozen(*condition) for condition in group) for group in groups)
        hash(filters)
    except (ValueError, TypeError, LookupError, OverflowError, pa.ArrowException):
        return None
    return filters


def _frozen(column: str, operator: str, value: Any) -> tuple[str, str, object]:
    return column, operator, tuple(value) if isinstance(value, list) else value


class RowFilter:
    """Finds the rows of a file that meet some filters.

    Attributes:
        columns: The columns that it needs in each batch.
    """

    def __init__(self, url: str, filters: Filters) -> None:
        self._url = url
        self._expression = pq.filters_to_expression([list(group) for group in filters])
        self.columns = sorted({column for group in filters for column, _, _ in group})

    def rows(self, batch: pa.RecordBatch) -> Array:
        """Return the numbers of the batch's rows that are records."""
        try:
            table = pa.table(batch.select(self.columns))
            numbered = table.append_column(_ROW_NUMBERS, from_numpy(np.arange(batch.num_rows)))
            return np.sort(to_numpy(one_array(numbered.filter(self._expression)[_ROW_NUMBERS])))
        except (KeyError, pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            cause = inert(str(error).partition("\n")[0], 200)
            remedy = "Mend the card, or name the files with a glob."
            raise ColumnError(
                {self._url: f"doesn't suit the filters in its dataset's card: {cause}. {remedy}"}
            ) from None
