"""`Middleware`: what an ASGI application needs in order to call aiotensor from its handlers.

A web server owns the loop, goes on with a request whose client has gone, and answers every error
with 500. So requests share torch's modes, work that nobody waits for keeps the workers busy, and a
client can't tell when to retry. The middleware sees to all three, for any framework.

The invariant: a request is cancelled only while its client still lacks part of the response. What
follows a response, such as a background task, always runs.
"""

import asyncio
import json
import logging
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Generator, MutableMapping
from contextlib import AsyncExitStack, suppress
from math import inf
from typing import Any, Self, TypeAlias

import anyio

from aiotensor._errors import DeadlineExceeded, Overloaded, PeerLost
from aiotensor._futures.runtime import runtime

__all__ = ["Middleware", "describe"]

_Message: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[_Message]]
_Send: TypeAlias = Callable[[_Message], Awaitable[None]]
_App: TypeAlias = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_ANSWERS = {
    Overloaded: (429, "overloaded", "the workers are at their limit: retry later"),
    PeerLost: (503, "worker_lost", "the worker was lost: retry later"),
    DeadlineExceeded: (504, "deadline_exceeded", "the worker did not answer in time"),
}
_CLIENT_GONE = 499
"""nginx's status for it. Only outer middleware, which expects some response, ever sees it."""
_READ_AHEAD = 1 << 16
"""Bytes of a body that are taken before the application asks: as many as uvicorn buffers itself."""
_REASON = "the HTTP client has gone"

_log = logging.getLogger("aiotensor")


class Middleware:
    """Wraps an ASGI application: `app.add_middleware(Middleware)`, or `Middleware(app)`.

    - The lifespan, every request and every WebSocket run inside `aiotensor.runtime()`.
    - A request whose client has gone is cancelled, and so are the calls that it awaits. It is
      cancelled once, so `finally` blocks may await, and never inside one of anyio's shields.
    - `Overloaded`, `PeerLost` and `DeadlineExceeded` are answered with 429, 503 and 504, unless
      the application handles them itself or has begun its response.
    """

    def __init__(self, app: _App) -> None:
        self.app = app
        self._loops: list[asyncio.AbstractEventLoop] = []
        """Those on which a lifespan holds the runtime."""

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        loop = asyncio.get_running_loop()
        if scope["type"] == "lifespan":
            async with runtime():
                self._loops.append(loop)
                try:
                    await self.app(scope, receive, send)
                finally:
                    self._loops.remove(loop)
        elif loop in self._loops:
            await self._serve(scope, receive, send)
        else:
            async with AsyncExitStack() as stack:
                # The entering task's device becomes the whole loop's, which a request's must not.
                await asyncio.create_task(stack.enter_async_context(runtime()))
                await self._serve(scope, receive, send)

    def _serve(self, scope: _Message, receive: _Receive, send: _Send) -> Awaitable[None]:
        if scope["type"] == "http":
            return _Exchange(scope, receive, send).run(self.app)
        return self.app(scope, receive, send)


def describe(error: BaseException | None) -> tuple[int, dict[str, Any]] | None:
    """The status and JSON body with which `Middleware` answers `error`; None if it doesn't.

    The body has the shape of OpenAI's errors. It leaves out the error's own text, which names
    addresses and paths. A group is answered as its first error, if all of its errors have answers.
    """
    if isinstance(error, BaseExceptionGroup):
        answers = [describe(each) for each in error.exceptions]
        return answers[0] if all(answers) else None
    for kind, (status, code, message) in _ANSWERS.items():
        if isinstance(error, kind):
            fields = {"message": message, "type": "server_error", "param": None, "code": code}
            return status, {"error": fields}
    return None


