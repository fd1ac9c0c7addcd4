"""Opening and closing, as servers, peers, pools, jobs and remote objects all do it.

Each may be used with `async with`, or be awaited and later closed by any task. So none of them
owns a task group or a cancel scope, which only the task that entered it may leave. Closing has a
deadline, and cancelling it leaves no connection open.
"""

import asyncio
from collections.abc import Collection, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from aiotensor._futures.entry import running_loop

T = TypeVar("T", bound=AbstractAsyncContextManager[Any, None])

CLEANUP_GRACE = 1.0
"""Seconds that cancelled work gets to clean up, when nobody can wait for it any longer.

The manual promises this second, which is a choice: enough for a `finally`, short for a person.
"""


class Opening(Coroutine[Any, Any, T]):
    """A coroutine whose result can also be entered directly: `async with connect(...) as peer`."""

    __slots__ = ("_coroutine", "_name", "_opened")

    def __init__(self, name: str, coroutine: Coroutine[Any, Any, T]) -> None:
        self._name = name
        self._coroutine = coroutine
        # Python's "was never awaited" warning goes by this name.
        coroutine.__qualname__ = name  # type: ignore[attr-defined]

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *args: Any) -> Any:
        return self._coroutine.throw(*args)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, T]:
        try:
            running_loop(self._name)
        except RuntimeError:
            self.close()
            raise
        return self._coroutine.__await__()

    async def __aenter__(self) -> T:
        self._opened = await self
        return self._opened

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._opened.__aexit__(*exc_info)

    @property
    def advice(self) -> str:
        call = f"{self._name}(...)"
        return f"{call} was not awaited: write `x = await {call}` or `async with {call} as x`"

    if not TYPE_CHECKING:  # A forgotten `await` gets advice, and type checkers still see it.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"no attribute {name!r}, because {self.advice}")

        def __getitem__(self, key: object) -> NoReturn:
            raise TypeError(self.advice)

        def __enter__(self) -> NoReturn:
            self.close()
            raise TypeError(self.advice)

        __exit__ = None


class Connection(Protocol):
    """Either end of a connection: a `Caller` or a `Callee`."""

    closed: "asyncio.Future[None]"

    def drain(self) -> None:
        """Take no new requests, and close once those in flight are over."""

    def abort(self, reason: str) -> None:
        """Close now."""


async def close_all(connections: Collection[Connection], timeout: float, reason: str) -> None:
    """Drain for at most `timeout` seconds, then abort. Cancelling this aborts at once."""
    connections = list(connections)
    if not connections:
        return
    closed = [connection.closed for connection in connections]
    try:
        for connection in connections:
            connection.drain()
        if timeout > 0:
            await asyncio.wait(closed, timeout=timeout)
    finally:
        for connection in connections:
            connection.abort(reason)
    await asyncio.wait(closed, timeout=CLEANUP_GRACE)
