"""Write one export part: copy the tokens of some of a split's Parquet files, a row group at a time."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardmill.common.threads import map_ahead
from shardmill.errors import DatasetError
from shardmill.export.format import ExportFormat
from shardmill.format.arrays import Array, offsets, to_numpy
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.token_parquet import TokenColumn
from shardmill.options.budget import Budget
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.io.groups import GroupReader
from shardmill.storage import Location
from shardmill.storage.upload import Upload, open_upload
from shardmill.tasks.run.task import OnProgress, Outcome

# These many row groups are read ahead of the one that is being written.
_LOCAL_READ_AHEAD = 1
_REMOTE_READ_AHEAD = 8


@dataclass(frozen=True)
class ExportPart:
    """One unit of an export. It is sent to a worker, which calls it to write its files."""

    key: str  # The path of its files within the output, without a suffix.
    catalog: Catalog  # It lists only the Parquet files of this export part.
    format: ExportFormat
    output: Location

    @property
    def label(self) -> str:
        """The path of the file of ids."""
        return self.key + self.format.ids_suffix

    @property
    def tokens(self) -> int:
        return int(self.catalog.tokens.sum())

    @property
    def size(self) -> int:
        """The bytes in the file of ids."""
        return self.tokens * self.format.dtype.itemsize

    @property
    def paths(self) -> list[str]:
        """The paths of all its files."""
        suffixes = [*self.format.side_suffixes, *self._suffixes_by_column().values()]
        return [self.key + suffix for suffix in suffixes]

    def __call__(self, budget: Budget, on_progress: OnProgress) -> Outcome[None]:
        # The file of ids is removed first and committed last, so that it shows that the other files are whole.
        (self.output / self.label).delete()
        with ExitStack() as on_failure:

            def start_upload(suffix: str) -> Upload:
                upload = open_upload(self.output / (self.key + suffix), self.size, replace=True)
                on_failure.callback(upload.discard)
                return upload

            uploads = {column: start_upload(suffix) for column, suffix in self._suffixes_by_column().items()}
            lengths = self._copy_columns(uploads, on_progress)
            for suffix in self.format.side_suffixes:
                side_file = start_upload(suffix)
                for data in self.format.side_file(suffix, lengths):
                    side_file.write(data)
                side_file.commit()
            for upload in uploads.values():
                upload.commit()
            on_failure.pop_all()
        return Outcome(None, self.tokens)

    def _suffixes_by_column(self) -> dict[str, str]:
        """Return the suffix of the file that each column is copied to, with the ids last."""
        suffixes = {}
        if self.format.mask_suffix and LOSS_MASK in self.catalog.columns:
            suffixes[LOSS_MASK] = self.format.mask_suffix
        suffixes[INPUT_IDS] = self.format.ids_suffix
        return suffixes

    def _copy_columns(self, uploads: Mapping[str, Upload], on_progress: OnProgress) -> Array:
        """Write each column to its upload. Return the documents' lengths, or none if there are no side files."""
        catalog = self.catalog
        dtypes = {INPUT_IDS: self.format.dtype, LOSS_MASK: np.dtype(np.uint8)}
        columns = list(uploads)
        if catalog.pack:
            columns.append(DOC_LENGTHS)
        read_group = partial(GroupReader(catalog).read_for_stream, columns=columns)
        read_ahead = _LOCAL_READ_AHEAD if catalog.root.is_local else _REMOTE_READ_AHEAD

        lengths = bytearray()
        tokens = 0
        for group, arrays in enumerate(map_ahead(read_group, range(len(catalog.rows)), read_ahead)):
            for column, upload in uploads.items():
                values = _flat_values(arrays[column])
                if len(values) != catalog.tokens[group]:
                    raise DatasetError(f"{catalog.locate(group)[0].location} differs from the index. Run verify.")
                upload.write(values.astype(dtypes[column], copy=False).tobytes())
            if self.format.side_suffixes:
                lengths += self._document_lengths(arrays).astype(np.int32).tobytes()
            tokens += int(catalog.tokens[group])
            on_progress(tokens * self.format.dtype.itemsize, tokens)
        return np.frombuffer(lengths, np.int32)

    def _document_lengths(self, arrays: Mapping[str, pa.Array | TokenColumn]) -> Array:
        if self.catalog.pack:
            return _flat_values(arrays[DOC_LENGTHS])
        return np.diff(_row_edges(arrays[INPUT_IDS]))


def _flat_values(column: pa.Array | TokenColumn) -> Array:
    return column.values if isinstance(column, TokenColumn) else to_numpy(column.flatten())


def _row_edges(column: pa.Array | TokenColumn) -> Array:
    return column.edges() if isinstance(column, TokenColumn) else offsets(column)
