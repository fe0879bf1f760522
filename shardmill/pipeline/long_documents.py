"""Stop at a document that is too long for the worker's memory, before the worker dies of it."""

from shardmill.common.text import format_size, size_flag
from shardmill.errors import TooLargeError
from shardmill.format.arrays import Array
from shardmill.options.budget import CURATION_COPIES, Budget
from shardmill.records.batch import Origins


def check_room(budget: Budget, origins: Origins, row: int, *, size: int, memory: int, purpose: str) -> None:
    """Raise unless there is room for the `memory` that one document takes. `purpose` is a verb, such as "tokenize"."""
    if budget.has_room(memory):
        return
    needed = budget.needed(memory)
    cause = (
        f"has a document of {format_size(size)} at {origins.place(row)}, which needs about {format_size(needed)} to "
        f"{purpose}. Pass --worker-memory {size_flag(needed)}, or reject such records with a lower --max-record-size."
    )
    raise TooLargeError({origins.url(row): cause})


def check_room_to_judge(budget: Budget, origins: Origins, sizes: Array) -> None:
    if not len(sizes):
        return
    longest = int(sizes.argmax())
    size = int(sizes[longest])
    check_room(budget, origins, longest, size=size, memory=CURATION_COPIES * size, purpose="judge")
