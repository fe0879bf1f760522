"""The fields of `TrainingArguments` that decide which samples a stream gives, and those that it can't follow.

The batch sizes, epochs and seeds are read by the loaders themselves, and TRL's own fields are in `trl_base.py`.
"""

from typing import Any

from shardmill.errors import UsageError


def check_arguments(args: Any) -> None:
    """Raise if the arguments ask for batches that a stream doesn't give."""
    if args.world_size == 1:
        return
    if args.accelerator_config.split_batches:
        raise UsageError(
            "accelerator_config has split_batches, and a stream gives each process a whole batch. Leave it out, and "
            f"divide the per_device batch sizes by the {args.world_size} processes."
        )
    if args.eval_use_gather_object:
        raise UsageError("a stream's results are gathered only as tensors. Leave out eval_use_gather_object.")


def required_shuffle(args: Any) -> bool | None:
    """Return whether the training stream must shuffle, or None if a StreamDataset may decide that."""
    strategy = args.train_sampling_strategy
    if strategy == "random":
        return None
    if strategy == "sequential":
        return bool(getattr(args, "shuffle_dataset", False))  # With that, TRL shuffles the dataset itself.
    raise UsageError(
        f'train_sampling_strategy is "{strategy}", which needs the length of every row beforehand. Use "random" or '
        '"sequential". To save padding, build with --pack.'
    )
