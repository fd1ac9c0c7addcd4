"""Finding out when device events fire, without holding the loop or burning its core.

A device can't wake an event loop: a CUDA host callback stalls its stream, and a thread that blocks
on each event costs two wake-ups. So each loop has one `Poller`, which queries events between the
loop's other work. `PollSchedule` decides, from a stream's recent waits, whether to spin or to nap.

Invariant: a watcher is told exactly once, on the loop, after its event has fired or its device has
faulted. Until then the poller keeps it, and so its tensors, even if its future was cancelled.
"""

import asyncio
import contextvars
import threading
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, repeat
from math import sqrt
from operator import itemgetter
from time import perf_counter, thread_time
from typing import Protocol

from aiotensor import _device
from aiotensor._device import Backend, Event, Stream
from aiotensor._errors import DeviceError
from aiotensor._futures.entry import on_loop
from aiotensor._futures.executors import at_work
from aiotensor._internals.timer import FineTimer
from aiotensor._telemetry import metrics
from aiotensor._telemetry.metrics import Registry

_BUSY = 45e-6
"""A loop that spends this much CPU between two polls is awake anyway, so polling it is cheap."""

_IN_PLACE = 12e-6
"""How long a caller may spin for work that is nearly done. A choice: about a suspension's cost."""
_HELD = 500e-6
"""How long after such a wait the loop must have turned, before there can be another."""

_GENTLE = 500e-6
"""The shortest sleep while an offloaded function runs: each look takes the GIL from it."""

SPIN = 25e-6
"""Waits this short are polled without sleeping: going to sleep and waking costs as much."""

_SHORT = 600e-6
"""Four naps. A stream whose recent waits were all shorter is polled without sleeping."""

_NAP = 150e-6
"""From a sleep up to this long a core wakes on time; a longer one costs five times the CPU."""

_FAR = 2.5e-3
"""Only an end this far off is worth a longer sleep, which also leaves the core's caches cold."""

_TICK = 1.6e-3
"""Times the square root of a wait's age, the sleep between looks: 50 µs after 1 ms. Lag grows with
that sleep and CPU use with age / sleep, so the root is where their sum is least."""

_LONG = 0.05
"""Past this age a sleep is `_LAG_SHARE` of the wait so far, up to `_LONGEST_SLEEP`."""
_LAG_SHARE, _LONGEST_SLEEP = 0.02, 2e-3

_REMEMBERED = 12
"""Recent waits: enough to drop one outlier, few enough to follow a change of model quickly."""

_JITTER = 1.5
"""A wait that runs this many times over a recent one is taken to be of another kind."""


class PollSchedule:
    """When to look at one stream again, from how long its recent waits took.

    Each wait is known only to lie between the last look that found it pending and the look that
    found it done. So both are kept: the first is a safe guess of how late it may end, and the
    second of how early.
    """

    __slots__ = ("_ends", "_late", "_looked", "_waits")

    def __init__(self) -> None:
        self._waits: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)
        self._ends: list[float] | None = []
        """The ages at which recent waits were found done, sorted. None if out of date."""
        self._late = self._looked = 0.0

    def observe(self, age: float) -> None:
        """The head of the stream, still pending at the last look, has fired by `age`."""
        if age - self._looked > _FAR:  # It may have ended early in a long sleep: try a shorter.
            age = (self._looked + age) / 2
        self._waits.append((self._looked, age))
        self._ends, self._looked = None, 0.0

    def delay(self, age: float) -> float:
        """The sleep before the next look at an event that has been the head for `age`; 0 spins."""
        self._looked = age
        if age < SPIN:
            return 0.0
        if self._ends is None:
            pending, self._ends = map(sorted, zip(*self._waits, strict=True))
            self._late = pending[-2 if len(pending) > 8 else -1]  # With enough, drop an outlier.
        late = self._late
        # Short waits are spun through, and so is the start of a stream's first.
        if late < _SHORT and age < max(_JITTER * late + SPIN, 0 if self._ends else _SHORT):
            return 0.0
        if age < _LONG:
            tick = min(_TICK * sqrt(age), _NAP)
        else:
            tick = min(age * _LAG_SHARE, _LONGEST_SLEEP)
        passed = bisect(self._ends, age / _JITTER)
        early = self._ends[passed] if passed < len(self._ends) else 0.0
        ahead = min(early, late) - age
        if ahead > _FAR:
            # Wake well before the end. At most 3 * age, so an unusually short kernel is seen soon.
            return min(max(3 * age, _NAP), ahead - _FAR / 4)
        if ahead > 2 * SPIN:
            return min(ahead - SPIN, _NAP)
        if late - early < 2 * tick and age < max(early, late) + SPIN:
            return 0.0  # Recent waits agree that the end is now.
        return tick


class Watcher(Protocol):
    """What waits for an event. The poller keeps it, and so its memory, until the event fires."""

    def _event_fired(self, fault: DeviceError | None) -> None: ...


_watcher = itemgetter(1)


