"""What a user may give a trainer as a dataset, and how its settings meet the trainer's arguments."""

import os
from collections.abc import Mapping
from typing import Any

from shardmill.errors import UsageError
from shardmill.integrations.ranks import is_distributed
from shardmill.integrations.torch import StreamDataset, source_of
from shardmill.reader.dataset import Dataset
from shardmill.reader.mix import Mix, as_mix
from shardmill.reader.stream import Stream

_STREAMED_TYPES = (str, os.PathLike, Dataset, Mix, StreamDataset)


def is_streamed(source: Any) -> bool:
    """Return whether shardmill reads this dataset, or any in this dict of them. A `Stream` is refused."""
    sources = each_source(source)
    if any(isinstance(one, Stream) for one in sources):
        raise UsageError("a trainer takes no Stream. Pass the URL, or a shardmill.torch.StreamDataset in its place.")
    return any(isinstance(one, _STREAMED_TYPES) for one in sources)


def each_source(source: Any) -> list[Any]:
    """Return the datasets in a trainer's argument, which is one dataset or a dict of them by name."""
    return list(source.values()) if isinstance(source, dict) else [source]


def mix_of(source: Any) -> Mix:
    """Return the data of a URL, a Dataset, a Mix or a StreamDataset."""
    return source_of(source).mix if isinstance(source, StreamDataset) else as_mix(source)


def given_options(source: Any) -> dict[str, Any]:
    """Return the arguments that the user has given a StreamDataset. Any other source has none."""
    if not isinstance(source, StreamDataset):
        return {}
    return source_of(source).options | source_of(source).decoding


def decoding_options(given: Mapping[str, Any], args: Any) -> dict[str, Any]:
    """Return the workers for a StreamDataset's `decode`: its own, or else those of the `TrainingArguments`."""
    if not given.get("decode"):
        return {}
    return {
        "num_workers": given["num_workers"] or args.dataloader_num_workers,
        "multiprocessing_context": given["multiprocessing_context"] or args.dataloader_multiprocessing_context,
    }


def trainer_rank(args: Any) -> dict[str, Any]:
    """Return this process's rank and world size in the `TrainingArguments`, as arguments of `Stream`."""
    return {"rank": args.process_index, "world_size": args.world_size}


def rank_options(args: Any) -> dict[str, Any]:
    """Return the rank and world size to make a StreamDataset with.

    Under torch.distributed they are None, since a dataset that finds its own rank also checks that all ranks have
    opened the same version.
    """
    if is_distributed():
        return {"rank": None, "world_size": None}
    return trainer_rank(args)


def check_agreement(given: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    """Raise if the user has given a StreamDataset a setting that the trainer's arguments contradict."""
    for name, value in required.items():
        if value is not None and given.get(name) not in (None, value):
            raise UsageError(
                f"the StreamDataset has {name}={given[name]}, and the trainer's arguments come to {value}. "
                "Make them agree, or pass the dataset's URL, and the trainer sets all of that."
            )
