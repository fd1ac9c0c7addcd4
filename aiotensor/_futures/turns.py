"""Keeping a worker thread's turn until a result that is not fresh has been read.

Such a result may be a buffer that the function's next call overwrites. So that call waits until
everyone who was waiting for the result has run up to their next suspension, however many tasks,
`wait_for`s and `then`s lie between. Their kernels may still be reading it then, so the next call's
streams also wait for theirs.

A turn waits only for the loop and for the result's own events, never for user code to do anything,
so it can't deadlock.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any

from aiotensor import _device
from aiotensor._device import Stream
from aiotensor._futures.outcome import Outcome
from aiotensor._futures.promise import Promise
from aiotensor._futures.waiters import AnyFuture, callbacks_of, downstream

_LOOK = 0.05
"""Seconds between a waiting thread's looks at whether the loop still runs."""

_kept: dict[AnyFuture, list["Turn"]] = {}
"""The turns whose results are on their way to each task."""


class _Lent(Outcome):
    """An outcome that notes the streams to which it is handed."""

    __slots__ = ("readers",)

    readers: set[Stream]

    def keep_for(self, streams: Iterable[Stream]) -> None:
        streams = set(streams)
        self.readers |= streams & self._current()
        super().keep_for(streams)

    def hand_over(self, wait: bool) -> None:
        self.readers |= self._current()
        super().hand_over(wait)

    def _current(self) -> set[Stream]:
        return set(map(_device.backend.current_stream, self.arrays))


class Turn:
    """Made on the worker thread, which later waits for it. The rest runs on the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._readers: set[Stream] = set()
        self._over = threading.Event()
        self._holders = 0
        self._tasks: list[AnyFuture] = []

    def wait(self) -> set[Stream]:
        """Block until the result has been read, and give the streams that read it."""
        while not self._over.wait(_LOOK) and self._loop.is_running():
            pass
        return set(self._readers)

    def deliver(self, future: Promise[Any], outcome: Outcome) -> None:
        """Set `future`, and end the turn when its waiters have seen the result."""
        lent = _Lent(outcome.value, outcome.placement, outcome.arrays, outcome.events)
        lent.readers = self._readers
        if outcome.arrays:
            self._readers.update(future._consumers or ())
        waiters = downstream([future])
        try:
            future.publish(lent)
        finally:
            self._follow(future, *waiters)

    def _follow(self, future: AnyFuture, waiters: set[AnyFuture], links: int) -> None:
        self._holders += 1
        for task in waiters:
            if isinstance(task, asyncio.Task):
                _kept.setdefault(task, []).append(self)
                self._tasks.append(task)

        def count_down(turns: int) -> None:
            if turns:
                self._loop.call_soon(count_down, turns - 1, context=Context())
                return
            for each in waiters:  # A `then` or a `wrap` passed it on, and has events to wait for.
                if isinstance(each, Promise) and _is_awaited_after_set(each):
                    self._follow(each, *downstream([each]))
            self._release()

        if _is_awaited_after_set(future):
            asyncio.Future.add_done_callback(future, lambda _: count_down(links), context=Context())
        else:
            count_down(links + 1)

    def _release(self) -> None:
        self._holders -= 1
        if not self._holders:
            for task in self._tasks:
                _kept[task].remove(self)
                if not _kept[task]:
                    del _kept[task]
            self._tasks.clear()
            self._over.set()


def _is_awaited_after_set(future: Any) -> bool:
    return future.outcome is not None and not future.done() and bool(callbacks_of(future))


def keep_turns() -> Callable[[], None]:
    """Keep the results that the running task has just got unchanged, until it calls back.

    Until then it must wait for nothing that needs one of those turns.
    """
    turns = [*_kept.get(asyncio.current_task(), ())]  # type: ignore[arg-type]
    for turn in turns:
        turn._holders += 1

    def release() -> None:
        while turns:
            turns.pop()._release()

    return release
