"""A stream of training batches that resumes exactly, at any world size."""

import os
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import msgspec
import numpy as np

from shardmill.errors import UsageError
from shardmill.format.arrays import Array
from shardmill.reader.batches import BatchForm
from shardmill.reader.dataset import Dataset, Url
from shardmill.reader.feed import Feed, Part, too_little_memory
from shardmill.reader.mix import Mix
from shardmill.reader.order import MixOrder, OrderSettings
from shardmill.reader.samples import Samples
from shardmill.reader.state import PartState, Settings, State, check_settings, parse_state
from shardmill.text import MIB, format_size, parse_size

_GROUPS_THAT_MIX_WELL = 16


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
    ) -> None:
        self._rank = int(os.environ.get("RANK", 0)) if rank is None else rank
        self._world_size = int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size
        counts = {"batch_size": batch_size, "seq_len": seq_len, "epochs": epochs, "world_size": self._world_size}
        for name, count in (counts | {"global_batch_size": global_batch_size}).items():
            if count is not None and (not isinstance(count, int | np.integer) or count < 1):
                raise UsageError(f"{name} is {count!r}. It must be a whole number, at least 1.")
        if not 0 <= self._rank < self._world_size:
            raise UsageError(f"rank {self._rank} is not within world_size {self._world_size}. Ranks count from 0.")
        mix = dataset if isinstance(dataset, Mix) else Mix({dataset: 1})
        if len(mix._datasets) > 1 and not drop_last:
            raise UsageError("a Mix has no last batch to fill, since its parts start over. Leave out drop_last.")
        self._batch_size, self._epochs, self._columns = int(batch_size), epochs, columns
        self._weights, self._fixed_global_batch = mix._weights, global_batch_size
        self._memory = None if memory_limit is None else parse_size(memory_limit)
        self._first_epoch = self._step = self._samples_in_step = self._batches = self._loop = 0
        self._finished = self._just_loaded = False
        length = None if seq_len is None or seq_len == mix._datasets[0]._pack else int(seq_len)
        global_batch = int(global_batch_size or batch_size * self._world_size)
        settings = Settings(int(seed), bool(shuffle), parse_size(shuffle_window), length, bool(drop_last), global_batch)
        self._configure(mix._datasets, settings, step=0)
        for part in self._parts if shuffle else ():
            _warn_if_coarse(part)

    def _configure(self, datasets: list[Dataset], settings: Settings, step: int) -> None:
        """Nothing changes unless all is well."""
        global_batch = settings.global_batch_size
        if global_batch % (self._batch_size * self._world_size):
            raise UsageError(
                f"the global batch size, {global_batch}, is not a multiple of batch_size {self._batch_size} times "
                f"world_size {self._world_size}. Change batch_size."
            )
        share = global_batch // self._world_size
        slots = range(self._rank * share, (self._rank + 1) * share)
        form = BatchForm(datasets, self._columns, settings.seq_len, settings.drop_last)
        parts = []
        for number, (dataset, weight) in enumerate(zip(datasets, self._weights, strict=True)):
            window = int(settings.shuffle_window * weight)
            _check_groups_fit(dataset, settings)
            seed, size = settings.seed + (number << 32), settings.seq_len or 1
            order = OrderSettings(seed, settings.shuffle, window, global_batch, size, settings.drop_last)
            parts.append(Part(dataset, form, order, slots))
        limits: list[int | None] = [None] * len(parts)
        if self._memory is not None:
            needs = [part.least_memory(step // part.steps if len(parts) == 1 else 0) for part in parts]
            if sum(needs) > self._memory:
                raise too_little_memory(self._memory, sum(needs))
            limits = [self._memory * need // sum(needs) for need in needs]
        self._settings, self._form, self._parts, self._limits, self._share = (settings, form, parts, limits, share)
        self._mix = MixOrder(self._weights, settings.seed, global_batch, slots)
        self._epoch_steps = sum(part.steps for part in parts)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return self._begin_loop({})

    def __len__(self) -> int:
        """The batches that a whole loop delivers on this rank."""
        if self._epochs is None:
            raise TypeError("a stream with epochs=None has no end.")
        return self._epochs * self._epoch_steps * self._share // self._batch_size

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop start at this epoch, unless a state from that very loop was just loaded."""
        if epoch < 0:
            raise UsageError(f"epoch is {epoch}. Epochs count from 0.")
        if not (self._just_loaded and epoch == self._first_epoch):
            self._seek(epoch, epoch * self._epoch_steps, 0)

    def state_dict(self) -> dict[str, Any]:
        """A small dict of JSON values, the same on every rank. It counts only batches that were delivered."""
        state = State(
            data=[
                PartState(part.dataset.version, part.dataset._catalog.digest, weight)
                for part, weight in zip(self._parts, self._weights, strict=True)
            ],
            settings=self._settings,
            first_epoch=self._first_epoch,
            step=self._step,
            samples_in_step=self._samples_in_step,
            world_size=self._world_size if self._samples_in_step else None,
        )
        saved: dict[str, Any] = msgspec.to_builtins(state)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, with the version of the data that it was saved on."""
        state = parse_state(state_dict)
        global_batch = self._fixed_global_batch or state.settings.global_batch_size
        check_settings(state.settings, msgspec.structs.replace(self._settings, global_batch_size=int(global_batch)))
        if (weights := [part.weight for part in state.data]) != self._weights:
            raise UsageError(f"this state is from a mix with the weights {weights}, not {self._weights}. Use the same.")
        if state.samples_in_step and (state.world_size != self._world_size or state.samples_in_step % self._batch_size):
            raise UsageError(
                f"this state was saved within a global batch, at world_size {state.world_size}. Resume with the "
                "same world_size and batch_size, or save after an optimizer step."
            )
        datasets = []
        for part, saved in zip(self._parts, state.data, strict=True):
            if (dataset := part.dataset._with_content(saved.digest, saved.version)) is None:
                which = f"version {saved.version} of a dataset" if saved.version else "Parquet files"
                raise UsageError(
                    f"this state is from other data: {which} with the content digest {saved.digest[:12]}, which "
                    f"{part.dataset._root} doesn't hold. Open the same dataset and split, or restore that version."
                )
            datasets.append(dataset)
        if state.settings != self._settings or datasets != [part.dataset for part in self._parts]:
            self._configure(datasets, state.settings, state.step)
        self._seek(state.first_epoch, state.step, state.samples_in_step)
        self._just_loaded = True

    def stats(self) -> dict[str, Any]:
        """This rank's batches, seconds spent waiting, bytes read and retries, and each dataset's epochs."""
        drawn = [self._mix.drawn(self._step, slot) for slot in range(self._share)]
        return {
            "batches": self._batches,
            "wait_seconds": sum(part.meter.wait_seconds for part in self._parts),
            "bytes_read": sum(part.meter.bytes_read for part in self._parts),
            "retries": sum(part.meter.retries for part in self._parts),
            "epochs": {
                _name(part.dataset): sum(counts[number] for counts in drawn) / (self._share * part.steps)
                for number, part in enumerate(self._parts)
            },
        }

    def _seek(self, first_epoch: int, step: int, samples_in_step: int) -> None:
        self._first_epoch, self._step, self._samples_in_step = first_epoch, step, samples_in_step
        self._finished = self._just_loaded = False
        self._loop += 1

    def _start_next_loop(self) -> None:
        self.set_epoch(self._first_epoch + (self._epochs or 1))

    def _begin_loop(self, dtypes: Mapping[str, np.dtype[Any]]) -> Iterator[dict[str, Array]]:
        if self._finished:
            self._start_next_loop()
        self._just_loaded = False
        self._loop += 1
        return self._run(self._loop, dtypes)

    def _run(self, loop: int, dtypes: Mapping[str, np.dtype[Any]]) -> Generator[dict[str, Array], None, None]:
        stop = None if self._epochs is None else (self._first_epoch + self._epochs) * self._epoch_steps
        size, at_once, most = self._batch_size, 1, self._form.batches_at_once(self._batch_size)
        with ExitStack() as stack:
            feeds: list[Feed] = []
            while self._check_current(loop) and (stop is None or self._step < stop):
                feeds = feeds or [stack.enter_context(closing(feed)) for feed in self._open_feeds(stop)]
                samples = self._draw(feeds, at_once)
                arrays = self._form.collate(samples, dtypes)
                for start in range(0, len(samples), size):
                    self._check_current(loop)
                    steps, self._samples_in_step = divmod(self._samples_in_step + size, self._share)
                    self._step += steps
                    self._batches += 1
                    yield {name: values[start : start + size] for name, values in arrays.items()}
                at_once = min(2 * at_once, most)  # from one, so that the first batch waits for little data
        self._finished = True

    def _check_current(self, loop: int) -> bool:
        if loop != self._loop:
            raise UsageError("this loop is stale: the stream was moved, or another loop began. Start a new one.")
        return True

    def _open_feeds(self, stop: int | None) -> Iterator[Feed]:
        for number, first in enumerate(self._earliest_steps()):
            yield Feed(self._parts[number], first, stop if len(self._parts) == 1 else None, self._limits[number])

    def _earliest_steps(self) -> list[int]:
        """For each part, the first of its own steps that some slot has yet to draw."""
        drawn = [self._mix.drawn(self._step, slot) for slot in range(self._share)]
        return [min(counts[number] for counts in drawn) for number in range(len(self._parts))]

    def _draw(self, feeds: list[Feed], batches: int) -> Samples:
        """The samples of the next batch, or of up to `batches` from a single dataset."""
        first = self._samples_in_step
        if len(feeds) == 1:
            feeds[0].advance(self._step)
            return feeds[0].samples(self._step, first, batches * self._batch_size)
        if first == 0:
            for feed, step in zip(feeds, self._earliest_steps(), strict=True):
                feed.advance(step)
        draws = [(slot, *self._mix.draw(self._step, slot)) for slot in range(first, first + self._batch_size)]
        return Samples.join(feeds[part].samples(step, slot, 1) for slot, part, step in draws)


def _name(dataset: Dataset) -> str:
    return dataset._root.url + ("" if dataset._split == "train" else f"#{dataset._split}")


def _check_groups_fit(dataset: Dataset, settings: Settings) -> None:
    catalog = dataset._catalog
    if not catalog.ours and len(catalog.sizes) and (size := int(catalog.sizes.max())) > settings.shuffle_window:
        file = catalog.locate(int(catalog.sizes.argmax()))[0]
        raise UsageError(
            f"{file.location} has a row group of {format_size(size)}, more than the shuffle_window of "
            f"{format_size(settings.shuffle_window)}. Rebuild it with shardmill build --no-tokenize, or raise "
            "shuffle_window."
        )


def _warn_if_coarse(part: Part) -> None:
    catalog, window = part.dataset._catalog, part.settings.window
    if not catalog.ours and catalog.sizes.sum() > window < catalog.sizes.mean() * _GROUPS_THAT_MIX_WELL:
        warnings.warn(
            f"The row groups of {part.dataset._root} average {format_size(catalog.sizes.mean())}, too large to mix "
            f"well in a shuffle window of {format_size(window)}. Rebuild it with shardmill build --no-tokenize, "
            "or raise shuffle_window.",
            stacklevel=3,
        )
