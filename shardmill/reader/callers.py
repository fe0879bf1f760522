"""Which training library is calling. Some of them change what a stream must do, and tell it nothing."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from shardmill.errors import UsageError

_DIVIDERS = ("DataLoaderDispatcher", "IterableDatasetShard")


def refuse_second_division(world_size: int) -> None:
    """Accelerate shares an iterable out among the processes, and a stream is one process's share already."""
    for frame in _frames_of("accelerate.data_loader") if world_size > 1 else ():
        loader = frame.f_locals.get("self")
        if any(type(part).__name__ in _DIVIDERS for part in (loader, getattr(loader, "dataset", None))):
            raise UsageError(
                f"this stream is one process's share of {world_size}, and Accelerate would divide it again, so that "
                "most samples were never seen. Use shardmill.transformers.Trainer in place of transformers.Trainer. "
                "In a loop of your own, leave the loader out of accelerator.prepare, and move each batch to the device."
            )


def is_under_accelerate() -> bool:
    return any(_frames_of("accelerate.data_loader"))


def lightning_loop() -> Any:
    """The loop of Lightning's that is calling, if any."""
    loops = (frame.f_locals.get("self") for frame in _frames_of("lightning.pytorch.loops", "pytorch_lightning.loops"))
    return next((loop for loop in loops if hasattr(loop, "trainer")), None)


def hugging_face_loop() -> tuple[Any, int | None]:
    """The Trainer that is calling in order to train, if any, and its epoch once it has begun one."""
    frames = {frame.f_code.co_name: frame.f_locals for frame in _frames_of("transformers.trainer")}
    if "train" not in frames or "evaluate" in frames or "predict" in frames:
        return None, None
    return frames["train"]["self"], frames.get("_inner_training_loop", {}).get("epoch")


def _frames_of(*modules: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).startswith(modules):
            yield frame
