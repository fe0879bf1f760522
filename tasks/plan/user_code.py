"""Run the user's functions for planning, previews and estimates, under the limits that they have on a worker."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from shardmill.common.child import ChildDied, ChildTooLarge, call_in_child
from shardmill.common.text import format_size, parse_size
from shardmill.errors import ShardmillError, UsageError
from shardmill.options import Job, RunOptions
from shardmill.options.read import PASSED_FUNCTIONS
from shardmill.pipeline.user_function import TRANSFORMING, UserFunction, load_named_function, pickle_transform

T = TypeVar("T")


def find_transform(job: Job) -> UserFunction | None:
    """Return the job's transform. A named one is loaded once, so that a mistake shows before any worker starts."""
    name = job.read.transform
    version = job.read.transform_version
    if not name:
        return None
    if name in PASSED_FUNCTIONS:
        return pickle_transform(name, version)
    return call_user_code(job.run, partial(load_named_function, name, version), TRANSFORMING.title)


def call_user_code(run: RunOptions, function: Callable[[], T], title: str) -> T:
    """Call a function that loads or runs the user's, in a process that can be stopped. Errors use its `title`."""
    memory = parse_size(run.worker_memory)
    try:
        return call_in_child(function, title, memory=memory, timeout=run.stall_timeout)
    except ChildTooLarge:
        remedy = "Raise that, or pass a lower --transform-batch-size" if title == TRANSFORMING.title else "Raise that"
        raise UsageError(
            f"{title} needs more than --worker-memory, which is {format_size(memory)}. {remedy}."
        ) from None
    except ChildDied as death:
        raise ShardmillError(
            f"{title} ended its process, with the status {death}. Try it on the first records by itself."
        ) from None
