"""`Stream`, the public class that delivers training batches and resumes exactly, at any world size.

This file checks its arguments and saves its states, and `resuming.py` finds the order that a state goes on in.
A `Batcher` makes the batches, and a `Cursor` keeps the position.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from shardmill.common.text import format_size, parse_size
from shardmill.common.watchdog import Watchdog
from shardmill.errors import Stalled, TransientError, UsageError
from shardmill.format.arrays import Array
from shardmill.reader.batch.batcher import Batcher, RankSettings
from shardmill.reader.batch.plan import check_can_give_samples
from shardmill.reader.callers import refuse_second_division
from shardmill.reader.core import StreamCore
from shardmill.reader.cursor import Cursor
from shardmill.reader.dataset import Dataset, Url
from shardmill.reader.mix import Mix, as_mix, catalogs_of, weightings_of
from shardmill.reader.order.epoch import DEFAULT_WINDOW, Epochs
from shardmill.reader.order.legs import Leg, calendar_of, new_legs
from shardmill.reader.order.part import Part
from shardmill.reader.resuming import continued_legs, saved_legs
from shardmill.reader.state import (
    LEGS_VERSION,
    Settings,
    State,
    check_settings,
    find_state,
    parse_state,
    state_in_leg,
)

T = TypeVar("T")
DEFAULT_TIMEOUT = 600.0
_GROUPS_THAT_MIX_WELL = 16  # A shuffle window with fewer row groups than this gets a warning.
_MUCH_PUT_OFF = 0.1  # It is logged when a change of weights or settings skips more than this share of an epoch.
_log = logging.getLogger("shardmill")


class Stream:
    """Training batches, as dicts of NumPy arrays. Iterate over it, and save `state_dict()` with the model.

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
        shuffle_window: int | str = DEFAULT_WINDOW,
        memory_limit: int | str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if rank is None:
            rank = int(os.environ.get("RANK", 0))
        if world_size is None:
            world_size = int(os.environ.get("WORLD_SIZE", 1))
        _check_counts(
            batch_size=batch_size,
            seq_len=seq_len,
            epochs=epochs,
            world_size=world_size,
            global_batch_size=global_batch_size,
        )
        if not 0 <= rank < world_size:
            raise UsageError(f"rank {rank} is not within world_size {world_size}. Ranks count from 0.")
        if not timeout > 0:
            raise UsageError(f"timeout is {timeout!r}. It must be a positive number of seconds.")

        mix = open_within(timeout, lambda: as_mix(dataset))
        catalogs = catalogs_of(mix)
        self._weightings = weightings_of(mix)
        check_can_give_samples(catalogs, seq_len)
        if sum(len(weighting.catalogs) for weighting in self._weightings) > 1 and not drop_last:
            raise UsageError("a Mix has no last batch to fill, since its parts start over. Leave out drop_last.")
        if seq_len == catalogs[0].pack:  # Packed rows are sequences of that length already.
            seq_len = None

        self._given_global_batch_size = global_batch_size
        self._local = RankSettings(
            rank=rank,
            world_size=world_size,
            batch_size=int(batch_size),
            columns=columns,
            memory_limit=None if memory_limit is None else _parse_size_argument("memory_limit", memory_limit),
            timeout=timeout,
        )
        settings = Settings(
            seed=int(seed),
            shuffle=bool(shuffle),
            shuffle_window=_parse_size_argument("shuffle_window", shuffle_window),
            seq_len=None if seq_len is None else int(seq_len),
            drop_last=bool(drop_last),
            global_batch_size=int(global_batch_size or batch_size * world_size),
        )
        batcher = self._make_batcher(lambda: new_legs(self._weightings, settings), step=0)
        self._core = StreamCore(batcher, Cursor(epochs, self._calendar(batcher)))
        for leg in batcher.legs:
            for part in leg.parts:
                _warn_if_groups_are_large(part)
                _warn_if_much_is_put_off(part, step=leg.begin)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        refuse_second_division(self._local.world_size)
        return self._core.begin_loop(restart=False)

    def __len__(self) -> int:
        """Return how many batches a whole loop delivers on this rank."""
        cursor = self._core.cursor
        if cursor.stop is None:
            raise TypeError("a stream with epochs=None has no end.")
        return (cursor.stop - cursor.start) * self._core.batches_per_step

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask `__len__`, which raises for a stream without an end.

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop start at this epoch, unless a state from that very loop was just loaded."""
        self._core.cursor.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Go to a global batch, counted from 0 over all epochs, without reading any before it."""
        if not isinstance(step, int | np.integer):
            raise UsageError(f"step is {step!r}. It must be a whole number.")
        self._core.cursor.seek(int(step))

    def state_dict(self) -> dict[str, Any]:
        """Return the position as a small dict of JSON values.

        It counts only batches that were delivered, and is the same on every rank.
        """
        batcher = self._core.batcher
        cursor = self._core.cursor
        state = state_in_leg(batcher.legs[batcher.leg_at(cursor.step)].saved, batcher.settings, step=cursor.step)
        state.first_epoch = cursor.first_epoch
        if cursor.samples_in_step:
            state.samples_in_step = cursor.samples_in_step
            state.world_size = self._local.world_size
        if len(batcher.legs) > 1:
            state.format_version = LEGS_VERSION
            state.legs = [leg.saved for leg in batcher.legs]
        if state.legs or self._weightings[0].counts_epochs:
            state.epoch, _ = cursor.calendar.locate(cursor.step)
        saved: dict[str, Any] = msgspec.to_builtins(state)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, with the version of the data that it was saved on."""
        state = parse_state(state_dict)
        self._check_can_load(state)
        batcher = self._core.batcher
        if state.settings != batcher.settings or state.all_legs != [leg.saved for leg in batcher.legs]:
            self._core.batcher = self._make_batcher(lambda: saved_legs(state, self._weightings), step=state.step)
        self._core.cursor.load(state, self._calendar(self._core.batcher))

    def continue_from(self, state: Mapping[str, Any]) -> dict[str, int]:
        """Go on from the state of a stream with other weights, parts, global batch size or shuffle window.

        Returns how many samples of each dataset are put off to its next epoch. Steps go on counting.
        """
        saved = parse_state(find_state(state))
        if saved.samples_in_step:
            raise UsageError("this state was saved within a global batch. Save one after an optimizer step.")
        settings = self._settings_to_continue_with(saved.settings)
        batcher = self._make_batcher(lambda: continued_legs(saved, self._weightings, settings), step=saved.step)
        self._core.batcher = batcher
        self._core.cursor.load(saved, self._calendar(batcher))
        self._core.cursor.seek(saved.step)  # The saved loop may have ended, so find the loop that holds this step.

        leg = batcher.legs[batcher.leg_at(saved.step)]
        if leg.since == saved.continuation:  # This is a plain resume, which skips nothing.
            return {part.catalog.name: 0 for part in leg.parts}
        for part in leg.parts:
            _warn_if_much_is_put_off(part, step=saved.step)
        return {part.catalog.name: part.place.put_off for part in leg.parts}

    def stats(self) -> dict[str, Any]:
        """Return this rank's batches, wait, bytes read and retries, and each dataset's epochs and samples put off."""
        batcher = self._core.batcher
        cursor = self._core.cursor
        parts = [part for leg in batcher.legs for part in leg.parts]
        current_parts = batcher.legs[batcher.leg_at(cursor.step)].parts
        return {
            "batches": cursor.batches,
            "wait_seconds": sum(part.stats.wait_seconds for part in parts),
            "bytes_read": sum(part.stats.bytes_read for part in parts),
            "retries": sum(part.stats.retries for part in parts),
            "epochs": batcher.epochs_done(cursor.step),
            "put_off": {part.catalog.name: part.place.put_off for part in current_parts},
        }

    def _make_batcher(self, make_legs: Callable[[], list[Leg]], *, step: int) -> Batcher:
        """Return a batcher that will start at `step`. Finding its legs may need the store too."""
        return open_within(self._local.timeout, lambda: Batcher(make_legs(), self._local, step))

    def _calendar(self, batcher: Batcher) -> Epochs:
        return calendar_of(batcher.legs[0], self._weightings[-len(batcher.legs)])

    def _check_can_load(self, state: State) -> None:
        """Raise unless this stream's settings and ranks let it go on exactly from the state."""
        batcher = self._core.batcher
        # A stream that was given no global batch size takes the state's.
        global_batch_size = int(self._given_global_batch_size or state.settings.global_batch_size)
        check_settings(state.settings, msgspec.structs.replace(batcher.settings, global_batch_size=global_batch_size))
        if not state.samples_in_step:
            return
        if state.world_size != self._local.world_size or state.samples_in_step % self._local.batch_size:
            raise UsageError(
                f"this state was saved within a global batch, at world_size {state.world_size}. Resume with the "
                "same world_size and batch_size, or save after an optimizer step."
            )

    def _settings_to_continue_with(self, saved: Settings) -> Settings:
        """Return the settings that this stream was made with. Raise if one differs that may not change."""
        # The batcher may have taken its global batch size from a loaded state, so that is worked out again.
        global_batch_size = int(self._given_global_batch_size or self._local.batch_size * self._local.world_size)
        ours = msgspec.structs.replace(self._core.batcher.settings, global_batch_size=global_batch_size)
        saved_with_changes = msgspec.structs.replace(
            saved,
            global_batch_size=ours.global_batch_size,
            shuffle_window=ours.shuffle_window,
        )
        check_settings(saved_with_changes, ours)
        return ours


