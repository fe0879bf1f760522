"""Scan shards: run their stages as far as deduplication, and store each document's keys in place of its row.

The keys are the hashes by which duplicates are found. They go into a file for each shard, its *sidecar*.
"""

from dataclasses import replace

from shardmill.dedup.matchers import Scanner
from shardmill.format.arrays import Array
from shardmill.format.origins import SCANNED_SPLIT
from shardmill.format.paths import curation_path
from shardmill.format.sidecar import SidecarWriter
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.run import run_scan
from shardmill.pipeline.stage import Context
from shardmill.records.batch import Records
from shardmill.storage import Location
from shardmill.tasks.build.attempt import AttemptFiles
from shardmill.tasks.build.shard import ShardWork
from shardmill.tasks.build.steps import BuildShards
from shardmill.tasks.plan.shards import Shard


class ScanFiles(AttemptFiles):
    """The files of one attempt at a scan: its sidecar, its rejects, and the origins of its documents."""

    def __init__(self, root: Location, shard: Shard, recipe: Recipe) -> None:
        super().__init__(root, shard, recipe)
        self._sidecar = SidecarWriter(root, curation_path(f"{shard.key}-{self.attempt}", "scan"))
        self.scanner = Scanner(self._sidecar, self._write_scanned_origins, near=recipe.curate.dedup == "near")

    def commit(self) -> None:
        self.scan = self.scanner.commit()
        super().commit()

    def discard(self) -> None:
        self._sidecar.discard()
        super().discard()

    def _write_scanned_origins(self, records: Records, numbers: Array) -> None:
        self.write_origins(SCANNED_SPLIT, numbers, records.origins)


class ScanShard(ShardWork[ScanFiles]):
    """What a worker is sent to scan one shard."""

    def open_files(self) -> ScanFiles:
        return ScanFiles(self.root, self.shard, self.recipe)

    def run(self, files: ScanFiles, context: Context) -> None:
        run_scan(self.recipe, replace(context, matcher=files.scanner))


class ScanShards(BuildShards):
    """The step that scans every shard.

    Each is read to its end, even with --max-tokens, since a held-out document anywhere wins over its training copy.
    """

    name = "scan-shard"
    progress_name = "Source bytes scanned for duplicates"
    is_main_step = False
    verb = "scan for duplicates"
    work_class = ScanShard
