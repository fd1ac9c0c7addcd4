"""What a worker watches in itself: its devices, its stuck calls and the user's `check`.

A worker that is unfit stops serving, and its parent replaces it as it would any that was lost. One
whose loop is held can't even stop. It can only say which request holds it, from the watchdog's
thread, and the parent knows whether anybody still waits for that.
"""

import asyncio
import inspect
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from time import monotonic

from aiotensor import _device
from aiotensor._errors import DeadlineExceeded, DeviceError, Overloaded
from aiotensor._futures.entry import on_loop
from aiotensor._futures.threads import JobFuture
from aiotensor._futures.timeouts import StallTimer
from aiotensor._futures.triage import priority
from aiotensor._internals.asyncio_objects import awaited_by
from aiotensor._pool.channel import Channel
from aiotensor._rpc import Server
from aiotensor._rpc.context import RequestContext
from aiotensor._rpc.loans import published
from aiotensor._state import start_task
from aiotensor._telemetry.metrics import stats

_CHECK_EVERY = 1.0
"""Seconds between checks, at least. A call that fails has the devices checked as well."""
_CHECK_SHARE, _LONGEST_PAUSE = 0.05, 60.0
"""A slow `check` takes at most this share of the time, but runs once in so many seconds."""
_FIRST = 2**63 - 1
"""The highest priority."""
_POLL = 0.01
"""Seconds between a retiring worker's looks at whether it is idle."""

_log = logging.getLogger("aiotensor")


def devices_work() -> bool:
    """False, with the cause logged, once a device has faulted."""
    try:
        _device.backend.check()
    except DeviceError as error:
        _log.error("process %d stops serving: %s", os.getpid(), error)
        return False
    return True


class Health:
    """Made on the worker's loop, once its server listens."""

    def __init__(self, server: Server, channel: Channel) -> None:
        self._server, self._channel = server, channel
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._timeout = min(server._limits.stuck_timeout, 1e9)
        self._check_holds_loop = False
        server.healthy = devices_work
        server._watchdog.on_look = self._report

    async def watch_devices(self) -> None:
        while _device.backend.device_count():
            await asyncio.sleep(_CHECK_EVERY)
            if not devices_work():
                self._server._stopping.set()
                return

    async def run_checks(self, check: Callable[[], object]) -> None:
        """Each runs as a handler would: in its state, and if offloaded, on the service's thread."""
        server, pause = self._server, _CHECK_EVERY
        while not server._stopping.is_set():
            await asyncio.sleep(pause)
            began, context = monotonic(), server._table.context.copy()
            await start_task(self._check(check), server._state, loop=self._loop, context=context)
            pause = min(max((monotonic() - began) / _CHECK_SHARE, _CHECK_EVERY), _LONGEST_PAUSE)

    async def _check(self, check: Callable[[], object]) -> None:
        task = asyncio.current_task()
        priority.set(_FIRST)  # A long queue is no fault of the worker's, and nor is a long call.

        def has_begun() -> bool:
            work = awaited_by(task)
            return not (isinstance(work, JobFuture) and work._job is not None)

        late = DeadlineExceeded(f"it has not returned in {self._timeout:g} s (stuck_timeout)")
        timer = StallTimer(self._timeout, lambda: self._check_failed(late), has_begun)
        try:
            self._check_holds_loop = True
            result = check()
            self._check_holds_loop = False
            if inspect.isawaitable(result):
                await result
        except Overloaded:
            pass  # Replacing a worker for being busy would overload the others.
        except (Exception, asyncio.CancelledError) as error:
            if not self._server._stopping.is_set():
                self._check_failed(error)
        finally:
            self._check_holds_loop = False
            timer.cancel()

    def _check_failed(self, error: BaseException) -> None:
        _log.error("process %d stops serving: its check failed", os.getpid(), exc_info=error)
        self._server._stopping.set()

    async def until_idle(self) -> None:
        """Until no request runs, and any objects and graphs have lain unused for a while."""
        callees, unused, served = self._server._callees, 0.0, -1
        while True:
            busy = any(not each.cancelled for c in callees for each in c.running.values())
            before, served = served, sum(callee.served for callee in callees)
            unused = 0.0 if busy or served != before else unused + _POLL
            patience = self._server._limits.close_timeout
            if not busy and (unused >= patience or not (published or stats()["kept_graphs"])):
                return
            await asyncio.sleep(_POLL)

    def _report(self) -> None:
        """On the watchdog's thread, which has just logged whatever is overdue."""
        watchdog = self._server._watchdog
        if watchdog.stuck:
            self._channel.send("stuck")
        if watchdog.overdue:
            on_loop(self._loop, self._server._stopping.set)
        if watchdog.held_for >= self._timeout and self._check_holds_loop:
            self._channel.wait_for_room(0, timeout=1)
            os._exit(1)
        if watchdog.held_for >= self._timeout / 8 and (request := _request_on(self._thread)):
            expired = request.cancelled or monotonic() >= request.deadline
            self._channel.send("held", request.channel, expired)


def _request_on(thread: int) -> RequestContext | None:
    """The request whose handler a thread is running. Context variables can't be read from afar."""
    if (top := sys._current_frames().get(thread)) is not None:
        for frame, _ in traceback.walk_stack(top):
            if frame.f_globals.get("__name__", "").startswith("aiotensor._rpc."):
                for value in list(frame.f_locals.values()):
                    if issubclass(type(value), RequestContext):
                        request: RequestContext = value
                        return request
    return None
