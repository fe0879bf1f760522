"""Turn the files that records were read from into the form in which a shard stores them."""

from dataclasses import replace

import numpy as np

from shardmill.format.arrays import Array
from shardmill.format.origins import LINE_IN_RANGE, Within
from shardmill.records.batch import OriginFile
from shardmill.tasks.plan.shards import Shard


class OriginNames:
    """A shard names a file by its number among the shard's sources, so that the sources can be moved."""

    def __init__(self, shard: Shard) -> None:
        self._source_numbers = {span.file.url: number for number, span in enumerate(shard.ranges)}

    def runs(self, files: Array) -> tuple[list[Within], Array]:
        """Return the file of each run of records that share one, and the length of each run."""
        run_starts = np.concatenate([[0], np.flatnonzero(files[1:] != files[:-1]) + 1])
        described = {file: self.describe(file) for file in set(files[run_starts])}
        return [described[file] for file in files[run_starts]], np.diff(run_starts, append=len(files))

    def describe(self, file: OriginFile) -> Within:
        # An archive's members are named as if it were a folder.
        source = file.url
        while source and source not in self._source_numbers:
            source = source.rpartition("/")[0]
        member = file.url.removeprefix(source).encode(errors="backslashreplace").decode()
        # Where a file's positions count bytes, the numbers that are stored count the lines of the range.
        if file.unit == "byte":
            file = replace(file, unit=LINE_IN_RANGE)
        return Within(self._source_numbers[source], member, file.described_unit)
