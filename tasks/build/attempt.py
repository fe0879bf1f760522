"""The files that one attempt at a shard writes. Their names hold a random id, so attempts never share a file."""

import secrets
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.errors import StorageError
from shardmill.format import paths
from shardmill.format.arrays import Array
from shardmill.format.funnel import Dropped
from shardmill.format.index import store
from shardmill.format.origins import LINE_IN_RANGE, OriginsWriter, Within
from shardmill.format.receipt import DataFile, Reject, Scan, StoredFile
from shardmill.format.rejects import encode_reject
from shardmill.format.writer import HashedUpload, SplitWriter
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import OriginFile, Origins, Records
from shardmill.storage import Location
from shardmill.tasks.plan.shards import Shard


def remove_files(root: Location, files: Iterable[StoredFile]) -> None:
    with suppress(StorageError):  # gc takes whatever is left.
        for file in files:
            (root / file.path).delete()


class AttemptFiles:
    """Streams a shard's rows, rejects and origins to the output. End it with `commit` or `discard`."""

    def __init__(self, root: Location, shard: Shard, recipe: Recipe) -> None:
        self.attempt = secrets.token_hex(6)
        self._root = root
        self._key = shard.key
        self._recipe = recipe
        self._source_numbers = {span.file.url: number for number, span in enumerate(shard.ranges)}
        self._writers: dict[str, SplitWriter] = {}  # These two are by split.
        self._rows_written: Counter[str] = Counter()
        self._rejects_upload: HashedUpload | None = None
        self._origins_writer = OriginsWriter(root, paths.origins_path(shard.key, self.attempt))
        # `commit` sets these.
        self.rejects: StoredFile | None = None
        self.origins: StoredFile | None = None
        self.dropped: StoredFile | None = None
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
        files = origins.files
        run_starts = np.concatenate([[0], np.flatnonzero(files[1:] != files[:-1]) + 1])
        described = {file: self._describe(file) for file in set(files[run_starts])}
        self._origins_writer.write(
            split,
            rows,
            files=[described[file] for file in files[run_starts]],
            runs=np.diff(run_starts, append=len(files)),
            numbers=origins.numbers,
        )

    def reject(self, reject: Reject) -> None:
        if self._rejects_upload is None:
            self._rejects_upload = HashedUpload(self._root, paths.rejects_path(self._key, self.attempt))
        self._rejects_upload.write(encode_reject(reject))

    def commit(self, examples: list[Dropped]) -> None:
        """Finish every file, and store these examples of what curation dropped."""
        if examples:
            path = paths.curation_path(f"{self._key}-{self.attempt}", "jsonl")
            self.dropped = store(self._root, path, msgspec.json.Encoder().encode_lines(examples))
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
        others = [self.rejects, self.origins, self.dropped, self.scan.file if self.scan else None]
        remove_files(self._root, [*self.data, *(file for file in others if file)])

    def _describe(self, file: OriginFile) -> Within:
        # An archive's members are named as if it were a folder.
        source = file.url
        while source and source not in self._source_numbers:
            source = source.rpartition("/")[0]
        member = file.url.removeprefix(source).encode(errors="backslashreplace").decode()
        # Where a file's positions count bytes, the numbers that are stored count the lines of the range.
        if file.unit == "byte":
            file = replace(file, unit=LINE_IN_RANGE)
        return Within(self._source_numbers[source], member, file.described_unit)
