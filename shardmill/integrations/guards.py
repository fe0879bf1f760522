"""Errors for a `StreamDataset` that a trainer reads without shardmill's adapter, where its batches would be wrong.

A trainer tells a dataset nothing of itself, so these guards look at the call stack. What they find may only decide
whether an error is raised. A dataset that the user's own code reads within a trainer, such as a probe set in a
callback, is never refused.
"""

from itertools import pairwise
from typing import Any

from shardmill.errors import UsageError
from shardmill.integrations.ranks import is_distributed
from shardmill.integrations.shared_stream import SharedStream
from shardmill.reader.callers import ACCELERATE_LOADERS, calling_frames, is_in
from shardmill.reader.cursor import Phase

_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LIGHTNING_LOOPS = [f"{package}.loops" for package in _LIGHTNING_PACKAGES]
_LIGHTNING_FETCHERS = [f"{loops}.fetchers" for loops in _LIGHTNING_LOOPS]
_LIGHTNING_EVALUATION = [f"{loops}.{name}_loop" for loops in _LIGHTNING_LOOPS for name in ("evaluation", "prediction")]
_LIGHTNING_HOOK_CALLERS = [f"{package}.trainer.call" for package in _LIGHTNING_PACKAGES]
_LIGHTNING_ADAPTER = "shardmill.integrations.lightning"

_STOCK_TRAINER = "transformers.trainer"
_LOADER_METHODS = ("__iter__", "__next__", "set_epoch")
_STACKING_COLLATORS = ("default_data_collator", "DataCollatorWithPadding")
_METHODS_THAT_MAY_UNSTACK = ("get_train_dataloader", "compute_loss", "_prepare_inputs")
_MODEL_TYPES_THAT_TAKE_STACKS = ("gpt2",)


def is_called_by_accelerate() -> bool:
    """Return whether one of Accelerate's loaders, which read a batch ahead, is on the call stack."""
    return any(is_in(frame, ACCELERATE_LOADERS) for frame in calling_frames())


def refuse_lightning_without_adapter(*, finds_own_rank: bool) -> None:
    """Raise if Lightning trains on the dataset without a `StreamLoader`, or evaluates it with a doubtful rank.

    Lightning would read ahead of its checkpoints, and would not give the dataset its state at an epoch's end. It
    also starts its processes after the dataset may have been made, and may give several of them one rank's data.
    """
    for frame in calling_frames():
        # Lightning calls all of the user's hooks from one module, so what is read below that is the user's business.
        if is_in(frame, _LIGHTNING_ADAPTER, *_LIGHTNING_HOOK_CALLERS):
            return
        if is_in(frame, *_LIGHTNING_EVALUATION):
            if finds_own_rank and is_distributed():
                raise _lightning_error("each process might not get its own share of it")
            return
        # The fetchers serve all the loops, so only a frame further out tells which loop this is.
        if is_in(frame, *_LIGHTNING_LOOPS) and not is_in(frame, *_LIGHTNING_FETCHERS):
            raise _lightning_error("a resumed run would repeat or skip batches")


def refuse_stacked_batches(dataset: object) -> None:
    """Raise if `transformers.Trainer` takes each batch for one sample, and its model can't take a stack of them."""
    trainer = _stock_trainer_reading()
    if trainer is None or trainer.train_dataset is not dataset:
        return
    collator = trainer.data_collator
    collator_name = getattr(collator, "__name__", type(collator).__name__)
    if collator_name not in _STACKING_COLLATORS:
        return
    if any(getattr(trainer, method).__module__ != _STOCK_TRAINER for method in _METHODS_THAT_MAY_UNSTACK):
        return
    model = trainer.model
    if not hasattr(model, "get_input_embeddings"):  # This is the user's own module, which may expect stacks.
        return
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in _MODEL_TYPES_THAT_TAKE_STACKS:
        raise UsageError(
            f"a stream gives whole batches, which transformers.Trainer would stack, and {type(model).__name__} "
            "isn't known to take that. Use shardmill.transformers.Trainer in its place."
        )


def refuse_overlapping_loops(epochs: int | None) -> None:
    """Raise if `transformers.Trainer` sets the epoch to the number of its pass, and a pass covers several epochs."""
    if epochs is None or epochs == 1:
        return
    trainer = _stock_trainer_reading()
    if trainer is not None and trainer.state.num_train_epochs > 1:
        raise UsageError(
            f"this StreamDataset has epochs={epochs}, and transformers.Trainer starts each pass over it just one epoch "
            "after the last, so batches would repeat. Leave out epochs, and multiply any num_train_epochs by "
            f"{epochs}. Or use shardmill.transformers.Trainer in its place."
        )


def refuse_resume_at_earlier_epoch(shared: SharedStream) -> None:
    """Raise if `transformers.Trainer` has resumed in a later epoch, and its loader hasn't told the dataset so."""
    epochs = shared.core.cursor.epochs
    if epochs is None:  # The Trainer makes only one pass, and resumes by reading it again from the start.
        return
    trainer = _stock_trainer_reading()
    if trainer is None:
        return
    passes_done = int(trainer.state.epoch or 0)
    right_epoch = passes_done * epochs
    position = shared.position
    if position.phase is Phase.PLACED and position.state["first_epoch"] < right_epoch:
        raise UsageError(
            f"transformers.Trainer is in its epoch {passes_done}, and can't tell this StreamDataset so through your "
            "loader, so an earlier epoch's batches would repeat. Call the dataset's "
            f"set_epoch({right_epoch}) before train(). Or use shardmill.transformers.Trainer in its place."
        )


def _lightning_error(harm: str) -> UsageError:
    return UsageError(
        f"Lightning is reading a StreamDataset without shardmill's adapter, so {harm}. In place of the DataLoader or "
        "StatefulDataLoader, give it shardmill.lightning.StreamLoader(dataset, trainer). In a hook such as "
        "train_dataloader(), the trainer is self.trainer. Existing checkpoints still resume."
    )


def _stock_trainer_reading() -> Any:
    """Return the `transformers.Trainer` whose training loader has led to this call, or None if there is none."""
    for callee, frame in pairwise(calling_frames()):
        if not is_in(frame, _STOCK_TRAINER):
            continue
        # Anything else that the Trainer calls is the user's code, such as a callback or an overridden method.
        is_using_loader = callee.f_code.co_name in _LOADER_METHODS or frame.f_code.co_name == "get_batch_samples"
        if is_using_loader and frame.f_code.co_name != "evaluation_loop":
            return frame.f_locals.get("self")
        return None
    return None
