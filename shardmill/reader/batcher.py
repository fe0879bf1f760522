"""One rank's batches from a cursor on: the order, the feeds and the collator, put together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from shardmill.errors import UsageError
from shardmill.format.arrays import Array
from shardmill.reader.batches import Collator
from shardmill.reader.catalog import Catalog
from shardmill.reader.continuing import stream_calendar
from shardmill.reader.cursor import Cursor
from shardmill.reader.feed import Feed, too_little_memory
from shardmill.reader.order import MixOrder
from shardmill.reader.part import Part
from shardmill.reader.samples import Samples
from shardmill.reader.state import Continuation, Settings
from shardmill.text import format_size


@dataclass(frozen=True)
class RankSettings:
    """The settings that the global batch doesn't depend on."""

    rank: int
    world_size: int
    batch_size: int
    columns: Sequence[str] | None
    memory_limit: int | None
    timeout: float


class Batcher:
    def __init__(
        self,
        catalogs: list[Catalog],
        weights: list[float],
        settings: Settings,
        since: Continuation,
        local: RankSettings,
        step: int,
    ) -> None:
        """`step` is where reading will begin. The memory limit is checked for its epoch."""
        global_batch = settings.global_batch_size
        if global_batch % (local.batch_size * local.world_size):
            raise UsageError(
                f"the global batch size, {global_batch}, is not a multiple of batch_size {local.batch_size} times "
                f"world_size {local.world_size}. Change batch_size, or call continue_from for another global batch."
            )
        self.catalogs, self.weights, self.settings, self.local = catalogs, weights, settings, local
        self.since, self.samples_per_step = since, global_batch // local.world_size
        self.slots = range(local.rank * self.samples_per_step, (local.rank + 1) * self.samples_per_step)
        self.collator = Collator(catalogs, local.columns, settings.seq_len, settings.drop_last)
        self.parts = list(map(Part, catalogs, weights, repeat(settings), since.places))
        for part in self.parts:
            _check_groups_fit(part.catalog, settings.shuffle_window)
            _check_enough_samples(part)
        self.calendar = stream_calendar(self.parts, since)
        self._mix = MixOrder(weights, settings.seed, global_batch, self.slots)
        self._limits = self._share_memory(local.memory_limit, step)

    def _share_memory(self, memory: int | None, step: int) -> Sequence[int | None]:
        if memory is None:
            return [None] * len(self.parts)
        needs = [
            part.order(part.calendar.locate(min(drawn))[0]).most_bytes(part.sizes, self.slots)
            for part, drawn in zip(self.parts, self.drawn(step), strict=True)
        ]
        if sum(needs) > memory:
            raise too_little_memory(memory, sum(needs))
        return [memory * need // sum(needs) for need in needs]

    def drawn(self, step: int) -> list[list[int]]:
        """For each part, how many samples each slot has drawn from it before a step."""
        by_slot = [self._mix.drawn(step - self.since.step, slot) for slot in range(self.samples_per_step)]
        return [[counts[number] for counts in by_slot] for number in range(len(self.parts))]

    def draw(self, step: int, slot: int) -> tuple[int, int]:
        """The number of the part that a slot draws from at a step, and the step in that part's own order."""
        return self._mix.draw(step - self.since.step, slot)

    def run(self, cursor: Cursor, loop: int, dtypes: Mapping[str, np.dtype[Any]]) -> Iterator[dict[str, Array]]:
        while cursor.has_next(loop):
            yield from self._run_until_seek(cursor, loop, dtypes)

    def _run_until_seek(
        self, cursor: Cursor, loop: int, dtypes: Mapping[str, np.dtype[Any]]
    ) -> Iterator[dict[str, Array]]:
        size, seeks = self.local.batch_size, cursor.seeks
        at_once, most = 1, self.collator.batches_at_once(size)
        with ExitStack() as stack:
            feeds = [stack.enter_context(closing(feed)) for feed in self._open_feeds(cursor)]
            while cursor.has_next(loop):
                # Samples hold their row groups, so they must be gone before the next window is read.
                arrays = self.collator.collate(self._draw(feeds, cursor, at_once), dtypes)
                for start in range(0, len(next(iter(arrays.values()))), size):
                    cursor.advance(loop, size, self.samples_per_step)
                    yield {name: values[start : start + size] for name, values in arrays.items()}
                    if cursor.seeks != seeks:
                        return
                at_once = min(2 * at_once, most)  # from one, so that the first batch waits for little data

    def _open_feeds(self, cursor: Cursor) -> Iterator[Feed]:
        stop = None if cursor.stop is None or len(self.parts) > 1 else cursor.stop - self.since.step
        for part, drawn, limit in zip(self.parts, self.drawn(cursor.step), self._limits, strict=True):
            yield Feed(part, self.collator, self.slots, min(drawn), stop, limit, self.local.timeout)

    def _draw(self, feeds: list[Feed], cursor: Cursor, batches: int) -> Samples:
        """The samples of the next batch, or of up to `batches` from a single dataset."""
        first, size = cursor.samples_in_step, self.local.batch_size
        if len(feeds) == 1:
            feeds[0].advance(step := cursor.step - self.since.step)
            return feeds[0].samples(step, first, batches * size)
        if first == 0:
            for feed, drawn in zip(feeds, self.drawn(cursor.step), strict=True):
                feed.advance(min(drawn))
        draws = [(slot, *self.draw(cursor.step, slot)) for slot in range(first, first + size)]
        return Samples.join(feeds[part].samples(step, slot, 1) for slot, part, step in draws)


def _check_enough_samples(part: Part) -> None:
    if part.calendar.steps == 0:
        raise UsageError(
            f"{part.catalog.root} has {part.samples:,} samples, too few for one global batch of "
            f"{part.settings.global_batch:,}. Lower batch_size or seq_len, or pass drop_last=False."
        )


def _check_groups_fit(catalog: Catalog, window: int) -> None:
    if not catalog.manifest and (size := int(catalog.sizes.max(initial=0))) > window:
        file = catalog.locate(int(catalog.sizes.argmax()))[0]
        raise UsageError(
            f"{file.location} has a row group of {format_size(size)}, more than the shuffle_window of "
            f"{format_size(window)}. Rebuild it with shardmill build --no-tokenize, or raise shuffle_window."
        )
