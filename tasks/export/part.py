"""Write one part of an export: some of a split's Parquet files, a row group at a time."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardmill.common.threads import map_ahead
from shardmill.errors import DatasetError
from shardmill.export.format import ExportFormat
from shardmill.format.arrays import Array, offsets, to_numpy
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS, LOSS_MASK
from shardmill.format.token_parquet import TokenColumn
from shardmill.options.budget import Budget
from shardmill.reader.catalog import Catalog
from shardmill.reader.groups import GroupReader
from shardmill.storage import Location
from shardmill.storage.upload import Upload, open_upload
from shardmill.tasks.run.executor import OnProgress, Outcome


@dataclass(frozen=True)
class ExportPart:
    key: str  # its path, without a suffix
    catalog: Catalog
    format: ExportFormat
    output: Location

    @property
    def label(self) -> str:
        return self.key + self.format.ids_suffix

    @property
    def tokens(self) -> int:
        return int(self.catalog.tokens.sum())

    @property
    def size(self) -> int:
        return self.tokens * self.format.dtype.itemsize

    @property
    def paths(self) -> list[str]:
        return [self.key + suffix for suffix in (*self.format.side_suffixes, *self._streamed.values())]

    @property
    def _streamed(self) -> dict[str, str]:
        """The suffix for each column. The ids come last, and are named last, so they show that the part is whole."""
        mask = self.format.mask_suffix if LOSS_MASK in self.catalog.columns else None
        return ({LOSS_MASK: mask} if mask else {}) | {INPUT_IDS: self.format.ids_suffix}

    def __call__(self, _: Budget, on_progress: OnProgress) -> Outcome[None]:
        (self.output / self.label).delete()
        with ExitStack() as unfinished:

            def start(suffix: str) -> Upload:
                upload = open_upload(self.output / (self.key + suffix), self.size, replace=True)
                unfinished.callback(upload.discard)
                return upload

            uploads = {column: start(suffix) for column, suffix in self._streamed.items()}
            lengths = self._copy(uploads, on_progress)
            for suffix in self.format.side_suffixes:
                side = start(suffix)
                for data in self.format.side_file(suffix, lengths):
                    side.write(data)
                side.commit()
            for upload in uploads.values():
                upload.commit()
            unfinished.pop_all()
        return Outcome(None, self.tokens)

    def _copy(self, uploads: Mapping[str, Upload], on_progress: OnProgress) -> Array:
        """Returns the documents' lengths, if the format has a use for them."""
        catalog, dtypes = self.catalog, {INPUT_IDS: self.format.dtype, LOSS_MASK: np.dtype(np.uint8)}
        read = partial(GroupReader(catalog).read_for_stream, columns=[*uploads, *[DOC_LENGTHS] * bool(catalog.pack)])
        lengths, tokens = bytearray(), 0
        for group, arrays in enumerate(map_ahead(read, range(len(catalog.rows)), 1 if catalog.root.is_local else 8)):
            for column, upload in uploads.items():
                if len(values := _values(arrays[column])) != catalog.tokens[group]:
                    raise DatasetError(f"{catalog.locate(group)[0].location} differs from the index. Run verify.")
                upload.write(values.astype(dtypes[column], copy=False).tobytes())
            if self.format.side_suffixes:
                sizes = _values(arrays[DOC_LENGTHS]) if catalog.pack else np.diff(_edges(arrays[INPUT_IDS]))
                lengths += sizes.astype(np.int32).tobytes()
            tokens += int(catalog.tokens[group])
            on_progress(tokens * self.format.dtype.itemsize, tokens)
        return np.frombuffer(lengths, np.int32)


def _values(column: Any) -> Array:
    return column.values if isinstance(column, TokenColumn) else to_numpy(column.flatten())


def _edges(column: Any) -> Array:
    return column.edges() if isinstance(column, TokenColumn) else offsets(column)
