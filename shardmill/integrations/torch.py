"""Streams for PyTorch."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.errors import UsageError
from shardmill.format.arrays import Array
from shardmill.format.columns import ATTENTION_MASK, CHOSEN, INPUT_IDS, LABELS, POSITION_IDS, REJECTED
from shardmill.integrations.stock_trainer import refuse_stacked_batches
from shardmill.reader.callers import hugging_face_loop, is_under_accelerate, lightning_loop, refuse_second_division
from shardmill.reader.cursor import Cursor
from shardmill.reader.dataset import Dataset, Url
from shardmill.reader.mix import Mix, as_mix
from shardmill.reader.state import find_state
from shardmill.reader.stream import TIMEOUT, Stream, internals, opened

_LONG = (INPUT_IDS, ATTENTION_MASK, LABELS, POSITION_IDS)
_ENDLESS = 10**12
_STATE_BYTES = 1 << 16  # beyond a first state's size, for what continue_from adds


class _SharedCursor:
    """A copy of the cursor in shared memory, since loader workers hold only copies of us."""

    def __init__(self, size: int) -> None:
        self._buffer = torch.zeros(size, dtype=torch.uint8).share_memory_()

    def get(self) -> dict[str, Any]:
        value: dict[str, Any] = json.loads(self._buffer.numpy().tobytes().rstrip(b"\0") or b"{}")
        return value

    def set(self, **value: Any) -> None:
        self._buffer.numpy()[:] = np.frombuffer(json.dumps(value).encode().ljust(len(self._buffer), b"\0"), np.uint8)


class StreamDataset(IterableDataset):  # type: ignore[misc]
    """A `shardmill.Stream` of tensors, with the same arguments. Use it with `DataLoader(batch_size=None)`.

    Rank and world size come from torch.distributed unless given. Each loop runs the next `epochs` epochs.
    To checkpoint, use torchdata's StatefulDataLoader and its `state_dict`.
    """

    def __init__(
        self, dataset: Dataset | Mix | Url, batch_size: int = 8, seq_len: int | None = None, **options: Any
    ) -> None:
        self._source = opened(partial(as_mix, dataset), options.get("timeout") or TIMEOUT)
        self._options: dict[str, Any] = options | {"batch_size": batch_size, "seq_len": seq_len}
        self._finds_rank = options.get("rank") is None and options.get("world_size") is None
        self._lightning_batches: int | None = None  # in one of its epochs
        self._is_prepared = False  # by Accelerate, in this process
        if self._finds_rank and is_distributed():
            self._open(rank=torch.distributed.get_rank(), world_size=torch.distributed.get_world_size())
            _check_ranks_agree(self._stream.state_dict())
        else:
            self._open()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._check_caller()
        worker = get_worker_info()
        # Worker 0 does all the reading, on threads. Sharing it out would fetch the data several times.
        if worker and worker.id > 0:
            return iter(())
        self._is_prepared = not worker and is_under_accelerate()
        # Trainer can't set the epoch through a plain loader, so a resumed run would have the first one again.
        if (epoch := hugging_face_loop()[1]) and self._is_at_start():
            self.set_epoch(epoch)
        if self._lightning_batches is None and lightning_loop():  # it only checks that this is iterable
            return (batch for _ in range(1) for batch in self._loop())
        return self._loop()

    def __len__(self) -> int:
        trainer, epoch = hugging_face_loop()
        if trainer and epoch is None and trainer.train_dataset is self:
            self._check_caller()
            refuse_stacked_batches(trainer)
        if (loop := lightning_loop()) is None:
            return len(self._stream)
        trainer = loop.trainer
        self._join(trainer.distributed_sampler_kwargs)
        if self._lightning_batches is None and loop is trainer.fit_loop:
            self._catch_up(loop)
        # Without a length, Lightning reads a batch ahead, and its checkpoints would count that as trained.
        length = _ENDLESS if internals(self._stream)[1].epochs is None else len(self._stream)
        limit = trainer.limit_train_batches
        self._lightning_batches = min(length, limit) if isinstance(limit, int) else int(length * limit)
        return length

    def __getstate__(self) -> dict[str, Any]:
        self._check_caller()  # a spawned worker can't see who started it
        return dict(vars(self))

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop start at this epoch, unless a state from that very loop was just loaded."""
        self._check_caller()
        self._restore()
        if hugging_face_loop()[1] == epoch:  # it counts loops
            epoch *= internals(self._stream)[1].epochs or 1
        self._stream.set_epoch(epoch)
        has_moved = internals(self._stream)[1].phase == "placed"
        self._save(seek=None if has_moved else self._shared.get()["seek"])

    def seek(self, step: int) -> None:
        """Go to a global batch. With loader workers, this holds from the next loop on."""
        if self._shared.get()["in_worker"]:
            self._restore()
        self._stream.seek(step)
        # It is kept until a batch is delivered, since a new loop, or a state that a loader holds back, would undo it.
        self._save(seek=int(step))

    def continue_from(self, state: Mapping[str, Any]) -> dict[str, int]:
        """As `Stream.continue_from`. The state may also be a StatefulDataLoader's."""
        put_off = self._stream.continue_from(state)
        self._save(seek=None)
        return put_off

    def state_dict(self) -> dict[str, Any]:
        if get_worker_info() is None and self._shared.get()["in_worker"]:
            raise UsageError(
                "loader workers read ahead, so the dataset can't tell which batches the loop has received. "
                "Use torchdata's StatefulDataLoader, and save its state_dict()."
            )
        if self._is_prepared and internals(self._stream)[1].phase == "running":
            raise UsageError(
                "Accelerate's loader reads a batch ahead, so the dataset can't tell which the loop has received. "
                "Leave the loader out of accelerator.prepare, or use shardmill.transformers.Trainer."
            )
        return self._stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if (worker := get_worker_info()) is None or worker.id == 0:
            self._stream.load_state_dict(state_dict)
            self._save()

    def stats(self) -> dict[str, Any]:
        """`Stream.stats` for this process. With loader workers, the reading happens in theirs."""
        return self._stream.stats()

    def _open(self, **place: Any) -> None:
        self._stream = Stream(self._source, **self._options | place)
        self._shared = _SharedCursor(len(json.dumps(self._stream.state_dict())) + _STATE_BYTES)
        self._save(seek=None)

    def _loop(self) -> Iterator[dict[str, Any]]:
        self._restore()
        if self._lightning_batches and internals(self._stream)[1].phase == "loaded":
            return self._resumed_in_lightning(self._lightning_batches)
        batches = self._begin_loop()
        self._save(in_worker=bool(get_worker_info()), seek=None)
        return batches

    def _begin_loop(self) -> Iterator[dict[str, Any]]:
        batcher, cursor = internals(self._stream)
        specs = batcher.collator.specs
        sides = ("", CHOSEN, REJECTED) if batcher.catalogs[0].other_ids else ("",)
        names = (side + name for side in sides for name in _LONG)
        longs = {name: np.dtype(np.int64) for name in names if name in specs and specs[name].dtype.kind in "iu"}
        batches = batcher.run(cursor, cursor.begin_loop(restart=True), longs)
        return self._as_tensors(batches, cursor)

    def _as_tensors(self, batches: Iterator[dict[str, Array]], cursor: Cursor) -> Iterator[dict[str, Any]]:
        seeks = cursor.seeks
        for batch in batches:
            if cursor.seeks != seeks:  # this loop has followed it
                seeks = cursor.seeks
                self._save(seek=None)
            yield {name: _as_tensor(values) for name, values in batch.items()}

    def _is_at_start(self) -> bool:
        saved = self._shared.get()
        return (saved["phase"], saved["state"]["step"]) == ("placed", 0)

    def _check_caller(self) -> None:
        refuse_second_division(internals(self._stream)[0].local.world_size)

    def _join(self, replicas: Mapping[str, int] | None) -> None:
        """Lightning starts its processes only in `fit`, so a dataset that was made before has the wrong rank."""
        batcher, cursor = internals(self._stream)
        place = (replicas["rank"], replicas["num_replicas"]) if replicas else None
        if not self._finds_rank or place is None or place == (batcher.local.rank, batcher.local.world_size):
            return
        is_placed, state, seek = cursor.step > 0, self._stream.state_dict(), self._shared.get()["seek"]
        if is_placed and not self._options.get("global_batch_size"):
            raise UsageError(
                "this dataset was moved to a step before Lightning started its processes, when its global batch "
                "wasn't known. Pass global_batch_size, or make it in train_dataloader()."
            )
        self._open(rank=place[0], world_size=place[1])
        if is_placed:
            self._stream.load_state_dict(state)
            self._save(seek=seek)

    def _catch_up(self, loop: Any) -> None:
        """Resumed at an epoch's end, Lightning may not give the loader its state, and a plain loader has none."""
        states, cursor = getattr(loop, "_combined_loader_states_to_load", []), internals(self._stream)[1]
        if len(states) == 1 and "order_version" in (state := find_state(states[0])):
            self.load_state_dict(state)
        elif (cursor.phase, cursor.step) == ("placed", 0):
            self.set_epoch(loop.epoch_progress.current.processed * (cursor.epochs or 1))

    def _resumed_in_lightning(self, length: int) -> Iterator[dict[str, Any]]:
        """The rest of one of its epochs, or at the end of one the next.

        There, Lightning takes from this loop a whole epoch, or else one batch or none before it starts another.
        """
        batcher, cursor = internals(self._stream)
        steps = cursor.step - cursor.calendar.start_of(cursor.first_epoch)
        done = (steps * batcher.samples_per_step + cursor.samples_in_step) // batcher.local.batch_size
        if done == length:
            cursor.phase = "finished"
        in_worker, rest = bool(get_worker_info()), length - done % length
        for number, batch in enumerate(islice(self._begin_loop(), rest), 1):
            if number == rest or (in_worker and done != length):
                self._save(in_worker=in_worker, seek=None)
            elif not in_worker:  # a worker reads ahead, and can't tell what was taken
                self._save(phase="loaded", seek=None)
            yield batch

    def _save(self, *, in_worker: bool = False, **changes: Any) -> None:
        _, cursor = internals(self._stream)
        own = {"state": self._stream.state_dict(), "phase": cursor.phase, "in_worker": in_worker}
        self._shared.set(**self._shared.get() | own | changes)

    def _restore(self) -> None:
        saved, (_, cursor) = self._shared.get(), internals(self._stream)
        self._stream.load_state_dict(saved["state"])
        if saved["seek"] is None:
            cursor.phase = saved["phase"]
        else:
            self._stream.seek(saved["seek"])


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def _check_ranks_agree(state: dict[str, Any]) -> None:
    states: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(states, state)
    for rank, other in enumerate(states):
        if other["data"] != states[0]["data"]:
            versions = [", ".join(str(part["version"]) for part in s["data"]) for s in (states[0], other)]
            raise UsageError(
                f"ranks 0 and {rank} opened different data: versions {versions[0]} and {versions[1]}. "
                "Give every rank the same, with Dataset(url, version=N)."
            )
        if other["settings"] != states[0]["settings"]:
            raise UsageError(
                f"ranks 0 and {rank} have different settings: {states[0]['settings']} and {other['settings']}. "
                "Give every rank the same; the stream does the dividing."
            )


def _as_tensor(values: Array) -> Any:
    return torch.from_numpy(values) if values.dtype.kind in "biuf" else values.tolist()


def arguments_of(dataset: StreamDataset) -> tuple[Mix, dict[str, Any], Stream]:
    """What it was made from, and its stream."""
    return dataset._source, dict(dataset._options), dataset._stream  # noqa: SLF001
