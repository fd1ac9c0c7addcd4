"""Stuck calls: those whose callers have gone, but whose threads or kernels run on.

Neither can be stopped from outside. Most end in a moment, but one that doesn't blocks all the work
behind it, in a process that looks idle. A stuck call is a cancelled future that a worker thread is
still running, or whose device event has yet to fire. So it is found by looking, and calls pay
nothing for it. Its age counts from when it was first seen.

A `Watchdog` looks now and then for a server, and says when one has lasted too long. At exit, the
process waits for every job that is still wanted, and only briefly for those that are not.
"""

import asyncio
import contextvars
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

from aiotensor import _device
from aiotensor._futures import daemons, poller
from aiotensor._futures.future import ready
from aiotensor._internals import process_exit
from aiotensor._telemetry import metrics

# Seconds. All four are choices.
_PERIOD = 0.25
"""Between a watchdog's looks: soon enough for routing, and too rare to show in a profile."""
_EXIT_GRACE = 5.0
"""How old a stuck call must be for an exiting process to leave it. It may be writing a file."""
_SERVED_EXIT_GRACE = 1.0
"""The same, for one that a server has seen. That server has had its time to drain already."""
_UNWIND = 0.5
"""For a thread that is told to exit to come back from its current operation."""

_log = logging.getLogger("aiotensor")


@dataclass(eq=False)
class StuckCall:
    since: float
    thread: int | None
    """The thread that runs it, or None for a kernel."""
    exit_grace: float = _EXIT_GRACE
    logged: bool = False

    def where(self) -> str:
        if self.thread is None:
            return "Its kernels, or others before them on its stream, have not finished."
        return _stack_of(self.thread)


class Work(Protocol):
    """As much of a job or a future as tells whether anybody waits for it."""

    def cancelled(self) -> bool: ...


running: dict[int, Work] = {}
"""The job that each worker thread is running, by the thread's identifier."""
os.register_at_fork(after_in_child=running.clear)

_seen: WeakKeyDictionary[Work, StuckCall] = WeakKeyDictionary()


def stuck_calls() -> list[StuckCall]:
    """Those of this process, oldest first, with at most one for each stream. For any thread."""
    now = monotonic()
    found: dict[Work, int | None] = dict.fromkeys(_cancelled_on_devices())
    found |= {job: thread for thread, job in running.copy().items() if job.cancelled()}
    calls = [_seen.setdefault(work, StuckCall(now, thread)) for work, thread in found.items()]
    return sorted(calls, key=lambda call: call.since)


def _cancelled_on_devices() -> Iterator[Work]:
    """For each stream, the first cancelled future or replay whose event is pending."""
    for each in poller._alive.members():
        for queue in each._queues.copy().values() if each.backend is _device.backend else ():
            for event, watcher, _ in queue.entries.copy():
                if not (hasattr(watcher, "cancelled") and watcher.cancelled()):
                    continue
                if each.loop.is_running() or _is_pending(event):
                    yield cast(Work, watcher)
                    break


def _is_pending(event: Any) -> bool:
    """For an event that nothing polls any more."""
    with suppress(Exception), _device.backend.capture_safe():
        return not _device.backend.query(event)
    return False


def abandon_kernels() -> None:
    """The reply that waited for the current streams is not wanted: what they run is stuck."""
    with suppress(Exception):  # The device has faulted, so nothing runs on it.
        ready().cancel()


