"""One poller for each loop, which tells futures that their events have fired."""

import asyncio
import contextvars
import threading
from collections import deque
from contextlib import suppress
from time import perf_counter, thread_time
from typing import Protocol

from aiotensor import _device
from aiotensor._device import Backend, Event, Stream
from aiotensor._errors import DeviceError
from aiotensor._futures.entry import on_loop
from aiotensor._futures.executors import at_work
from aiotensor._futures.pace import PollSchedule
from aiotensor._futures.timer import FineTimer
from aiotensor._telemetry import lag, metrics
from aiotensor._telemetry.registry import Registry

_BUSY = 45e-6
"""A loop that spends this much CPU between two polls is awake anyway, so polling it is cheap."""

_GENTLE = 500e-6
"""The shortest sleep while an offloaded function needs the GIL."""


class Watcher(Protocol):
    """What waits for an event. The poller keeps it, and so its memory, until the event fires."""

    def _event_fired(self, fault: DeviceError | None) -> None: ...


class _Queue:
    """A stream's events fire in order, so only the head is queried."""

    __slots__ = ("entries", "head_since", "pace")

    def __init__(self, pace: PollSchedule, now: float) -> None:
        self.entries: deque[tuple[Event, Watcher, float]] = deque()
        self.head_since = now
        self.pace = pace


class Poller:
    """Spins briefly, then sleeps in ticks, and does nothing while no event is pending."""

    def __init__(self, loop: asyncio.AbstractEventLoop, backend: Backend) -> None:
        self.loop = loop
        self.backend = backend
        self._queues: dict[Stream, _Queue] = {}
        self._paces: dict[int | Stream, PollSchedule] = {}
        self._context = contextvars.Context()
        self._timer: FineTimer | None = None
        self._due = self._retired = False
        self._cpu_after_poll = 0.0
        _alive.add(self)

    def watch(self, stream: Stream, event: Event, watcher: Watcher) -> None:
        """Tell `watcher` when `event`, the latest so far on `stream`, fires."""
        now = perf_counter()
        queue = self._queues.get(stream)
        if queue is None:
            # A user's event has a stream of its own, with a negative type: those share a pace.
            key = stream if stream[2] >= 0 else stream[1]
            pace = self._paces.get(key) or self._paces.setdefault(key, PollSchedule())
            queue = self._queues[stream] = _Queue(pace, now)
        if not self._due:
            self._poll_soon()
        queue.entries.append((event, watcher, now))

    def pending(self) -> tuple[int, float]:
        """How many events are pending, and the age of the oldest in seconds. For any thread."""
        count, age, now = 0, 0.0, perf_counter()
        for queue in list(self._queues.values()):
            with suppress(IndexError):  # The loop has just emptied it.
                count, age = count + len(queue.entries), max(age, now - queue.entries[0][2])
        return count, age

    def retire(self) -> None:
        """Give back the timer once nothing is pending: its loop would keep it for good."""
        self._retired = True
        if not self._queues:
            on_loop(self.loop, self._close_timer)

    def _close_timer(self) -> None:
        if self._timer is not None:
            self._timer.close()
            self._timer = None

    def _poll_soon(self) -> None:
        if not self._due:
            self._due = True
            self.loop.call_soon(self._poll, context=self._context)

    def _tick(self) -> None:
        if not self._due:
            self._poll()

    def _poll(self) -> None:
        self._due = False
        query, now, delay = self.backend.query, perf_counter(), 1.0
        finished: list[tuple[Watcher, DeviceError | None]] = []
        with self.backend.capture_safe():
            for stream, queue in list(self._queues.items()):
                entries = queue.entries
                try:
                    if query(entries[0][0]):
                        queue.pace.observe(now - queue.head_since)
                        queue.head_since = now
                        finished.append((entries.popleft()[1], None))
                        while entries and query(entries[0][0]):
                            finished.append((entries.popleft()[1], None))
                except DeviceError as fault:
                    finished += ((entry[1], DeviceError(*fault.args)) for entry in entries)
                    entries.clear()
                if not entries:
                    del self._queues[stream]
                else:
                    delay = min(delay, queue.pace.delay(now - queue.head_since))
        for watcher, error in finished:
            watcher._event_fired(error)
        if not self._queues:
            if self._retired:
                self._close_timer()
            elif self._timer is not None:
                self._timer.stop()
        elif not at_work and (not delay or self._loop_is_busy()):
            self._poll_soon()
        else:
            self._timer = self._timer or self._context.copy().run(FineTimer, self.loop, self._tick)
            self._timer.start(max(delay, _GENTLE) if at_work else delay)
            self._cpu_after_poll = thread_time()

    def _loop_is_busy(self) -> bool:
        previous, self._cpu_after_poll = self._cpu_after_poll, thread_time()
        return self._cpu_after_poll - previous > _BUSY


_alive: Registry[Poller] = Registry()


def _figures() -> dict[str, float]:
    pending = [poller.pending() for poller in _alive.members() if not poller.loop.is_closed()]
    return {
        "pending_events": sum(count for count, _ in pending),
        "oldest_event_age": max((age for _, age in pending), default=0.0),
    }


metrics.sources.append(_figures)
lag.loop_sources.append(lambda: [poller.loop for poller in _alive.members()])


class _PerThread(threading.local):
    poller: Poller | None = None


_this_thread = _PerThread()


def poller_of(loop: asyncio.AbstractEventLoop) -> Poller:
    """The poller of `loop`, which is running on this thread."""
    poller = _this_thread.poller
    if poller is None or poller.loop is not loop or poller.backend is not _device.backend:
        if poller is not None:
            poller.retire()
        poller = _this_thread.poller = Poller(loop, _device.backend)
    return poller
