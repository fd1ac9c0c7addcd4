"""How long the poller may sleep before it looks at an event again."""

from collections import deque
from math import sqrt

SPIN = 40e-6
"""Waits this short are polled without sleeping: going to sleep and waking costs as much."""

_SHORT = 450e-6
"""A stream whose recent waits were all shorter than this is polled without sleeping."""

_TICK = 1.3e-3
_COARSE = 12
_LATE_WAKE = 130e-6
"""A core wakes from a long sleep up to this late, and from a short one almost on time."""


class Pace:
    """Learns from one stream's recent waits.

    A tick of `_TICK * sqrt(age)` keeps both lag and CPU use falling, relative to the wait, as the
    wait grows. Until the shortest recent wait is over, ticks are coarser but don't stop, so an
    unusually short kernel is still seen soon. If recent waits agree, their end is awaited awake.
    """

    __slots__ = ("_looked", "_waits", "_window")

    def __init__(self) -> None:
        self._waits: deque[tuple[float, float]] = deque(maxlen=12)
        self._window: list[float] | None = [0.0, 0.0]
        self._looked = 0.0

    def observe(self, age: float) -> None:
        """The head of the stream, still pending at the last look, has fired by `age`."""
        self._waits.append((self._looked, age))
        self._window, self._looked = None, 0.0

    def delay(self, age: float) -> float:
        """The sleep before the next look at an event that has been the head for `age`; 0 spins."""
        self._looked = age
        if age < SPIN:
            return 0.0
        if self._window is None:
            # Some wait was surely as short as the first bound, and some as long as the second.
            pending, fired = map(sorted, zip(*self._waits, strict=True))
            outlier = len(fired) > 8
            self._window = sorted((fired[0], pending[-1 - outlier]))
        early, late = self._window
        if late < _SHORT and age < 1.5 * late + SPIN:
            return 0.0
        tick = min(_TICK * sqrt(age), 2e-3)
        ahead = early - age
        if ahead > _LATE_WAKE + SPIN:
            return min(_COARSE * tick, ahead - _LATE_WAKE)
        if late - early < 3 * tick and age < late + SPIN:
            return 0.0
        return tick
