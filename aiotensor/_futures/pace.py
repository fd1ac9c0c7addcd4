"""How long the poller may sleep before it looks at an event again."""

from collections import deque
from math import sqrt

SPIN = 60e-6
"""Waits this short are polled without sleeping: going to sleep and waking costs as much."""

_WAKE_UP = 70e-6
_SHORT = 450e-6
_TICK = 2.0e-3
_COARSE = 8


class Pace:
    """Learns from one stream's recent waits.

    A tick of `_TICK * sqrt(age)` keeps both lag and CPU use falling, relative to the wait, as the
    wait grows. Before the shortest recent wait is over, ticks are coarser but don't stop, so an
    unusually short kernel is still seen soon.
    """

    __slots__ = ("_range", "_waits")

    def __init__(self) -> None:
        self._waits: deque[float] = deque(maxlen=12)
        self._range: tuple[float, float] | None = (0.0, 0.0)

    def observe(self, wait: float) -> None:
        """Note how long an event stood at the head of the stream."""
        self._waits.append(wait)
        self._range = None

    def delay(self, age: float) -> float:
        """The sleep before the next look at an event that has been the head for `age`; 0 spins."""
        if age < SPIN:
            return 0.0
        if self._range is None:
            waits = sorted(self._waits)
            outliers = len(waits) // 6
            self._range = waits[outliers], waits[-1 - outliers]
        early, late = self._range
        if late < _SHORT and age < 1.5 * late + SPIN:
            return 0.0
        tick = min(_TICK * sqrt(age), 2e-3)
        ahead = early - _WAKE_UP - age
        if ahead > _WAKE_UP / 2:
            return min(_COARSE * tick, ahead)
        if late - early < 2 * tick and age < late + _WAKE_UP:
            return 0.0
        return tick
