"""Coroutines that need no loop: each step runs on whichever thread ended the last wait.

A collective must go on while the loop is blocked in `backward()`, and when its future is cancelled.
"""

import asyncio
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any, TypeVar

from aiotensor._futures.future import Future
from aiotensor._futures.work import Callback, on_own_thread, when_over

T = TypeVar("T")

NOTHING: Callable[[], None] = type(None)
"""What a wait that has no result resumes with."""


@types.coroutine
def suspend(arrange: Callable[[Callback], object]) -> Generator[Any, Any, Any]:
    """Stop until the callback that `arrange` is given is called."""
    return (yield arrange)()


def over(work: Any) -> Awaitable[Any]:
    """Resume when `work` is over, most likely on the backend's thread, which must not be held."""
    return suspend(partial(when_over, work))


class Worker:
    """One coroutine's way to a thread that it may block."""

    _thread = 0

    async def enter(self) -> None:
        if self._thread != threading.get_ident():
            await suspend(lambda resume: on_own_thread(partial(resume, NOTHING)))
            self._thread = threading.get_ident()


async def back_on(loop: asyncio.AbstractEventLoop) -> None:
    """Resume on the loop's thread."""
    if asyncio._get_running_loop() is not loop:
        await suspend(lambda resume: loop.call_soon_threadsafe(resume, NOTHING))


class Steps:
    """Runs a coroutine, at once up to its first wait. What it raises fails `future`."""

    __slots__ = ("_coroutine", "_future", "_name")

    def __init__(
        self, coroutine: Coroutine[Any, Any, None], future: Future[Any], name: str
    ) -> None:
        self._coroutine = coroutine
        self._future = future
        self._name = name
        self._resume(None)

    def _resume(self, get: Callable[[], Any] | None) -> None:
        try:
            arrange = self._coroutine.send(get)
            try:
                arrange(self._resume)
            except Exception as error:
                self._resume(partial(_raise, error))
        except StopIteration:
            pass
        except Exception as error:
            error.add_note(f"in aiotensor.dist.{self._name}")
            self._future.set_exception(error)


def _raise(error: Exception) -> None:
    raise error
