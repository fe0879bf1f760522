"""The files that one attempt at a shard writes, under an id of its own."""

import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.dedup.matchers import Scanner
from shardmill.errors import StorageError
from shardmill.format import paths
from shardmill.format.arrays import Array
from shardmill.format.funnel import Dropped
from shardmill.format.index import store
from shardmill.format.origins import LINE_IN_RANGE, OriginsWriter, Within
from shardmill.format.receipt import DataFile, Reject, Scan, StoredFile
from shardmill.format.sidecar import SidecarWriter
from shardmill.format.writer import HashedUpload, SplitWriter
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import OriginFile, Records
from shardmill.storage import Location
from shardmill.tasks.plan.shards import Shard


def remove_files(root: Location, files: list[StoredFile]) -> None:
    with suppress(StorageError):  # gc takes whatever is left
        for file in files:
            (root / file.path).delete()


class AttemptFiles:
    def __init__(self, root: Location, shard: Shard, recipe: Recipe) -> None:
        self.attempt = secrets.token_hex(6)
        self._root, self._key, self._recipe = root, shard.key, recipe
        self._sources = {span.file.url: number for number, span in enumerate(shard.ranges)}
        self._writers: dict[str, SplitWriter] = {}
        self._rows: Counter[str] = Counter()
        self._rejects: HashedUpload | None = None
        self._origins = OriginsWriter(root, paths.origins_path(shard.key, self.attempt))
        self.rejects: StoredFile | None = None
        self.origins: StoredFile | None = None
        self.dropped: StoredFile | None = None
        self.scan: Scan | None = None
        self._scanner: Scanner | None = None

    @property
    def data(self) -> list[DataFile]:
        return [file for split in sorted(self._writers) for file in self._writers[split].files]

    def write(self, rows: pa.RecordBatch, records: Records) -> None:
        if (split := records.split) not in self._writers:
            name = partial(paths.data_path, split, self._key, self.attempt)
            self._writers[split] = SplitWriter(
                self._root, split, name, self._recipe.parquet_encoding, self._recipe.id_columns
            )
        self._writers[split].write(rows)
        self._write_origins(records, self._rows[split] + np.arange(rows.num_rows))
        self._rows[split] += rows.num_rows

    def reject(self, reject: Reject) -> None:
        self._rejects = self._rejects or HashedUpload(self._root, paths.rejects_path(self._key, self.attempt))
        self._rejects.write(msgspec.json.encode(reject) + b"\n")

    def scanner(self) -> Scanner:
        """Its origins have no split, and their rows are the documents' numbers."""
        self._scanner = Scanner(
            SidecarWriter(self._root, paths.curation_path(f"{self._key}-{self.attempt}", "scan")),
            lambda records, numbers: self._write_origins(replace(records, split=""), numbers),
            near=self._recipe.curate.dedup == "near",
        )
        return self._scanner

    def commit(self, examples: list[Dropped]) -> None:
        if self._scanner:
            self.scan = self._scanner.commit()
        elif examples:
            data = msgspec.json.Encoder().encode_lines(examples)
            self.dropped = store(self._root, paths.curation_path(f"{self._key}-{self.attempt}", "jsonl"), data)
        for writer in self._writers.values():
            writer.commit()
        self.rejects = self._rejects.commit() if self._rejects else None
        self.origins = self._origins.commit()

    def discard(self) -> None:
        for writer in self._writers.values():
            writer.discard()
        if self._rejects:
            self._rejects.discard()
        self._origins.discard()
        if self._scanner:
            self._scanner.discard()
        others = [self.rejects, self.origins, self.dropped, self.scan.file if self.scan else None]
        remove_files(self._root, [*self.data, *filter(None, others)])

    def _write_origins(self, records: Records, rows: Array) -> None:
        files = records.origins.files
        edges = np.concatenate([[0], np.flatnonzero(files[1:] != files[:-1]) + 1, [len(files)]])
        described = {file: self._describe(file) for file in set(files[edges[:-1]])}
        rows = rows if records.row_edges is None else np.repeat(rows, np.diff(records.row_edges))
        runs = [described[file] for file in files[edges[:-1]]]
        self._origins.write(records.split, rows, runs, np.diff(edges), records.origins.numbers)

    def _describe(self, file: OriginFile) -> Within:
        url = file.url
        while url and url not in self._sources:  # an archive's members are named as if it were a folder
            url = url.rpartition("/")[0]
        member = file.url.removeprefix(url).encode(errors="backslashreplace").decode()
        return Within(self._sources[url], member, file.unit.replace("byte", LINE_IN_RANGE))
