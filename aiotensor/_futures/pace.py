"""How long the poller may sleep before it looks at an event again."""

from collections import deque
from math import sqrt

SPIN = 25e-6
"""Waits this short are polled without sleeping: going to sleep and waking costs as much."""

_SHORT = 600e-6
"""A stream whose recent waits were all shorter than this is polled without sleeping."""

_NAP = 150e-6
"""From a sleep up to this long a core wakes on time; a longer one costs five times the CPU."""

_FAR = 2.5e-3
"""Only an end this far off is worth a longer sleep, which also leaves the core's caches cold."""

_TICK = 1.6e-3


class PollSchedule:
    """Learns from one stream's recent waits.

    Ticks grow with the wait, so that both lag and CPU use fall relative to it. Well before the next
    recent wait would end, sleeps are long, but never over three times the wait so far: an unusually
    short kernel is still seen soon. If recent waits agree, their end is awaited awake.
    """

    __slots__ = ("_ends", "_late", "_looked", "_waits")

    def __init__(self) -> None:
        self._waits: deque[tuple[float, float]] = deque(maxlen=12)
        self._ends: list[float] | None = []
        self._late = self._looked = 0.0

    def observe(self, age: float) -> None:
        """The head of the stream, still pending at the last look, has fired by `age`."""
        self._waits.append((self._looked, age))
        self._ends, self._looked = None, 0.0

    def delay(self, age: float) -> float:
        """The sleep before the next look at an event that has been the head for `age`; 0 spins."""
        self._looked = age
        if age < SPIN:
            return 0.0
        if self._ends is None:
            pending, self._ends = map(sorted, zip(*self._waits, strict=True))
            self._late = pending[-2 if len(pending) > 8 else -1]
        late = self._late  # Outliers aside, the longest that a wait is known to have lasted.
        if late < _SHORT and age < max(1.5 * late + SPIN, 0 if self._ends else _SHORT):
            return 0.0
        tick = min(_TICK * sqrt(age), _NAP) if age < 0.05 else min(age / 50, 2e-3)
        early = next((end for end in self._ends if 1.5 * end > age), 0.0)
        ahead = min(early, late) - age
        if ahead > _FAR:
            return min(max(3 * age, _NAP), ahead - _FAR / 4)
        if ahead > 2 * SPIN:
            return min(ahead - SPIN, _NAP)
        if late - early < 2 * tick and age < max(early, late) + SPIN:
            return 0.0
        return tick
