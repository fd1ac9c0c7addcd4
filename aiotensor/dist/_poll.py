"""A brief poll for a host collective: being woken by Gloo's thread costs as much as a small one."""

import asyncio
import contextvars
import os
import threading
from time import perf_counter
from typing import Any

from aiotensor._futures.work import Callback, when_over

LARGEST = 4 << 20
"""A collective of more bytes outlasts the window, and dwarfs the cost of being woken."""

_WINDOW = 2e-3
_LONGEST_REST = 63


class _Poll:
    """Keeps one loop turning for one work. After misses in a row, ever more are passed over."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._context = contextvars.Context()
        self._busy = False
        self._rest = self._penalty = 0

    def start(self, work: Any, callback: Callback) -> bool:
        if self._busy:
            return False
        if self._rest:
            self._rest -= 1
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
        self._rest = self._penalty if late else 0
        self._penalty = min(2 * self._penalty + 1, _LONGEST_REST) if late else 0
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
