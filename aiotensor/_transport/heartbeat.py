"""Noticing a peer that is stopped or cut off, whose socket never closes.

Each end sends heartbeats, and gives up on a peer that stays silent. But a loop may be blocked for
long by honest work. So one thread beats for every link (connection) of the process, whatever the
loops do.

The invariant: only the peer's own silence counts against it. Time in which this process was
stopped does not: `_tick` leaves it out. Nor does time in which its loop did not read: the link
reads its socket once more before it gives up.

The same thread trims the cache of host buffers, which is in use only while there are links.
"""

import os
import threading
from contextlib import suppress
from time import clock_gettime_ns, monotonic
from typing import Protocol

from aiotensor._buffers import memory
from aiotensor._transport.writer import counters

BEATS = 4
"""Beats in one timeout, so that a few may be late."""
_SHORTEST = 0.01
"""Seconds between beats at least, so that a peer's tiny timeout can't make this thread spin."""


class MonitoredLink(Protocol):
    """What the thread needs of a link."""

    @property
    def framed(self) -> int:
        """Bytes handed to the socket so far. Only for the statistics, which outlive the link."""

    def beat(self, elapsed: float) -> None:
        """On the heartbeat thread: send a beat, and add `elapsed` seconds to any silence."""

    def disown(self) -> None:
        """In a forked child: stop, touching nothing that the parent shares."""


class Heartbeats:
    """The process's open links, and the thread, which runs only while there are any."""

    def __init__(self) -> None:
        self._links: dict[MonitoredLink, float] = {}
        """The most seconds that each link may go between beats."""
        self._changed = threading.Condition()
        self._running = False
        self._period = memory.IDLE
        """The current wait: the shortest that a link needs, or that trimming the cache does."""

    def add(self, link: MonitoredLink, timeout: float) -> None:
        """`timeout` is the shorter of the two ends': a beat both sends and checks."""
        with self._changed:
            if not self._running:
                threading.Thread(target=self._run, name="aiotensor-heartbeat", daemon=True).start()
                self._running = True
            self._links[link] = period = max(timeout / BEATS, _SHORTEST)
            self._count_links()
            if period < self._period:
                self._changed.notify()

    def remove(self, link: MonitoredLink) -> None:
        with self._changed:
            if self._links.pop(link, None):
                counters["framed_bytes"] += link.framed
            self._count_links()
            if not self._links:
                self._changed.notify()

    def _count_links(self) -> None:
        counters["links"] = len(self._links)
        # With no links the thread ends, and nothing would trim the cache.
        memory.cache.enabled = bool(self._links)

    def links(self) -> list[MonitoredLink]:
        return list(self._links)

    def _run(self) -> None:
        while self._tick():
            memory.cache.trim(memory.IDLE)
        memory.cache.trim(0)

    def _tick(self) -> bool:
        """Wait one period and beat. False if there are no links left."""
        with self._changed:
            if not self._links:
                self._running = False
                return False
            self._period = period = min(memory.IDLE, *self._links.values())
            start, links_at_start = monotonic(), set(self._links)
            self._changed.wait(period)
            links = list(self._links)
        # Time in which this process was itself stopped is not the peer's silence.
        elapsed = min(monotonic() - start, period)
        for link in links:
            link.beat(elapsed if link in links_at_start else 0.0)
        return True

    def _forked(self) -> None:
        for link in self._links:
            link.disown()
        # Collecting an inherited link would free device memory that is the parent's.
        _inherited.extend(self._links)
        Heartbeats.__init__(self)
        self._count_links()


_inherited: list[MonitoredLink] = []
heartbeats = Heartbeats()
os.register_at_fork(after_in_child=heartbeats._forked)


class PeerMonitor:
    """Whether one peer is alive. The loop sets `heard`; the heartbeat thread counts silence."""

    def __init__(self, timeout: float, pid: int) -> None:
        self.heard = False
        self._timeout = timeout
        self._pid = pid
        """The peer's process on this machine, or 0 if there is none to watch."""
        self._silence = 0.0
        self._cpu_time = 0
        """The peer's CPU clock at the last check in this silence, or 0 before the first."""

    @property
    def overdue(self) -> bool:
        return self._silence >= self._timeout and not self.heard

    def is_missing(self, elapsed: float) -> bool:
        """Account for `elapsed` more seconds, and say whether the timeout has passed."""
        if self.heard:
            self._silence, self._cpu_time, self.heard = 0.0, 0, False
        else:
            self._silence = 0.0 if self._computes() else self._silence + elapsed
        return self.overdue

    def _computes(self) -> bool:
        """Whether the peer has used CPU time since the last check, which counts as being heard.

        A call that keeps the GIL silences the peer's heartbeat thread, but burns CPU time.
        """
        before = self._cpu_time
        if self._pid:
            with suppress(OSError):
                # Linux's id for a process's CPU clock, as `clock_getcpuclockid` makes it.
                self._cpu_time = clock_gettime_ns(~self._pid << 3 | 2)
        return 0 < before < self._cpu_time
