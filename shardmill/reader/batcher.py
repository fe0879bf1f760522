"""One rank's batches from a cursor on: the order, the feeds and the collator, put together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.errors import UsageError
from shardmill.format.arrays import Array
from shardmill.reader.batches import Collator
from shardmill.reader.catalog import Catalog
from shardmill.reader.cursor import Cursor, Settings
from shardmill.reader.feed import Feed, Part, too_little_memory
from shardmill.reader.order import MixOrder, OrderSettings
from shardmill.reader.samples import Samples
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
        self, catalogs: list[Catalog], weights: list[float], settings: Settings, local: RankSettings, step: int
    ) -> None:
        """`step` is where reading will begin. The memory limit is checked for its epoch."""
        global_batch = settings.global_batch_size
        if global_batch % (local.batch_size * local.world_size):
            raise UsageError(
                f"the global batch size, {global_batch}, is not a multiple of batch_size {local.batch_size} times "
                f"world_size {local.world_size}. Change batch_size."
            )
        self.catalogs, self.weights, self.settings, self.local = catalogs, weights, settings, local
        self.samples_per_step = global_batch // local.world_size
        slots = range(local.rank * self.samples_per_step, (local.rank + 1) * self.samples_per_step)
        self.collator = Collator(catalogs, local.columns, settings.seq_len, settings.drop_last)
        self.parts: list[Part] = []
        for number, (catalog, weight) in enumerate(zip(catalogs, weights, strict=True)):
            _check_groups_fit(catalog, settings.shuffle_window)
            seed, window = settings.seed + (number << 32), int(settings.shuffle_window * weight)
            order = OrderSettings(
                seed, settings.shuffle, window, global_batch, settings.seq_len or 1, settings.drop_last
            )
            self.parts.append(Part(catalog, self.collator, order, slots))
        self.epoch_steps = sum(part.steps for part in self.parts)
        self._limits = self._share_memory(local.memory_limit, step)
        self._mix = MixOrder(weights, settings.seed, global_batch, slots)

    def _share_memory(self, memory: int | None, step: int) -> Sequence[int | None]:
        if memory is None:
            return [None] * len(self.parts)
        needs = [part.least_memory(step // part.steps if len(self.parts) == 1 else 0) for part in self.parts]
        if sum(needs) > memory:
            raise too_little_memory(memory, sum(needs))
        return [memory * need // sum(needs) for need in needs]

    def drawn(self, step: int) -> list[list[int]]:
        """For each part, how many samples each slot has drawn from it before a step."""
        by_slot = [self._mix.drawn(step, slot) for slot in range(self.samples_per_step)]
        return [[counts[number] for counts in by_slot] for number in range(len(self.parts))]

    def run(self, cursor: Cursor, loop: int, dtypes: Mapping[str, np.dtype[Any]]) -> Iterator[dict[str, Array]]:
        size = self.local.batch_size
        at_once, most = 1, self.collator.batches_at_once(size)
        with ExitStack() as stack:
            feeds: list[Feed] = []
            while cursor.has_next(loop):
                feeds = feeds or [stack.enter_context(closing(feed)) for feed in self._open_feeds(cursor)]
                samples = self._draw(feeds, cursor, at_once)
                arrays = self.collator.collate(samples, dtypes)
                for start in range(0, len(samples), size):
                    cursor.advance(loop, size, self.samples_per_step)
                    yield {name: values[start : start + size] for name, values in arrays.items()}
                at_once = min(2 * at_once, most)  # from one, so that the first batch waits for little data

    def _open_feeds(self, cursor: Cursor) -> Iterator[Feed]:
        for part, drawn, limit in zip(self.parts, self.drawn(cursor.step), self._limits, strict=True):
            yield Feed(part, min(drawn), cursor.stop if len(self.parts) == 1 else None, limit, self.local.timeout)

    def _draw(self, feeds: list[Feed], cursor: Cursor, batches: int) -> Samples:
        """The samples of the next batch, or of up to `batches` from a single dataset."""
        first, size = cursor.samples_in_step, self.local.batch_size
        if len(feeds) == 1:
            feeds[0].advance(cursor.step)
            return feeds[0].samples(cursor.step, first, batches * size)
        if first == 0:
            for feed, drawn in zip(feeds, self.drawn(cursor.step), strict=True):
                feed.advance(min(drawn))
        draws = [(slot, *self._mix.draw(cursor.step, slot)) for slot in range(first, first + size)]
        return Samples.join(feeds[part].samples(step, slot, 1) for slot, part, step in draws)


def _check_groups_fit(catalog: Catalog, window: int) -> None:
    if not catalog.manifest and (size := int(catalog.sizes.max(initial=0))) > window:
        file = catalog.locate(int(catalog.sizes.argmax()))[0]
        raise UsageError(
            f"{file.location} has a row group of {format_size(size)}, more than the shuffle_window of "
            f"{format_size(window)}. Rebuild it with shardmill build --no-tokenize, or raise shuffle_window."
        )
