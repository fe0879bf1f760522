"""A stream of training batches that resumes exactly, at any world size."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np

from shardmill.common.text import MIB, format_size, parse_size
from shardmill.common.watchdog import Watchdog
from shardmill.errors import Stalled, TransientError, UsageError
from shardmill.format.arrays import Array
from shardmill.reader.batch.batcher import Batcher, RankSettings
from shardmill.reader.callers import refuse_second_division
from shardmill.reader.cursor import Cursor
from shardmill.reader.dataset import Dataset, Url
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.mix import Mix, parts_of
from shardmill.reader.order.continuing import continuation
from shardmill.reader.order.part import Part
from shardmill.reader.state import (
    BLENDED_ORDER,
    CONTINUED_VERSION,
    Continuation,
    PartState,
    Settings,
    State,
    check_settings,
    find_state,
    from_the_start,
    parse_state,
)

T = TypeVar("T")
TIMEOUT = 600.0
_GROUPS_THAT_MIX_WELL = 16
_MUCH_PUT_OFF = 0.1  # of an epoch
_log = logging.getLogger("shardmill")


class Stream:
    """Batches as dicts of NumPy arrays.

    The global batch at a step depends only on the data, the seed, the global batch size and the sequence
    and shuffle settings. Rank r gets its r-th slice. A loop goes on from where the last one stopped.

    Args:
        dataset: A Dataset, a Mix, or the URL of a dataset.
        batch_size: Samples in each batch of this rank.
        seq_len: Join documents and cut them into sequences of this length. Without it, a sample is a row.
        seed: Decides the order.
        shuffle: If False, samples come in stored order.
        epochs: How many epochs one loop runs for. None is for ever.
        rank: By default, the RANK variable that torchrun sets, or 0.
        world_size: By default, the WORLD_SIZE variable, or 1.
        global_batch_size: By default a loaded state's, or else `batch_size * world_size`. A multiple of
            that is gradient accumulation.
        columns: The arrays to deliver: stored columns, "attention_mask", "labels" and "position_ids".
        drop_last: If False, the last batch of an epoch is filled up, and "sample_mask" marks what is real.
        shuffle_window: The decoded bytes to shuffle together. It changes the order.
        memory_limit: The most decoded bytes to hold. By default, two windows. It never changes the order.
        timeout: The seconds to wait for a store that fails or is silent. The wait is logged.
    """

    def __init__(
        self,
        dataset: Dataset | Mix | Url,
        batch_size: int = 8,
        seq_len: int | None = None,
        *,
        seed: int = 0,
        shuffle: bool = True,
        epochs: int | None = 1,
        rank: int | None = None,
        world_size: int | None = None,
        global_batch_size: int | None = None,
        columns: Sequence[str] | None = None,
        drop_last: bool = True,
        shuffle_window: int | str = 256 * MIB,
        memory_limit: int | str | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        rank = int(os.environ.get("RANK", 0)) if rank is None else rank
        world_size = int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size
        counts = {"batch_size": batch_size, "seq_len": seq_len, "epochs": epochs, "world_size": world_size}
        for name, count in (counts | {"global_batch_size": global_batch_size}).items():
            if count is not None and (not isinstance(count, int | np.integer) or count < 1):
                raise UsageError(f"{name} is {count!r}. It must be a whole number, at least 1.")
        if not 0 <= rank < world_size:
            raise UsageError(f"rank {rank} is not within world_size {world_size}. Ranks count from 0.")
        if not timeout > 0:
            raise UsageError(f"timeout is {timeout!r}. It must be a positive number of seconds.")
        catalogs, weights = map(list, zip(*opened(partial(parts_of, dataset), timeout), strict=True))
        if len(catalogs) > 1 and not drop_last:
            raise UsageError("a Mix has no last batch to fill, since its parts start over. Leave out drop_last.")
        memory = None if memory_limit is None else _size("memory_limit", memory_limit)
        window = _size("shuffle_window", shuffle_window)
        length = None if seq_len is None or seq_len == catalogs[0].pack else int(seq_len)
        global_batch = int(global_batch_size or batch_size * world_size)
        settings = Settings(int(seed), bool(shuffle), window, length, bool(drop_last), global_batch)
        self._fixed_global_batch = global_batch_size
        self._local = RankSettings(rank, world_size, int(batch_size), columns, memory, timeout)
        self._open(catalogs, weights, settings, from_the_start(len(catalogs)), step=0)
        self._cursor = Cursor(epochs, self._batcher.calendar)
        for part in self._batcher.parts:
            _warn_if_coarse(part)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        refuse_second_division(self._local.world_size)
        return self._batcher.run(self._cursor, self._cursor.begin_loop(restart=False), {})

    def __len__(self) -> int:
        """The batches that a whole loop delivers on this rank."""
        if (stop := self._cursor.stop) is None:
            raise TypeError("a stream with epochs=None has no end.")
        steps = stop - self._cursor.calendar.start_of(self._cursor.first_epoch)
        return steps * self._batcher.samples_per_step // self._local.batch_size

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop start at this epoch, unless a state from that very loop was just loaded."""
        self._cursor.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Go to a global batch, counted from 0 over all epochs, without reading any before it."""
        if not isinstance(step, int | np.integer):
            raise UsageError(f"step is {step!r}. It must be a whole number.")
        self._cursor.seek(int(step))

    def state_dict(self) -> dict[str, Any]:
        """A small dict of JSON values, the same on every rank. It counts only batches that were delivered."""
        batcher, cursor = self._batcher, self._cursor
        state = State(
            data=[PartState(c.version, c.digest, w) for c, w in zip(batcher.catalogs, batcher.weights, strict=True)],
            settings=batcher.settings,
            first_epoch=cursor.first_epoch,
            step=cursor.step,
            samples_in_step=cursor.samples_in_step,
            world_size=self._local.world_size if cursor.samples_in_step else None,
        )
        if batcher.since != from_the_start(len(batcher.parts)):
            state.format_version, state.continued = CONTINUED_VERSION, batcher.since
        if batcher.schedule.period:
            state.order_version, state.period = BLENDED_ORDER, batcher.schedule.period
        saved: dict[str, Any] = msgspec.to_builtins(state)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, with the version of the data that it was saved on."""
        state, batcher, local = parse_state(state_dict), self._batcher, self._local
        global_batch = self._fixed_global_batch or state.settings.global_batch_size
        check_settings(state.settings, msgspec.structs.replace(batcher.settings, global_batch_size=int(global_batch)))
        if (weights := [part.weight for part in state.data]) != batcher.weights:
            raise UsageError(
                f"this state is from a mix with the weights {weights}, not {batcher.weights}. Use the same, "
                "or call continue_from to change them."
            )
        if state.samples_in_step and (state.world_size != local.world_size or state.samples_in_step % local.batch_size):
            raise UsageError(
                f"this state was saved within a global batch, at world_size {state.world_size}. Resume with the "
                "same world_size and batch_size, or save after an optimizer step."
            )
        catalogs = list(map(_as_saved, batcher.catalogs, state.data))
        ours = batcher.settings, batcher.catalogs, batcher.since, batcher.schedule.period
        if (state.settings, catalogs, state.continuation, state.period or None) != ours:
            self._open(catalogs, weights, state.settings, state.continuation, state.step, state)
        self._cursor.load(state, self._batcher.calendar)

    def continue_from(self, state: Mapping[str, Any]) -> dict[str, int]:
        """Go on from the state of a stream with other weights, parts, global batch size or shuffle window.

        Returns how many samples of each dataset are put off to its next epoch. Steps go on counting.
        """
        saved, batcher, local = parse_state(find_state(state)), self._batcher, self._local
        if saved.samples_in_step:
            raise UsageError("this state was saved within a global batch. Save one after an optimizer step.")
        global_batch = int(self._fixed_global_batch or local.batch_size * local.world_size)
        changes = {"global_batch_size": global_batch, "shuffle_window": batcher.settings.shuffle_window}
        settings = msgspec.structs.replace(batcher.settings, **changes)
        check_settings(msgspec.structs.replace(saved.settings, **changes), settings)
        catalogs, since = continuation(saved, batcher.catalogs, batcher.weights, settings)
        data = [(catalog.digest, weight) for catalog, weight in zip(catalogs, batcher.weights, strict=True)]
        is_unchanged = (settings, data) == (saved.settings, [(part.digest, part.weight) for part in saved.data])
        since = saved.continuation if is_unchanged else since
        self._open(catalogs, batcher.weights, settings, since, saved.step, saved if is_unchanged else None)
        self._cursor.load(saved, self._batcher.calendar)
        self._cursor.seek(saved.step)  # the old loop may have ended
        for part in () if is_unchanged else self._batcher.parts:
            _warn_if_much_is_put_off(part)
        return {part.catalog.name: 0 if is_unchanged else part.place.put_off for part in self._batcher.parts}

    def stats(self) -> dict[str, Any]:
        """This rank's batches, wait, bytes read and retries, and each dataset's epochs and samples put off."""
        parts, epochs = (
            self._batcher.parts,
            self._batcher.schedule.epochs_done(self._cursor.step - self._batcher.since.step),
        )
        return {
            "batches": self._cursor.batches,
            "wait_seconds": sum(part.stats.wait_seconds for part in parts),
            "bytes_read": sum(part.stats.bytes_read for part in parts),
            "retries": sum(part.stats.retries for part in parts),
            "epochs": {part.catalog.name: done for part, done in zip(parts, epochs, strict=True)},
            "put_off": {part.catalog.name: part.place.put_off for part in parts},
        }

    def _open(
        self,
        catalogs: list[Catalog],
        weights: list[float],
        settings: Settings,
        since: Continuation,
        step: int,
        saved: State | None = None,
    ) -> None:
        make = partial(Batcher, catalogs, weights, settings, since, self._local, step, saved)
        self._batcher: Batcher = opened(make, self._local.timeout)


