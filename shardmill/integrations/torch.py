"""Streams for PyTorch."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.errors import UsageError
from shardmill.format.arrays import Array
from shardmill.format.layout import ATTENTION_MASK, INPUT_IDS, LABELS, POSITION_IDS
from shardmill.reader.dataset import Dataset, Url
from shardmill.reader.mix import Mix
from shardmill.reader.stream import Stream, internals

_LONG = (INPUT_IDS, ATTENTION_MASK, LABELS, POSITION_IDS)


class _SharedCursor:
    """A copy of the cursor in shared memory, since loader workers hold only copies of us."""

    def __init__(self, size: int) -> None:
        self._buffer = torch.zeros(size, dtype=torch.uint8).share_memory_()

    def get(self) -> dict[str, Any]:
        value: dict[str, Any] = json.loads(self._buffer.numpy().tobytes().rstrip(b"\0"))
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
        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed := joined and options.get("rank") is None and options.get("world_size") is None:
            options |= {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
        self._stream = Stream(dataset, batch_size, seq_len, **options)
        state = self._stream.state_dict()
        if distributed:
            _check_ranks_agree(state)
        self._shared = _SharedCursor(len(json.dumps(state)) + 4096)
        self._save()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        # Worker 0 does all the reading, on threads. Sharing it out would fetch the data several times.
        if worker and worker.id > 0:
            return iter(())
        self._restore()
        batcher, cursor = internals(self._stream)
        loop = cursor.begin_loop(restart=True)
        self._save(in_worker=bool(worker))
        specs = batcher.collator.specs
        longs = {name: np.dtype(np.int64) for name in _LONG if name in specs and specs[name].dtype.kind in "iu"}
        batches = batcher.run(cursor, loop, longs)
        return ({name: _as_tensor(values) for name, values in batch.items()} for batch in batches)

    def __len__(self) -> int:
        return len(self._stream)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop start at this epoch, unless a state from that very loop was just loaded."""
        self._restore()
        self._stream.set_epoch(epoch)
        self._save()

    def state_dict(self) -> dict[str, Any]:
        if get_worker_info() is None and self._shared.get()["in_worker"]:
            raise UsageError(
                "loader workers read ahead, so the dataset can't tell which batches the loop has received. "
                "Use torchdata's StatefulDataLoader, and save its state_dict()."
            )
        return self._stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if (worker := get_worker_info()) is None or worker.id == 0:
            self._stream.load_state_dict(state_dict)
            self._save()

    def stats(self) -> dict[str, Any]:
        """`Stream.stats` for this process. With loader workers, the reading happens in theirs."""
        return self._stream.stats()

    def _save(self, *, in_worker: bool = False) -> None:
        _, cursor = internals(self._stream)
        self._shared.set(state=self._stream.state_dict(), phase=cursor.phase, in_worker=in_worker)

    def _restore(self) -> None:
        saved, (_, cursor) = self._shared.get(), internals(self._stream)
        self._stream.load_state_dict(saved["state"])
        cursor.phase = saved["phase"]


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
