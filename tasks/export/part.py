"""Write one export part: copy the tokens of some of a split's row groups, in stored order or shuffled."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.common.threads import map_ahead
from shardmill.errors import DatasetError
from shardmill.export.format import SideFile, TokenFormat
from shardmill.format.arrays import Array, offsets, running_total, to_numpy
from shardmill.format.columns import DOC_LENGTHS, INPUT_IDS
from shardmill.format.token_parquet import TokenColumn
from shardmill.options.budget import Budget
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.io.groups import GroupReader
from shardmill.storage import Entry, Location
from shardmill.storage.upload import Upload, open_upload
from shardmill.tasks.export.shuffled import ShuffledOrder, ShuffledWindow
from shardmill.tasks.run.task import OnProgress, Outcome

# These many row groups are read ahead of the one that is being written.
_LOCAL_READ_AHEAD = 1
_REMOTE_READ_AHEAD = 8
_TOKENS_AT_ONCE = 1 << 18  # Shuffled rows are written in blocks of about this size.


class _Rows(NamedTuple):
    """Some rows, end to end. A packed row has several documents, and any other has one."""

    ids: Array
    id_edges: Array  # Where each row starts in `ids`, and then where the last one ends.
    document_lengths: Array
    document_edges: Array  # The same, in `document_lengths`.


class _Block(NamedTuple):
    ids: bytes
    document_lengths: bytes  # as int32


@dataclass(frozen=True, kw_only=True)
class ExportPart:
    """One unit of an export. It is sent to a worker, which calls it to write its files.

    In stored order, it is all that its `catalog` lists. Shuffled, it is some `windows` of that catalog.
    """

    key: str  # The path of its files within the output, without a suffix.
    catalog: Catalog
    format: TokenFormat
    output: Location
    seed: int | None = None
    windows: tuple[ShuffledWindow, ...] = ()

    @property
    def label(self) -> str:
        """The path of the file of ids."""
        return self.key + self.format.suffix

    @property
    def tokens(self) -> int:
        if self.seed is None:
            return int(self.catalog.tokens.sum())
        return sum(int(self.catalog.tokens[window.groups].sum()) for window in self.windows)

    @property
    def size(self) -> int:
        """The bytes in the file of ids."""
        return self.tokens * self.format.dtype.itemsize

    @property
    def paths(self) -> list[str]:
        """The paths of all its files."""
        return [*(self.key + suffix for suffix in self.format.side_suffixes), self.label]

    @property
    def held_memory(self) -> int:
        """The bytes of the rows that are shuffled together."""
        return max((window.memory(self.catalog) for window in self.windows), default=0)

    def is_whole(self, present: dict[str, Entry]) -> bool:
        """Return whether all of its files are among the output's, each to its end."""
        if not all(path in present for path in self.paths):
            return False
        for suffix in self.format.side_suffixes:
            path = self.key + suffix
            if not self.format.is_whole(
                suffix, SideFile(present[path].size, (self.output / path).read_range), self.tokens
            ):
                return False
        return present[self.label].size == self.size

    def __call__(self, budget: Budget, on_progress: OnProgress) -> Outcome[None]:
        # The file of ids is removed first and committed last, so that it shows that the other files are whole.
        (self.output / self.label).delete()
        with ExitStack() as on_failure:

            def start_upload(suffix: str) -> Upload:
                upload = open_upload(self.output / (self.key + suffix), self.size, replace=True)
                on_failure.callback(upload.discard)
                return upload

            ids_file = start_upload(self.format.suffix)
            lengths = self._write_ids(ids_file, on_progress)
            for suffix in self.format.side_suffixes:
                side_file = start_upload(suffix)
                for data in self.format.side_file(suffix, lengths):
                    side_file.write(data)
                side_file.commit()
            ids_file.commit()
            on_failure.pop_all()
        return Outcome(None, self.tokens)

    def _write_ids(self, upload: Upload, on_progress: OnProgress) -> Array:
        """Return the documents' lengths, or none if there are no side files."""
        lengths = bytearray()
        size = 0
        for block in self._stored_blocks() if self.seed is None else self._shuffled_blocks(self.seed):
            upload.write(block.ids)
            if self.format.side_suffixes:
                lengths += block.document_lengths
            size += len(block.ids)
            on_progress(size, size // self.format.dtype.itemsize)
        return np.frombuffer(lengths, np.int32)

    def _stored_blocks(self) -> Iterator[_Block]:
        for rows in self._read(range(len(self.catalog.rows))):
            yield _Block(rows.ids.tobytes(), rows.document_lengths.tobytes())

    def _shuffled_blocks(self, seed: int) -> Iterator[_Block]:
        order = ShuffledOrder(self.catalog, seed)
        for window in self.windows:
            # A generator of its own lets go of one window before the next is read.
            yield from _in_new_order(list(self._read(window.groups.tolist())), *order.rows(window, self.catalog))

    def _read(self, groups: Iterable[int]) -> Iterator[_Rows]:
        read_ahead = _LOCAL_READ_AHEAD if self.catalog.root.is_local else _REMOTE_READ_AHEAD
        return map_ahead(partial(self._read_group, GroupReader(self.catalog)), groups, read_ahead)

    def _read_group(self, reader: GroupReader, group: int) -> _Rows:
        catalog = self.catalog
        arrays = reader.read_for_stream(group, [INPUT_IDS, DOC_LENGTHS] if catalog.pack else [INPUT_IDS])
        ids, id_edges = _flatten(arrays[INPUT_IDS])
        if len(ids) != catalog.tokens[group]:
            raise DatasetError(f"{catalog.location_of(group)} differs from the index. Run verify.")
        if catalog.pack:
            lengths, document_edges = _flatten(arrays[DOC_LENGTHS])
        else:
            lengths, document_edges = np.diff(id_edges), np.arange(len(id_edges))
        return _Rows(ids.astype(self.format.dtype, copy=False), id_edges, lengths.astype(np.int32), document_edges)


def _in_new_order(groups: list[_Rows], places: Array, rows: Array) -> Iterator[_Block]:
    """Yield row `rows[n]` of the group `places[n]`, for each n."""
    ids: list[Array] = []
    lengths: list[Array] = []
    tokens = 0
    for place, row in zip(places.data, rows.data, strict=True):
        group = groups[place]
        ids.append(group.ids[group.id_edges[row] : group.id_edges[row + 1]])
        lengths.append(group.document_lengths[group.document_edges[row] : group.document_edges[row + 1]])
        tokens += len(ids[-1])
        if tokens >= _TOKENS_AT_ONCE:
            yield _Block(b"".join(ids), b"".join(lengths))  # type: ignore[arg-type]
            ids, lengths, tokens = [], [], 0
    yield _Block(b"".join(ids), b"".join(lengths))  # type: ignore[arg-type]


def _flatten(column: pa.Array | TokenColumn) -> tuple[Array, Array]:
    """Return the values of a list column end to end, and the edges of its rows among them."""
    if isinstance(column, TokenColumn):
        return column.values, column.edges()
    return to_numpy(column.flatten()), running_total(np.diff(offsets(column)))
