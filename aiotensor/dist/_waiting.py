"""How a collective waits without depending on the event loop.

A collective must go on while the loop is blocked in `backward()`, and when its future is cancelled:
the other ranks are waiting for it. So it is a coroutine but no task. A `Driver` runs each of its
steps on whichever thread ended the last wait, and it awaits only what is built on `suspend`.

Only a collective's last wait, which no other rank depends on, may poll on the loop: `soon_over`.
"""

import asyncio
import contextvars
import os
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from aiotensor._futures.future import Future
from aiotensor._futures.spin import Backoff
from aiotensor._futures.work import Callback, on_own_thread, when_over

T = TypeVar("T")

NOTHING: Callable[[], None] = type(None)
"""What a wait that has no result resumes with."""

LARGEST_POLLED = 4 << 20
"""A collective of more bytes outlasts the window, and dwarfs the cost of being woken."""
_WINDOW = 2e-3
"""Seconds of polling for one work. A choice: several round trips between ranks on one host."""


@types.coroutine
def suspend(arrange: Callable[[Callback], object]) -> Generator[Any, Any, Any]:
    """Stop until the callback that `arrange` is given is called."""
    return (yield arrange)()


def over(work: Any) -> Awaitable[Any]:
    """Resume when `work` is over, most likely on the backend's thread, which must not be held."""
    return suspend(partial(when_over, work))


class BlockingThread:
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


class Driver:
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


class _Poll:
    """Keeps a loop turning for one work: being woken costs as much as a small collective does."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._context = contextvars.Context()
        self._busy = False
        self._backoff = Backoff()

    def start(self, work: Any, callback: Callback) -> bool:
        if self._busy or self._backoff.skips():
            return False
        try:
            signal = work.get_future()
        except RuntimeError:
            return False
        self._busy = True
        deadline = perf_counter() + _WINDOW
        self.loop.call_soon(self._look, work, signal, callback, deadline, context=self._context)
        return True

    def _look(self, work: Any, signal: Any, callback: Callback, deadline: float) -> None:
        os.sched_yield()  # Gloo's threads may be waiting for this core.
        done, late = signal.done(), perf_counter() > deadline
        if not (done or late):
            self.loop.call_soon(self._look, work, signal, callback, deadline, context=self._context)
            return
        self._busy = False
        if late:
            self._backoff.missed()
        else:
            self._backoff.caught()
        if done:
            callback(signal.value)
        else:
            when_over(work, callback)


class _PerThread(threading.local):
    poll: _Poll | None = None


_this_thread = _PerThread()


def soon_over(work: Any, loop: asyncio.AbstractEventLoop, callback: Callback) -> None:
    """`when_over`, for a callback that only `loop` is waiting for."""
    if asyncio._get_running_loop() is loop:
        poll = _this_thread.poll
        if poll is None or poll.loop is not loop:
            poll = _this_thread.poll = _Poll(loop)
        if poll.start(work, callback):
            return
    when_over(work, callback)
