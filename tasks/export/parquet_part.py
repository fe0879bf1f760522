"""Write one of a dataset's files again, in the Parquet that every reader knows."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.common.threads import map_ahead
from shardmill.export.parquet import Parquet
from shardmill.format.writer import HashedUpload, parquet_options
from shardmill.options.budget import Budget
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.io.groups import GroupReader
from shardmill.storage import Entry, Location
from shardmill.tasks.run.task import OnProgress, Outcome

_READ_AHEAD = 2  # row groups
_FEATURES_KEY = b"huggingface"


@dataclass(frozen=True, kw_only=True)
class ParquetPart:
    """One unit of `--to parquet`. It is sent to a worker, which calls it to write its file."""

    key: str  # The path of its file within the output, without a suffix.
    catalog: Catalog
    columns: list[str]
    output: Location
    held_memory = 0

    @property
    def label(self) -> str:
        return self.key + Parquet.suffix

    @property
    def paths(self) -> list[str]:
        return [self.label]

    @property
    def tokens(self) -> int:
        return int(self.catalog.tokens.sum())

    @property
    def size(self) -> int:
        """The bytes of its values. How many the file will have is not known beforehand."""
        return int(self.catalog.sizes.sum())

    def is_whole(self, present: dict[str, Entry]) -> bool:
        """Return whether its file is among the output's, and ends in a footer with the right rows and columns."""
        if self.label not in present:
            return False
        file = (self.output / self.label).as_file(present[self.label].size)
        with suppress(pa.ArrowException, OSError):
            stored = pq.ParquetFile(file)
            return bool(
                stored.metadata.num_rows == self.catalog.rows.sum() and stored.schema_arrow.names == self.columns
            )
        return False

    def __call__(self, budget: Budget, on_progress: OnProgress) -> Outcome[None]:
        reader = GroupReader(self.catalog)
        stored = reader.schema()
        features = {key: value for key, value in (stored.metadata or {}).items() if key == _FEATURES_KEY}
        schema = pa.schema([stored.field(name) for name in self.columns], features or None)
        groups = map_ahead(partial(reader.read, columns=self.columns), range(len(self.catalog.rows)), _READ_AHEAD)
        (self.output / self.label).delete()
        upload = HashedUpload(self.output, self.label)
        with ExitStack() as on_failure:
            on_failure.callback(upload.discard)
            with pq.ParquetWriter(upload, schema, **parquet_options(schema, "plain")) as writer:
                for done, arrays in enumerate(groups, start=1):
                    writer.write_batch(pa.record_batch(list(arrays.values()), schema=schema))
                    on_progress(int(self.catalog.sizes[:done].sum()), int(self.catalog.tokens[:done].sum()))
            upload.commit()
            on_failure.pop_all()
        return Outcome(None, self.tokens)