def opened(open_data: Callable[[], T], timeout: float) -> T:
    """A store that refuses is an error within seconds, since the address may be wrong. One may also be silent."""
    try:
        return Watchdog(timeout).run(open_data)
    except Stalled:
        raise TransientError(
            f"no data came for {timeout:g} s while the stream was opened. Check the store, or raise timeout."
        ) from None


def internals(stream: Stream) -> tuple[Batcher, Cursor]:
    """For the integrations. Loading a state may replace the batcher, but never the cursor."""
    return stream._batcher, stream._cursor  # noqa: SLF001


def _size(name: str, size: int | str) -> int:
    try:
        return parse_size(size)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def _as_saved(catalog: Catalog, saved: PartState) -> Catalog:
    if found := catalog.with_content(saved.digest):
        return found
    which = f"version {saved.version} of a dataset" if saved.version else "Parquet files"
    raise UsageError(
        f"this state is from other data: {which} with the content digest {saved.digest[:12]}, which "
        f"{catalog.name} doesn't hold. Open the same dataset and split, or restore that version if gc removed it."
    )


def _warn_if_coarse(part: Part) -> None:
    sizes, window = part.catalog.sizes, part.settings.window
    if (
        part.settings.shuffle
        and not part.catalog.manifest
        and sizes.sum() > window < sizes.mean() * _GROUPS_THAT_MIX_WELL
    ):
        warnings.warn(
            f"The row groups of {part.catalog.root} average {format_size(sizes.mean())}, too large to mix "
            f"well in a shuffle window of {format_size(window)}. Rebuild it with shardmill build --no-tokenize, "
            "or raise shuffle_window.",
            stacklevel=3,
        )


def _warn_if_much_is_put_off(part: Part) -> None:
    if part.place.put_off > _MUCH_PUT_OFF * part.samples:
        _log.warning(
            f"{part.place.put_off:,} of the {part.samples:,} samples of {part.catalog.name} are skipped in this epoch, "
            "as they were in the same shuffle window. That doesn't happen to a dataset that fits its share of "
            "shuffle_window before and after the change."
        )
