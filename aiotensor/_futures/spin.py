"""Staying awake for what is about to arrive: waking a sleeping process costs a whole small call.

A spin pays only if it catches something, and it harms a peer that needs the same core. So every
spin is short, and after one that missed, `Backoff` passes over ever more chances. `Spinner` waits
so for messages and their device copies, and `dist` for small collectives. The event poller does
not: it sees one stream's kernels again and again, so `PollSchedule` predicts their ends.
"""

import asyncio
import contextvars
import weakref
from time import monotonic, thread_time

from aiotensor import _device
from aiotensor._futures.executors import at_work

WINDOW = 400e-6
"""How long the loop stays awake for the next message."""
DEVICE_WINDOW = 2e-3
"""The same while device tensors travel: a GPU takes 150 µs to turn to another process."""
COPY_WINDOW = 80e-6
"""How long a sender may hold the loop for its device copy. The poller's way costs about as much."""
_PAYS_FROM = 8
"""Messages that a spin must catch, to have saved more wake-ups than its last empty window cost."""
_TOLERATED = 3e-6
"""Seconds off the core, for each message caught, up to which the core counts as ours."""

_spinners: "weakref.WeakValueDictionary[object, Spinner]" = weakref.WeakValueDictionary()


class Backoff:
    """Which chances to spin are taken. Each miss doubles the number that are passed over."""

    __slots__ = ("_longest", "_penalty", "_rest")

    def __init__(self, longest: int = 63) -> None:
        """At worst, one chance in `longest + 1` is wasted on a spin."""
        self._longest = longest
        self._rest = self._penalty = 0

    def skips(self) -> bool:
        """Whether this chance is passed over."""
        if self._rest:
            self._rest -= 1
            return True
        return False

    def missed(self) -> None:
        self._rest = self._penalty = min(2 * self._penalty + 1, self._longest)

    def caught(self, credit: int | None = None) -> None:
        """A spin paid. That takes `credit` off the penalty, or all of it."""
        self._penalty = 0 if credit is None else max(self._penalty - credit, 0)


class Spinner:
    """Keeps one loop turning, and so polling its sockets and running its other work.

    It starts only if the last message came within the window, so sparse traffic never spins.
    A spin that catches little, or has to share its core, may be keeping the peer waiting, and
    counts as a miss.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.spinning = False
        self._loop = loop
        self._context = contextvars.Context()
        self._since = self._off_core = self._device_at = 0.0
        self._window = WINDOW
        self._quick = self._late = False
        self._catches = 0
        self._messages = Backoff(4095)  # A miss wastes a whole window: 0.1 µs a message at worst.
        self._copies = Backoff()

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Spinner":
        return _spinners.get(loop) or _spinners.setdefault(loop, Spinner(loop))

    def expect(self) -> None:
        """A message is likely to come soon."""
        self._since = monotonic()
        if self.spinning or not self._quick or at_work or self._messages.skips():
            return
        self.spinning = True
        self._catches, self._late = 0, False
        self._off_core = self._since - thread_time()
        self._loop.call_soon(self._turn, context=self._context)

    def expect_device(self) -> None:
        """A device copy has started, so the next messages will be slower to come."""
        self._window, self._device_at = DEVICE_WINDOW, monotonic()

    def outwait(self, event: _device.Event) -> bool:
        """Whether a copy's event fires within `COPY_WINDOW`. One that is behind kernels won't."""
        if self._copies.skips():
            return False
        self.expect_device()
        backend, until = _device.backend, self._device_at + COPY_WINDOW
        with backend.capture_safe():
            while not backend.query(event):
                if monotonic() > until:
                    self._copies.missed()
                    return False
        self._copies.caught()
        return True

    def heard(self) -> None:
        """A message came."""
        now = monotonic()
        self._quick = quick = now - self._since < self._window
        if now - self._device_at > DEVICE_WINDOW:
            self._window = WINDOW
        self._catches += quick
        self._late |= not quick

    def _turn(self) -> None:
        # Two ends that spin on one core answer each other late, but before either's next turn.
        if monotonic() - self._since < self._window and not (self._late or at_work):
            self._loop.call_soon(self._turn, context=self._context)
            return
        self.spinning = False
        off_core = monotonic() - thread_time() - self._off_core
        if self._catches < _PAYS_FROM or off_core > self._catches * _TOLERATED:
            self._messages.missed()
        else:
            self._messages.caught(self._catches)
