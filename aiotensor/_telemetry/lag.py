"""How late each loop runs its callbacks. A loop is probed only while its figures are being read."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from aiotensor._telemetry.registry import Registry

PERIOD = 0.05
WINDOW = 60.0
"""How long the worst lag is remembered."""
INTEREST = 130.0
"""How long a probe outlives a reading: two of OpenTelemetry's default intervals, and a margin."""

loop_sources: list[Callable[[], list[asyncio.AbstractEventLoop]]] = []
"""Each gives loops that aiotensor works on, for a reader that is on none of them."""


class _Probe:
    """Only its loop's timer holds it, so it ends with the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.read_at = self._due = monotonic()
        self._samples: deque[tuple[float, float]] = deque(maxlen=round(WINDOW / PERIOD))
        _probes.add(self)
        with suppress(RuntimeError):  # The loop has just been closed.
            loop.call_soon_threadsafe(self._tick, context=contextvars.Context())

    def _tick(self) -> None:
        now = monotonic()
        self._samples.append((now, max(now - self._due, 0.0)))
        self._due = now + PERIOD
        if now - self.read_at < INTEREST:
            self.loop.call_later(PERIOD, self._tick)
        else:
            _probes.discard(self)

    def read(self) -> tuple[float, float]:
        """The latest lag and the worst. A loop that is held now is as late as its overdue tick."""
        self.read_at = now = monotonic()
        recent = [lag for when, lag in self._samples.copy() if now - when < WINDOW] or [0.0]
        overdue = now - self._due
        return max(recent[-1], overdue), max(*recent, overdue)


_probes: Registry[_Probe] = Registry()


def figures() -> dict[str, float]:
    probes = {probe.loop: probe for probe in _probes.members()}
    loops = {asyncio._get_running_loop(), *probes}.union(*(source() for source in loop_sources))
    readings = [(0.0, 0.0)]
    for loop in loops:
        if loop in probes and loop.is_running():
            readings.append(probes[loop].read())
        elif loop is not None and loop.is_running():
            _Probe(loop)
    return {"loop_lag": max(r[0] for r in readings), "loop_lag_max": max(r[1] for r in readings)}