def core_of(stream: Stream) -> StreamCore:
    """Return the stream's internal interface. This is a function so that `Stream` gains no public member."""
    return stream._core  # noqa: SLF001


def open_within(timeout: float, open_data: Callable[[], T]) -> T:
    """Return the result of `open_data`, or raise if the store is silent for `timeout` seconds.

    A store that refuses is not waited for. It is an error within seconds, since the address may be wrong.
    """
    try:
        return Watchdog(timeout).run(open_data)
    except Stalled:
        raise TransientError(
            f"no data came for {timeout:g} s while the stream was opened. Check the store, or raise timeout."
        ) from None


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is None:
            continue
        if not isinstance(count, int | np.integer) or count < 1:
            raise UsageError(f"{name} is {count!r}. It must be a whole number, at least 1.")


def _parse_size_argument(name: str, size: int | str) -> int:
    try:
        return parse_size(size)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def _warn_if_groups_are_large(part: Part) -> None:
    """Warn of Parquet files, written by another tool, whose row groups are too large to shuffle well."""
    if not part.settings.shuffle or part.catalog.manifest:
        return
    sizes = part.catalog.sizes
    window = part.settings.window
    needs_several_windows = sizes.sum() > window
    if needs_several_windows and window < sizes.mean() * _GROUPS_THAT_MIX_WELL:
        warnings.warn(
            f"The row groups of {part.catalog.root} average {format_size(sizes.mean())}, too large to mix "
            f"well in a shuffle window of {format_size(window)}. Rebuild it with shardmill build --no-tokenize, "
            "or raise shuffle_window.",
            stacklevel=3,
        )


def _warn_if_much_is_put_off(part: Part, *, step: int) -> None:
    if part.place.put_off > _MUCH_PUT_OFF * part.samples:
        _log.warning(
            f"{part.place.put_off:,} of the {part.samples:,} samples of {part.catalog.name} are skipped in this epoch, "
            f"as they were in the same shuffle window as step {step:,}. That doesn't happen to a dataset that fits its "
            "share of shuffle_window before and after the change."
        )
