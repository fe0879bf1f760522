"""Have the embedded Prefect server try a request again when its database is busy.

SQLite takes one writer at a time, and fails a transaction that has read before another one wrote. Prefect rolls that
back and answers 503. Its Python client then asks again, but its UI shows "Unknown error".
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_TRY_SECONDS = 20.0
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.3


class RetryWhenBusy:
    """An ASGI application that passes each request on to another, until that doesn't answer 503 or time is up."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._one_at_a_time = asyncio.Lock()  # Requests that are tried again would otherwise keep failing each other.

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        received: list[Message] = []
        if await self._answer_unless_busy(scope, _replaying(received, receive), send):
            return
        deadline = time.monotonic() + _TRY_SECONDS
        pause = _FIRST_PAUSE
        async with self._one_at_a_time:
            while time.monotonic() < deadline:
                if await self._answer_unless_busy(scope, _replaying(received, receive), send):
                    return
                await asyncio.sleep(random.uniform(0, pause))
                pause = min(2 * pause, _LONGEST_PAUSE)
        await self._app(scope, _replaying(received, receive), send)

    async def _answer_unless_busy(self, scope: Message, receive: Receive, send: Send) -> bool:
        is_busy = False

        async def send_unless_busy(message: Message) -> None:
            nonlocal is_busy
            if message["type"] == "http.response.start":
                is_busy = message["status"] == HTTPStatus.SERVICE_UNAVAILABLE
            if not is_busy:
                await send(message)

        try:
            await self._app(dict(scope), receive, send_unless_busy)  # Routing changes the scope.
        except Exception:
            if not is_busy:  # After it has answered, Starlette raises the error again.
                raise
        return not is_busy


def _replaying(received: list[Message], receive: Receive) -> Receive:
    """Return a `receive` that first gives the messages that earlier tries have taken, and adds new ones to those."""
    to_replay = list(received)

    async def receive_again() -> Message:
        if to_replay:
            return to_replay.pop(0)
        received.append(await receive())
        return received[-1]

    return receive_again