class _Queue:
    """A stream's events fire in order, so only the head is queried until that has fired."""

    __slots__ = ("entries", "head_since", "schedule", "tail_since")

    def __init__(self, schedule: PollSchedule) -> None:
        self.entries: deque[tuple[Event, Watcher, float]] = deque()
        """Each event and its watcher, and when that came."""
        self.head_since = 0.0
        self.tail_since = 0.0
        """The last event was recorded after this time."""
        self.schedule = schedule

    def take_fired(self, query: Callable[[Event], bool], into: list[Watcher]) -> None:
        """Take the head, which has fired, and all after it that have."""
        entries = self.entries
        into.append(entries.popleft()[1])
        # Events may be watched in another order than they were recorded, if on other threads. So
        # the last one vouches for the rest only if they were here before it was recorded.
        if len(entries) > 1 and entries[-2][2] < self.tail_since and query(entries[-1][0]):
            into += map(_watcher, entries)
            entries.clear()
        while entries and query(entries[0][0]):
            into.append(entries.popleft()[1])


class Poller:
    """Spins briefly, then sleeps in ticks, and does nothing while no event is pending."""

    def __init__(self, loop: asyncio.AbstractEventLoop, backend: Backend) -> None:
        self.loop = loop
        self.backend = backend
        self._queues: dict[Stream, _Queue] = {}
        """Those with entries."""
        self._known: dict[int | Stream, _Queue] = {}
        self._capture_safe = backend.capture_safe()
        self._context = contextvars.Context()
        self._timer: FineTimer | None = None
        self._due = self._retired = False
        self._cpu_after_poll = self._held_since = 0.0
        _alive.add(self)

    def watch(self, stream: Stream, event: Event, watcher: Watcher, since: float = 0.0) -> None:
        """Tell `watcher` when `event` fires, which was recorded on `stream` after `since`."""
        now = perf_counter()
        if (queue := self._queues.get(stream)) is None:
            queue = self._queues[stream] = self._known.get(stream) or self._new_queue(stream)
            queue.head_since = now
        if not self._due:
            self._poll_soon()
        queue.entries.append((event, watcher, now))
        queue.tail_since = since

    def _new_queue(self, stream: Stream) -> _Queue:
        # A user's event has a stream of its own, with a negative type: those share a schedule.
        key = stream if stream[2] >= 0 else stream[1]
        known = self._known.get(key) or self._known.setdefault(key, _Queue(PollSchedule()))
        return known if key is stream else _Queue(known.schedule)

    def fire_at_once(self, events: Iterable[Event]) -> bool:
        """Whether `events` fire in less time than a suspension takes. Call it `capture_safe`.

        A caller that goes on from here gives the loop no turn, so it is soon told False.
        """
        now, query = perf_counter(), self.backend.query
        if self._queues or at_work or now - (self._held_since or now) > _HELD:
            return False
        self._held_since = self._held_since or now
        self._poll_soon()
        try:
            for event in events:
                while not query(event):
                    if perf_counter() - now > _IN_PLACE:
                        return False
        except DeviceError:  # Whoever watches the event is told.
            return False
        return True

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
        self._due, self._held_since = False, 0.0
        delay = self._look() if self._queues else 0.0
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

    def _look(self) -> float:
        """Tell the watchers of all that has fired, and give the time until the next look."""
        query, now, delay = self.backend.query, perf_counter(), 1.0
        fired: list[Watcher] = []
        failed: list[tuple[Watcher, DeviceError]] = []
        with self._capture_safe:
            for stream, queue in [*self._queues.items()]:
                entries = queue.entries
                try:
                    if query(entries[0][0]):
                        queue.schedule.observe(now - queue.head_since)
                        queue.head_since = now
                        queue.take_fired(query, fired)
                except DeviceError as fault:
                    failed += ((entry[1], DeviceError(*fault.args)) for entry in entries)
                    entries.clear()
                if not entries:
                    del self._queues[stream]
                elif (wanted := queue.schedule.delay(now - queue.head_since)) < delay:
                    delay = wanted
        if not (fired or failed):
            return delay
        untold = chain(zip(fired, repeat(None)), failed)
        try:
            for watcher, error in untold:
                watcher._event_fired(error)
        except BaseException:  # The loop deals with it. Those who are left must not wait for ever.
            for watcher, error in untold:
                self.loop.call_soon(watcher._event_fired, error, context=self._context)
            self._poll_soon()
            raise
        return delay

    def _loop_is_busy(self) -> bool:
        previous, self._cpu_after_poll = self._cpu_after_poll, thread_time()
        return self._cpu_after_poll - previous > _BUSY


_alive: Registry[Poller] = Registry()


def _metrics() -> dict[str, float]:
    pending = [poller.pending() for poller in _alive.members() if not poller.loop.is_closed()]
    return {
        "pending_events": sum(count for count, _ in pending),
        "oldest_event_age": max((age for _, age in pending), default=0.0),
    }


metrics.sources.append(_metrics)
metrics.loop_sources.append(lambda: [poller.loop for poller in _alive.members()])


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
