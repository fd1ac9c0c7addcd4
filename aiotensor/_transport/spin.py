"""A brief poll: waking a sleeping process costs more than a whole small call."""

import asyncio
import contextvars
import weakref
from time import monotonic

WINDOW = 400e-6
"""How long the loop stays awake for the next message."""
_LONGEST_REST = 2047

_spinners: "weakref.WeakValueDictionary[object, Spinner]" = weakref.WeakValueDictionary()


class Spinner:
    """Keeps one loop turning, and so polling its sockets and running its other work.

    It starts only if the last message came within the window, so sparse traffic never spins.
    A spin that catches nothing may be keeping the peer off a shared core: each one in a row
    doubles the number of chances that are passed over.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.spinning = False
        self._loop = loop
        self._context = contextvars.Context()
        self._since = 0.0
        self._quick = False
        self._catches = self._rest = self._penalty = 0

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Spinner":
        return _spinners.get(loop) or _spinners.setdefault(loop, Spinner(loop))

    def expect(self) -> None:
        """A message is likely to come soon."""
        self._since = monotonic()
        if self.spinning or not self._quick:
            return
        if self._rest:
            self._rest -= 1
            return
        self.spinning = True
        self._catches = 0
        self._loop.call_soon(self._turn, context=self._context)

    def heard(self) -> None:
        """A message came."""
        self._quick = quick = monotonic() - self._since < WINDOW
        self._catches += quick

    def _turn(self) -> None:
        if monotonic() - self._since < WINDOW:
            self._loop.call_soon(self._turn, context=self._context)
            return
        self.spinning = False
        wasted = self._catches < 3
        self._rest = self._penalty = min(2 * self._penalty + 1, _LONGEST_REST) if wasted else 0