def _stack_of(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return "Its thread is at:\n" + "".join(traceback.format_stack(frame) if frame else ()).rstrip()


def oldest_age() -> float | None:
    """The seconds for which the oldest stuck call has been seen, if there is one."""
    calls = stuck_calls()
    return monotonic() - calls[0].since if calls else None


def _metrics() -> dict[str, float]:
    return {"stuck_calls": len(stuck_calls()), "oldest_stuck_age": oldest_age() or 0.0}


metrics.sources.append(_metrics)


class Watchdog:
    """Logs each call that is stuck for `timeout` seconds, and a loop that is held for as long.

    It has a thread, since the loop can't watch itself. Any thread may read its attributes.
    """

    def __init__(self, timeout: float) -> None:
        self.stuck = 0
        self.overdue = False
        """Some call has been stuck for `timeout`."""
        self.held_for = 0.0
        """Seconds for which the loop has not turned."""
        self.on_look: Callable[[], None] | None = None
        """Called on the watchdog's thread, after the attributes are brought up to date."""
        self._timeout = timeout
        self._turned = True
        self._closed = threading.Event()

    def start(self) -> None:
        """Watch the running loop, until it or this is closed."""
        args = asyncio.get_running_loop(), threading.get_ident()
        threading.Thread(target=self._run, args=args, name="aiotensor-watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for call in stuck_calls():
            call.exit_grace = _SERVED_EXIT_GRACE

    @property
    def complaint(self) -> str | None:
        if self.overdue:
            return f"a call has run on for over {self._timeout:g} s since its caller went"
        if self.held_for >= self._timeout:
            return f"the event loop has been held for over {self._timeout:g} s"
        return None

    def _run(self, loop: asyncio.AbstractEventLoop, loop_thread: int) -> None:
        period = min(_PERIOD, max(self._timeout / 4, 0.01))
        while not self._closed.wait(period) and not loop.is_closed():
            self._look_at_calls()
            self._look_at_loop(loop, loop_thread, period)
            if self.on_look is not None:
                self.on_look()

    def _look_at_calls(self) -> None:
        calls, now = stuck_calls(), monotonic()
        for call in calls:
            call.exit_grace = _SERVED_EXIT_GRACE
            if now - call.since >= self._timeout and not call.logged:
                call.logged = True
                text = "a call in process %d is stuck: its caller went %g s ago (stuck_timeout). %s"
                _log.error(text, os.getpid(), self._timeout, call.where())
        self.stuck = len(calls)
        self.overdue = any(now - call.since >= self._timeout for call in calls)

    def _look_at_loop(self, loop: asyncio.AbstractEventLoop, thread: int, period: float) -> None:
        # Looks are counted, not timed, so that a process that was suspended is not blamed.
        held_for = self.held_for + period if loop.is_running() and not self._turned else 0.0
        if self.held_for < self._timeout <= held_for:
            text = "the event loop of process %d has been held for %g s (stuck_timeout). %s"
            _log.error(text, os.getpid(), self._timeout, _stack_of(thread))
        self.held_for = held_for
        if self._turned:
            self._turned = False
            with suppress(RuntimeError):  # It has just been closed.
                loop.call_soon_threadsafe(self._note_turn, context=contextvars.Context())

    def _note_turn(self) -> None:
        self._turned = True


def _join_threads() -> None:
    """Wait for the worker threads, until all that is left is stuck or waits behind what is."""
    threads, quiet_looks = daemons.shut_down(), 0
    while quiet_looks < 2:  # At one look, a thread may be between two jobs.
        threads = [thread for thread in threads if thread.is_alive()]
        calls, now = stuck_calls(), monotonic()
        if not (threads or calls):
            return
        wanted = any(not job.cancelled() for job in running.copy().values())
        hopeless = calls and all(now - call.since >= call.exit_grace for call in calls)
        quiet_looks = quiet_looks + 1 if hopeless and not wanted else 0
        threads[0].join(0.02) if threads else sleep(0.02)
    for call in calls:
        if not call.logged:
            _log.warning("process %d exits, and leaves a stuck call. %s", os.getpid(), call.where())
        if call.thread is not None:
            process_exit.interrupt(call.thread)
    process_exit.leave_work_behind()
    deadline = monotonic() + _UNWIND
    for thread in threads:
        thread.join(max(deadline - monotonic(), 0))


process_exit.before_threads_are_joined(_join_threads)
