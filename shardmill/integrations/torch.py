"""`StreamDataset`, a stream for PyTorch. The adapters for Lightning and Hugging Face build on it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.errors import UsageError
from shardmill.format.columns import ATTENTION_MASK, CHOSEN, INPUT_IDS, LABELS, POSITION_IDS, REJECTED
from shardmill.integrations import guards
from shardmill.integrations.decoding import Decode, Decoder, Dtypes, as_tensors
from shardmill.integrations.ranks import check_ranks_agree, is_distributed, replica_in
from shardmill.integrations.shared_stream import SharedStream
from shardmill.reader.callers import refuse_second_division
from shardmill.reader.core import StreamCore
from shardmill.reader.cursor import Phase
from shardmill.reader.dataset import Dataset, Url
from shardmill.reader.mix import Mix, as_mix
from shardmill.reader.stream import DEFAULT_TIMEOUT, Stream, open_within

_INT64_COLUMNS = (INPUT_IDS, ATTENTION_MASK, LABELS, POSITION_IDS)


class StreamDataset(IterableDataset):  # type: ignore[misc]
    """A `shardmill.Stream` of tensors, with the same arguments. Use it with `DataLoader(batch_size=None)`.

    Rank and world size come from torch.distributed unless given. Each loop runs the next `epochs` epochs.
    To checkpoint, use torchdata's StatefulDataLoader and its `state_dict`. Lightning takes it in a
    `shardmill.lightning.StreamLoader`.

    Args:
        group: The data-parallel process group, or a device mesh. The processes of one replica get the same batches.
        decode: A function that takes each batch, and returns what the loop gets in its place.
        num_workers: The processes that run `decode`. They take the place of a DataLoader's own.
        multiprocessing_context: How those are started, as for a DataLoader.
    """

    def __init__(
        self,
        dataset: Dataset | Mix | Url,
        batch_size: int = 8,
        seq_len: int | None = None,
        *,
        group: Any = None,
        decode: Decode | None = None,
        num_workers: int = 0,
        multiprocessing_context: str | None = None,
        **options: Any,
    ) -> None:
        if num_workers and not decode:
            raise UsageError("num_workers is for a decode function. The stream itself reads on threads.")
        mix = open_within(options.get("timeout") or DEFAULT_TIMEOUT, lambda: as_mix(dataset))
        self._source = DatasetSource(mix, options | {"batch_size": batch_size, "seq_len": seq_len}, group)
        self._decoder = None
        if decode:
            self._decoder = Decoder(decode, num_workers, multiprocessing_context)
            self._source.decoding = {
                "decode": decode,
                "num_workers": num_workers,
                "multiprocessing_context": multiprocessing_context,
            }
        self._is_read_by_accelerate = False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._check_reader()
        worker = get_worker_info()
        if worker and self._decoder and (self._decoder.num_workers or worker.num_workers > 1):
            raise UsageError(
                "only one of a DataLoader's own workers would run decode. Give the DataLoader none, and pass "
                f"num_workers={self._decoder.num_workers or worker.num_workers} to the StreamDataset."
            )
        # Worker 0 does all the reading, on threads. Sharing it out would fetch the data several times.
        if worker and worker.id > 0:
            return iter(())
        self._is_read_by_accelerate = worker is None and guards.is_called_by_accelerate()
        shared = self._source.shared
        dtypes = _int64_dtypes(shared.core)
        if self._decoder:
            return shared.begin_loop(partial(self._decoder.run, shared.core, dtypes=dtypes))
        return shared.begin_loop(partial(_run_as_tensors, shared.core, dtypes=dtypes))

    def __len__(self) -> int:
        guards.refuse_lightning_without_adapter(finds_own_rank=self._source.finds_own_rank)
        return len(self._source.shared.stream)

    def __getstate__(self) -> dict[str, Any]:
        self._check_reader()  # A worker that is spawned can't see who started it, so the check is made for it here.
        return dict(vars(self))

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop start at this epoch, unless a state from that very loop was just loaded."""
        shared = self._source.shared
        refuse_second_division(shared.core.world_size)
        guards.refuse_overlapping_loops(shared.core.cursor.epochs)
        shared.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Go to a global batch. With loader workers, this holds from the next loop on."""
        self._source.shared.seek(step)

    def continue_from(self, state: Mapping[str, Any]) -> dict[str, int]:
        """Do what `Stream.continue_from` does. The state may also be a StatefulDataLoader's."""
        return self._source.shared.continue_from(state)

    def state_dict(self) -> dict[str, Any]:
        """Return the stream's state. It is refused if a loader has read ahead of the training loop."""
        shared = self._source.shared
        if get_worker_info() is None and shared.position.is_read_by_worker:
            raise UsageError(
                "loader workers read ahead, so the dataset can't tell which batches the loop has received. "
                "Use torchdata's StatefulDataLoader, and save its state_dict()."
            )
        if self._is_read_by_accelerate and shared.core.cursor.phase is Phase.RUNNING:
            raise UsageError(
                "Accelerate's loader reads a batch ahead, so the dataset can't tell which the loop has received. "
                "Leave the loader out of accelerator.prepare, or use shardmill.transformers.Trainer."
            )
        return shared.stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, with the version of the data that it was saved on."""
        worker = get_worker_info()
        if worker is None or worker.id == 0:  # The other workers read nothing, so their states are out of date.
            self._source.shared.load_state_dict(state_dict)

    def stats(self) -> dict[str, Any]:
        """Return `Stream.stats` for this process. With loader workers, the reading happens in theirs."""
        return self._source.shared.stream.stats()

    def _check_reader(self) -> None:
        """Raise if the library that is about to read this dataset would train on the wrong batches."""
        shared = self._source.shared
        refuse_second_division(shared.core.world_size)
        guards.refuse_lightning_without_adapter(finds_own_rank=self._source.finds_own_rank)
        guards.refuse_stacked_batches(self)
        guards.refuse_resume_at_earlier_epoch(shared)


class DatasetSource:
    """What a `StreamDataset` was made from, and the stream that it reads. Adapters get it from `source_of`."""

    def __init__(self, mix: Mix, options: dict[str, Any], group: Any) -> None:
        self.mix = mix
        self.options = options  # These are the arguments of `Stream`, as the user gave them.
        self.decoding: dict[str, Any] = {}  # These are the dataset's own arguments for `decode`, if it has one.
        has_rank = options.get("rank") is not None or options.get("world_size") is not None
        if has_rank and group is not None:
            raise UsageError("the group gives the rank and the world size. Leave those out.")
        self.finds_own_rank = not has_rank and group is None
        if group is not None or (self.finds_own_rank and is_distributed()):
            replica = replica_in(group)
            self.shared = self._open_as(replica.rank, replica.world_size)
            for each_group in replica.groups:
                check_ranks_agree(self.shared.stream.state_dict(), each_group)
            if group is not None:
                self.options |= {"rank": replica.rank, "world_size": replica.world_size}
        else:
            self.shared = SharedStream(Stream(mix, **options))

    def change_rank(self, rank: int, world_size: int) -> None:
        """Open the stream again for another rank. It keeps its position, if it has been moved."""
        earlier = self.shared
        self.shared = self._open_as(rank, world_size)
        if earlier.core.cursor.step == 0:
            return
        self.shared.load_state_dict(earlier.stream.state_dict())
        pending_seek = earlier.position.pending_seek
        if pending_seek is not None:
            self.shared.seek(pending_seek)

    def _open_as(self, rank: int, world_size: int) -> SharedStream:
        options: dict[str, Any] = self.options | {"rank": rank, "world_size": world_size}
        return SharedStream(Stream(self.mix, **options))


def source_of(dataset: StreamDataset) -> DatasetSource:
    """Return the dataset's internal interface. This is a function so that the class gains no public member."""
    return dataset._source  # noqa: SLF001


def _int64_dtypes(core: StreamCore) -> dict[str, np.dtype[Any]]:
    """Return the type of each array that PyTorch's embeddings and losses need as int64."""
    names = list(_INT64_COLUMNS)
    if core.catalogs[0].other_ids:  # Preference data has each of them once for each answer.
        names += [side + name for side in (CHOSEN, REJECTED) for name in _INT64_COLUMNS]
    integers = {name for name, spec in core.specs.items() if spec.dtype.kind in "iu"}
    return {name: np.dtype(np.int64) for name in names if name in integers}


def _run_as_tensors(core: StreamCore, loop: int, dtypes: Dtypes) -> Iterator[dict[str, Any]]:
    return (as_tensors(batch) for batch in core.batcher.run(core.cursor, loop, dtypes))