class _Exchange:
    """One HTTP request and its response.

    A server reports a disconnection only through `receive`, behind the body. So one task makes all
    the calls to that, and the application gets the messages from it.
    """

    def __init__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._cancellation = _Cancellation()
        self._watcher: asyncio.Task[None] | None = None
        self._inbox: deque[_Message] = deque()
        self._changed = asyncio.Event()
        """A message has entered or left `_inbox`, or `_watcher` has ended."""
        self._last: _Message | Exception | None = None
        """The disconnection, or what the server's `receive` raised."""
        self._started = False
        self._unsent = inf
        """Bytes that the client still expects."""
        self._held: list[_Message] = []

    async def run(self, app: _App) -> None:
        # The first `receive` tells such a client to upload, which is the application's decision.
        if not any(name == b"expect" for name, _ in self._scope.get("headers", ())):
            self._watcher = asyncio.create_task(self._watch())
        try:
            finished = await self._cancellation.run(app(self._scope, self.receive, self.send))
        except Exception as error:
            if self._started or (answer := describe(error)) is None:
                await self._release()
                raise
            _log.info("a request was answered with %d: %r", answer[0], error)
            await self._respond(*answer)
        else:
            await self._release()
            if not finished and not self._started:
                await self._respond(_CLIENT_GONE, {"error": {"message": _REASON}})
        finally:
            if self._watcher is not None:
                self._watcher.cancel()

    # The request

    async def _watch(self) -> None:
        try:
            while (message := await self._receive())["type"] != "http.disconnect":
                self._inbox.append(message)
                self._changed.set()
                while message.get("more_body") and self._unread() >= _READ_AHEAD:
                    await self._change()
            self._last = message
            if self._unsent > 0:  # Servers also report a disconnection once the response is whole.
                self._cancellation.cancel()
        except Exception as error:
            self._last = error
        self._changed.set()

    def _unread(self) -> int:
        return sum(len(message.get("body", b"")) for message in self._inbox)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def receive(self) -> _Message:
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._watch())
        while not self._inbox:
            if isinstance(self._last, Exception):
                raise self._last
            if self._last is not None:
                return self._last
            await self._change()
        self._changed.set()
        return self._inbox.popleft()

    # The response

    async def send(self, message: _Message) -> None:
        # Starlette sends its 500 while it handles the error, and only then raises that to whatever
        # wraps it. So such a response waits, until it is known whether the error follows.
        if self._held or (message.get("status") == 500 and describe(sys.exception())):
            self._held.append(message)
        else:
            await self._forward(message)

    async def _release(self) -> None:
        for message in self._held:
            await self._forward(message)

    def _forward(self, message: _Message) -> Awaitable[None]:
        kind = message["type"]
        if kind == "http.response.start":
            self._started = True
            message["headers"] = headers = list(message.get("headers", ()))
            for name, value in headers:
                if name == b"content-length" and value.isdigit():
                    self._unsent = int(value)
            if self._scope["method"] == "HEAD" or message["status"] in (204, 304):
                self._unsent = 0
        elif message.get("more_body"):
            self._unsent -= len(message.get("body", b""))
        elif self._started and kind != "http.response.push":
            self._unsent = 0
        return self._send(message)

    async def _respond(self, status: int, value: object) -> None:
        body = json.dumps(value).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        if status in (429, 503):
            headers.append((b"retry-after", b"1"))  # The shortest wait that the header can ask for.
        with suppress(OSError):  # How a server may say that the client has gone.
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
            await self._send({"type": "http.response.body", "body": body})


class _Cancellation:
    """Cancels a coroutine when anyio would, but once, as asyncio does.

    An application has code of both kinds. `Task.cancel` would break anyio's shields, and so close
    a dependency under the thread that still uses it. A cancel scope would cancel every later await,
    and so the cleanup in each `finally`. So a scope chooses the moment, and is then shut out.
    """

    def __init__(self) -> None:
        self._scope, self._inner = anyio.CancelScope(), anyio.CancelScope()
        task = asyncio.current_task()
        assert task is not None
        self._task = task

    async def run(self, work: Awaitable[None]) -> bool:
        """Await `work` in this task. False if `cancel` ended it."""
        self._steps = work.__await__()
        others = self._task.cancelling()
        try:
            with self._scope, self._inner:
                await self
        except asyncio.CancelledError:
            if not self._inner.shield or self._task.cancelling() > others:
                raise
            return False
        return not self._scope.cancelled_caught

    def cancel(self) -> None:
        before = self._task.cancelling()
        self._scope.cancel(_REASON)
        # The task may be waiting for other tasks, which a second cancellation would reach too.
        self._inner.shield = self._task.cancelling() > before

    # Awaiting this awaits `work`, and shows it each exception that the task throws in.

    def __await__(self) -> Generator[Any, None, None]:
        return self  # type: ignore[return-value]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._steps.send(None)

    def close(self) -> None:
        self._steps.close()

    def throw(self, error: BaseException, *_: object) -> Any:
        if isinstance(error, asyncio.CancelledError) and _REASON in str(error):
            self._inner.shield = True
            error = asyncio.CancelledError(_REASON)  # Older anyio's groups swallow its own.
        return self._steps.throw(error)
