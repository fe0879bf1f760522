"""What a process keeps loaded from one shard to the next: a tokenizer, a model, the user's function.

Each thing has a slot, which is named for the stage that owns it. A slot holds one version of its thing, so a worker
that outlives a build doesn't gather the models of every build that it has served.
"""

import threading
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

T = TypeVar("T")


class Slot(NamedTuple):
    """The name under which a stage keeps one loaded thing."""

    stage: str
    name: str


@dataclass
class _Entry:
    version: Hashable
    values: list[Any] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


class WorkerCache:
    """Loads each thing once. `version` is whatever changes when the thing does, such as the hash of its file."""

    def __init__(self) -> None:
        self._entries: dict[Slot, _Entry] = {}
        self._lock = threading.Lock()

    def shared(self, slot: Slot, version: Hashable, load: Callable[[], T]) -> T:
        """Return the one value that all threads use. While it loads, the other threads wait for it."""
        entry = self._entry(slot, version)
        with entry.lock:
            if not entry.values:
                entry.values.append(load())
            return cast(T, entry.values[0])

    @contextmanager
    def borrowed(self, slot: Slot, version: Hashable, load: Callable[[], T]) -> Iterator[T]:
        """Lend out a value that only one thread may use at a time. If all are in use, another is loaded."""
        entry = self._entry(slot, version)
        with entry.lock:
            value = entry.values.pop() if entry.values else None
        if value is None:
            value = load()
        try:
            yield value
        finally:
            with entry.lock:
                entry.values.append(value)

    def forget(self, slot: Slot) -> None:
        with self._lock:
            self._entries.pop(slot, None)

    def keep_only(self, stages: Collection[str]) -> None:
        """Let go of what other stages have loaded, since the memory budget of the shard in hand doesn't count it."""
        with self._lock:
            self._entries = {slot: entry for slot, entry in self._entries.items() if slot.stage in stages}

    def _entry(self, slot: Slot, version: Hashable) -> _Entry:
        with self._lock:
            entry = self._entries.get(slot)
            if entry is None or entry.version != version:
                entry = self._entries[slot] = _Entry(version)
            return entry


worker_cache = WorkerCache()
"""This process's cache. The tokenizer's slot is `Slot("encode", ...)`, after the stage that uses it."""
