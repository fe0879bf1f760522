"""The files that one attempt at a shard writes. Their names hold a random id, so attempts never share a file."""

import secrets
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa

from shardmill.errors import StorageError
from shardmill.format import paths
from shardmill.format.arrays import Array
from shardmill.format.origins import OriginsWriter
from shardmill.format.receipt import DataFile, Reject, Scan, StoredFile
from shardmill.format.rejects import encode_reject
from shardmill.format.writer import HashedUpload, SplitWriter
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Origins, Records
from shardmill.storage import Location
from shardmill.tasks.build.origin_names import OriginNames
from shardmill.tasks.build.stored_drops import StoredDrops
from shardmill.tasks.plan.shards import Shard


def remove_files(root: Location, files: Iterable[StoredFile]) -> None:
    with suppress(StorageError):  # gc takes whatever is left.
        for file in files:
            (root / file.path).delete()


class AttemptFiles:
    """Streams a shard's rows, rejects, drops and origins to the output. End it with `commit` or `discard`."""

    def __init__(self, root: Location, shard: Shard, recipe: Recipe, example_budget: int = 0) -> None:
        self.attempt = secrets.token_hex(6)
        self._root = root
        self._key = shard.key
        self._recipe = recipe
        self._names = OriginNames(shard)
        self.drops = StoredDrops(root, shard, recipe, attempt=self.attempt, example_budget=example_budget)
        self._writers: dict[str, SplitWriter] = {}  # These two are by split.
        self._rows_written: Counter[str] = Counter()
        self._rejects_upload: HashedUpload | None = None
        self._origins_writer = OriginsWriter(root, paths.origins_path(shard.key, self.attempt))
        # `commit` sets these.
        self.rejects: StoredFile | None = None
        self.origins: StoredFile | None = None
        self.scan: Scan | None = None

    @property
    def data(self) -> list[DataFile]:
        return [file for split in sorted(self._writers) for file in self._writers[split].files]

    def write(self, rows: pa.RecordBatch, records: Records) -> None:
        split = records.split
        if split not in self._writers:
            path_of_file = partial(paths.data_path, split, self._key, self.attempt)
            encoding = self._recipe.parquet_encoding
            self._writers[split] = SplitWriter(self._root, split, path_of_file, encoding, self._recipe.id_columns)
        self._writers[split].write(rows)

        row_of_document = self._rows_written[split] + np.arange(rows.num_rows)
        if records.row_edges is not None:  # A packed row holds several documents.
            row_of_document = np.repeat(row_of_document, np.diff(records.row_edges))
        self.write_origins(split, row_of_document, records.origins)
        self._rows_written[split] += rows.num_rows

    def write_origins(self, split: str, rows: Array, origins: Origins) -> None:
        """Note where some documents were read, and in which row of the split each is stored."""
        self._origins_writer.write(split, rows, *self._names.runs(origins.files), numbers=origins.numbers)

    def reject(self, reject: Reject) -> None:
        if self._rejects_upload is None:
            self._rejects_upload = HashedUpload(self._root, paths.rejects_path(self._key, self.attempt))
        self._rejects_upload.write(encode_reject(reject))

    def commit(self) -> None:
        """Finish every file."""
        self.drops.commit()
        for writer in self._writers.values():
            writer.commit()
        if self._rejects_upload:
            self.rejects = self._rejects_upload.commit()
        self.origins = self._origins_writer.commit()

    def discard(self) -> None:
        """Remove every file, finished or not."""
        for writer in self._writers.values():
            writer.discard()
        if self._rejects_upload:
            self._rejects_upload.discard()
        self._origins_writer.discard()
        self.drops.discard()
        others = [self.rejects, self.origins, *self.drops.files, self.scan.file if self.scan else None]
        remove_files(self._root, [*self.data, *(file for file in others if file)])
