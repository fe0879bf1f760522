"""One shard's stream of rows: read, transform, encode. Builds, previews and estimates all run this."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from shardmill.encode.encoder import Encoder, borrow_engines, return_engines
from shardmill.errors import ShardmillError, SourceError
from shardmill.format.arrays import offsets
from shardmill.format.layout import INPUT_IDS
from shardmill.format.receipt import Counts, Reject
from shardmill.sources.content import Content
from shardmill.sources.even_batches import even_batches
from shardmill.sources.read import Piece, read_piece
from shardmill.sources.records import Batches, Records
from shardmill.sources.transform import pick_columns
from shardmill.tasks.recipe import Recipe
from shardmill.tasks.rows import RowMaker, Rows
from shardmill.threads import map_ahead

T = TypeVar("T")


@contextmanager
def open_encoder(
    recipe: Recipe, read_definition: Callable[[], bytes], memory: int, *, fast: bool = True, shrink: int = 1
) -> Iterator[Encoder | None]:
    if recipe.encoding is None:
        yield None
        return
    engines = borrow_engines(recipe.encoding, read_definition)
    try:
        yield Encoder(engines, fast=fast and recipe.encoding.why_slow is None, memory=memory, shrink=shrink)
    finally:
        return_engines(engines)


class Pipeline:
    def __init__(
        self,
        recipe: Recipe,
        encoder: Encoder | None,
        split: str,
        source_options: dict[str, Any],
        memory: int,
        *,
        bulk: bool = False,
    ) -> None:
        self._bulk = bulk
        self._recipe, self._source_options, self._memory = recipe, source_options, memory
        self._request = recipe.request(memory)
        self.counts = Counts()
        self._maker = RowMaker(recipe, encoder, split, memory, self.counts)
        self.seconds: dict[str, float] = defaultdict(float)
        self.bytes_done = 0
        """Of the source files as they are stored."""
        self.on_batch: Callable[[], None] = lambda: None

    @property
    def lengths(self) -> list[int]:
        return [int(count) for count in self._maker.lengths]

    def run(self, pieces: Iterable[Piece]) -> Generator[Rows | Reject, None, None]:
        """Past a corrupt file the others are only read, so that one run names them all."""
        causes: dict[str, str] = {}
        for piece, content in map_ahead(self._open, pieces, 8):
            before = self.bytes_done
            try:
                for item in self._timed("read", self._read(piece, content)):
                    self.bytes_done = before + min(content.consumed, piece.end - piece.start)
                    if isinstance(item, Reject):
                        yield item
                    elif not causes:
                        yield from self._process(item)
                    self.on_batch()
            except SourceError as error:
                causes |= error.causes
            self.bytes_done = before + piece.end - piece.start
        if causes:
            raise SourceError(causes)
        yield from map(self._count_rows, self._timed("encode", self._maker.finish()))
        self._check_accounts()

    def _open(self, piece: Piece) -> tuple[Piece, Content]:
        return piece, Content(piece.file, self._source_options, self._memory, bulk=self._bulk).load_head()

    def _read(self, piece: Piece, content: Content) -> Batches:
        batches = map(self._count_read, read_piece(content, piece, self._request))
        return even_batches(batches) if self._recipe.transform else batches

    def _count_read(self, item: Records | Reject) -> Records | Reject:
        counts = self.counts
        if isinstance(item, Reject):
            counts.read += 1
            counts.read_bytes += item.size
            counts.rejected += 1
            counts.rejected_bytes += item.size
        else:
            counts.read += len(item)
            counts.read_bytes += int(item.sizes.sum())
            counts.surrogates += item.surrogates
        return item

    def _process(self, records: Records) -> Iterator[Rows | Reject]:
        counts, transform = self.counts, self._recipe.transform
        if transform:
            counts.transform_in += len(records)
            with self.timing("transform"):
                records = transform.apply(records)
            counts.transform_out += len(records)
            if len(records):
                records = pick_columns(records, self._recipe.wanted, self._recipe.keeps_all)
        for item in self._timed("encode", self._maker.make(records)) if len(records) else ():
            if isinstance(item, Rows):
                yield self._count_rows(item)
                continue
            counts.rejected_bytes += item.size
            if transform:
                counts.transform_rejected += 1
            else:
                counts.rejected += 1
            yield item
        if transform:
            counts.accepted, counts.transform_skipped = counts.transform_in, self._maker.skipped
        else:
            counts.accepted, counts.skipped = counts.documents, self._maker.skipped

    def _count_rows(self, rows: Rows) -> Rows:
        self.counts.rows += rows.batch.num_rows
        if self._recipe.encoding:
            edges = offsets(rows.batch[INPUT_IDS])
            self.counts.tokens += int(edges[-1] - edges[0])
        return rows

    def _check_accounts(self) -> None:
        c = self.counts
        made = c.documents + c.transform_skipped + c.transform_rejected
        if c.read != c.accepted + c.skipped + c.rejected or (self._recipe.transform and c.transform_out != made):
            raise ShardmillError(f"the records don't add up: {c}. This is a bug in shardmill; please report it.")

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start

    def _timed(self, stage: str, items: Iterator[T]) -> Iterator[T]:
        while True:
            with self.timing(stage):
                item = next(items, None)
            if item is None:
                return
            yield item
