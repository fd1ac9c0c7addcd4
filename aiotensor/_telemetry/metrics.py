"""`stats`: the name and meaning of every metric, and how their values are gathered.

Metrics must cost nothing to a process that never asks for them, so nothing is pushed here. Each
floor keeps its own counts, lists its live objects in a `Registry`, and adds a function to `sources`
that sums them up on demand. Any thread may ask, so a source only reads, and takes no lock.

Loop lag can't be had that way: it takes a timer. So a loop is probed only while it is being read.
"""

import asyncio
import contextvars
import os
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, Generic, Literal, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")


class Metric(NamedTuple):
    kind: Literal["level", "total"]
    """A total only grows."""
    unit: str
    """As OpenTelemetry spells it."""
    meaning: str


METRICS = {
    "pending_events": Metric("level", "{event}", "Device events that futures wait for"),
    "oldest_event_age": Metric("level", "s", "How long the oldest of those has been pending"),
    "loop_lag": Metric("level", "s", "How late the event loop last ran a timer"),
    "loop_lag_max": Metric("level", "s", "The worst loop lag of the last minute"),
    "calls_in_flight": Metric("level", "{call}", "Calls and streams made here, not yet answered"),
    "calls_held": Metric("level", "{call}", "Those that wait here for their callee to have room"),
    "calls_running": Metric("level", "{call}", "Requests whose handlers have yet to end"),
    "calls_served": Metric("total", "{call}", "Requests whose handlers have ended"),
    "stuck_calls": Metric("level", "{call}", "Calls that run on for callers who have gone"),
    "oldest_stuck_age": Metric("level", "s", "How long the oldest of those has been seen to"),
    "streams": Metric("level", "{stream}", "Streams being served"),
    "remote_objects": Metric("level", "{object}", "Objects held for callers"),
    "kept_graphs": Metric("level", "{graph}", "Autograd graphs held for callers"),
    "clients": Metric("level", "{connection}", "Connections being served"),
    "clients_backed_up": Metric("level", "{connection}", "Those that aren't reading their replies"),
    "buffered_bytes": Metric("level", "By", "Arguments of unfinished requests, and unsent replies"),
    "links": Metric("level", "{connection}", "Open connections, in either direction"),
    "inline_bytes": Metric("total", "By", "Sent inside frames, headers included"),
    "socket_bytes": Metric("total", "By", "Sent beside frames, through sockets"),
    "shared_memory_bytes": Metric("total", "By", "Sent through shared memory"),
    "device_ipc_bytes": Metric("total", "By", "Sent through CUDA IPC"),
    "shared_memory_pool_bytes": Metric("level", "By", "Shared memory that peers may write"),
    "device_ipc_pool_bytes": Metric("level", "By", "Device memory that peers may write"),
    "buffer_cache_bytes": Metric("level", "By", "Free private buffers that are kept warm"),
    "pools": Metric("level", "{pool}", "Open worker pools"),
    "workers": Metric("level", "{worker}", "Workers that are ready"),
    "workers_busy": Metric("level", "{worker}", "Workers with a call in flight"),
    "workers_stuck": Metric("level", "{worker}", "Ready workers that a stuck call holds up"),
    "workers_starting": Metric("level", "{worker}", "Workers that are not ready yet"),
    "workers_failed": Metric("level", "{worker}", "Workers that keep failing to start"),
    "worker_restarts": Metric("total", "{worker}", "Workers that were replaced"),
    "batch_queue": Metric("level", "{call}", "Calls that wait for a batch"),
    "batches": Metric("total", "{batch}", "Batches run"),
    "batched_calls": Metric("total", "{call}", "Items in those batches"),
}

sources: list[Callable[[], Mapping[str, Any]]] = []
"""Any thread may call them. A floor that was never imported has nothing to count."""


def stats() -> dict[str, Any]:
    """This process's live metrics, by name: numbers, and `batch_sizes`, a count for each size.

    Any thread may call this. Loop lag is measured from the first call on, for as long as calls
    keep coming: a process that never asks is never woken for it.
    """
    values: dict[str, Any] = {**dict.fromkeys(METRICS, 0), "batch_sizes": {}}
    for source in sources:
        values.update(source())
    return values


class Registry(Generic[T]):
    """A weak set that one thread may list while another changes it. A forked child's is empty."""

    def __init__(self) -> None:
        self._members: WeakKeyDictionary[T, None] = WeakKeyDictionary()
        os.register_at_fork(after_in_child=self._members.clear)

    def add(self, member: T) -> None:
        self._members[member] = None

    def discard(self, member: T) -> None:
        self._members.pop(member, None)

    def members(self) -> list[T]:
        return [member for ref in self._members.keyrefs() if (member := ref()) is not None]


# Loop lag

PROBE_PERIOD = 0.05
"""Seconds between ticks: half of what asyncio calls a slow callback, so none of those is missed."""
LAG_WINDOW = 60.0
"""How long the worst lag is remembered: OpenTelemetry's default interval between readings."""
PROBE_LIFETIME = 130.0
"""How long a probe outlives a reading: two of those intervals, and a margin."""

loop_sources: list[Callable[[], list[asyncio.AbstractEventLoop]]] = []
"""Each gives loops that aiotensor works on, for a reader that is on none of them."""


class _Probe:
    """Only its loop's timer holds it, so it ends with the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.read_at = self._due = monotonic()
        self._samples: deque[tuple[float, float]] = deque(maxlen=round(LAG_WINDOW / PROBE_PERIOD))
        _probes.add(self)
        with suppress(RuntimeError):  # The loop has just been closed.
            loop.call_soon_threadsafe(self._tick, context=contextvars.Context())

    def _tick(self) -> None:
        now = monotonic()
        self._samples.append((now, max(now - self._due, 0.0)))
        self._due = now + PROBE_PERIOD
        if now - self.read_at < PROBE_LIFETIME:
            self.loop.call_later(PROBE_PERIOD, self._tick)
        else:
            _probes.discard(self)

    def read(self) -> tuple[float, float]:
        """The latest lag and the worst. A loop that is held now is as late as its overdue tick."""
        self.read_at = now = monotonic()
        recent = [lag for when, lag in self._samples.copy() if now - when < LAG_WINDOW] or [0.0]
        overdue = now - self._due
        return max(recent[-1], overdue), max(*recent, overdue)


_probes: Registry[_Probe] = Registry()


def loop_lag() -> dict[str, float]:
    """The lag of the worst loop. A running loop that has no probe gets one, for next time."""
    probes = {probe.loop: probe for probe in _probes.members()}
    loops = {asyncio._get_running_loop(), *probes}.union(*(source() for source in loop_sources))
    readings = [(0.0, 0.0)]
    for loop in loops:
        if loop in probes and loop.is_running():
            readings.append(probes[loop].read())
        elif loop is not None and loop.is_running():
            _Probe(loop)
    return {"loop_lag": max(r[0] for r in readings), "loop_lag_max": max(r[1] for r in readings)}


sources.append(loop_lag)
