"""Work that may take longer than a page should. Its page shows the progress, and reloads until it is done."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, wait
from typing import Any

from shardmill.explore import OnProgress

_SECONDS_TO_WAIT = 0.8
_SECONDS_UNWATCHED = 15.0
_RESULTS_HELD = 32


class Work:
    """A function that runs on a thread. It is stopped once no page has asked about it for a while."""

    def __init__(self, function: Callable[[OnProgress], Any]) -> None:
        self.share_done = 0.0
        self.asked_at = time.monotonic()
        self.outcome: Future[Any] = Future()
        threading.Thread(target=self._run, args=[function], daemon=True).start()

    def _run(self, function: Callable[[OnProgress], Any]) -> None:
        try:
            self.outcome.set_result(function(self._on_progress))
        except Exception as error:
            self.outcome.set_exception(error)

    def _on_progress(self, done: int, total: int) -> None:
        self.share_done = done / max(total, 1)
        if time.monotonic() - self.asked_at > _SECONDS_UNWATCHED:
            raise CancelledError


class Background:
    """Holds the latest pieces of work, so that a page that is loaded again finds its own."""

    def __init__(self) -> None:
        self._work: OrderedDict[Hashable, Work] = OrderedDict()
        self._lock = threading.Lock()

    def ask(self, key: Hashable, function: Callable[[OnProgress], Any]) -> dict[str, Any]:
        """Return what a template needs: the `result`, or else None and the `progress`. Raise if the work has failed."""
        with self._lock:
            work = self._work.pop(key, None)
            if work is None or (work.outcome.done() and isinstance(work.outcome.exception(), CancelledError)):
                work = Work(function)
            work.asked_at = time.monotonic()
            self._work[key] = work
            if len(self._work) > _RESULTS_HELD:
                self._work.popitem(last=False)
        if not wait([work.outcome], _SECONDS_TO_WAIT).done:
            return {"result": None, "progress": work.share_done}
        if work.outcome.exception():  # It is shown once, and the next request tries again.
            with self._lock:
                self._work.pop(key, None)
        return {"result": work.outcome.result(), "progress": None}
