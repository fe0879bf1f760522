"""A look at the call stack, for guards that stop a library from using a stream in a way that would lose samples.

What is found here may only decide whether an error is raised. It must never change which batches are delivered.
The guards that concern only `StreamDataset` are in `shardmill.integrations.guards`.
"""

import inspect
from collections.abc import Iterator
from types import FrameType

from shardmill.errors import UsageError

ACCELERATE_LOADERS = "accelerate.data_loader"
_DIVIDING_CLASSES = ("DataLoaderDispatcher", "IterableDatasetShard")


def calling_frames() -> Iterator[FrameType]:
    """Yield the frames of the call stack, from the innermost outwards.

    A loader worker that was forked also has the frames that its parent had at the fork.
    """
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_in(frame: FrameType, *modules: str) -> bool:
    """Return whether the frame runs code of one of these modules, or of a module inside one of them."""
    name = str(frame.f_globals.get("__name__"))
    return any(name == module or name.startswith(f"{module}.") for module in modules)


def refuse_second_division(world_size: int) -> None:
    """Raise if Accelerate is sharing out among its processes a stream that is one process's share already."""
    if world_size == 1:
        return
    for frame in calling_frames():
        if is_in(frame, ACCELERATE_LOADERS) and _divides(frame.f_locals.get("self")):
            raise UsageError(
                f"this stream is one process's share of {world_size}, and Accelerate would divide it again, so that "
                "most samples were never seen. Use shardmill.transformers.Trainer in place of transformers.Trainer. "
                "In a loop of your own, leave the loader out of accelerator.prepare, and move each batch to the device."
            )


def _divides(loader: object) -> bool:
    """Return whether this object of Accelerate's, or the dataset that it wraps, divides what it reads."""
    dataset = getattr(loader, "dataset", None)
    return type(loader).__name__ in _DIVIDING_CLASSES or type(dataset).__name__ in _DIVIDING_CLASSES
