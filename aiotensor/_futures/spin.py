"""Staying awake for what is about to arrive: waking a sleeping process costs a whole small call.

A spin pays only if it catches something, and it harms whoever needs the same core. So every spin
is short, and one that missed is followed by an ever longer rest. `Spinner` waits so for messages,
and yields the core to a peer that shares it, which is quicker than sleeping and being woken. Its
rests are measured in time, so that it is soon back once the machine is quiet again.
Waits that are far apart, as for a device copy or a collective, count their rests with `Backoff`.
The event poller sees one stream's kernels again and again, so `PollSchedule` predicts their ends.
"""

import asyncio
import contextvars
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from math import inf
from time import monotonic, thread_time
from types import MethodType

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
_FIRST_REST, _LONGEST_REST = 1e-3, 16e-3
"""Seconds without a spin after a miss, doubling with each. At worst a 40th of the time is then
wasted on empty windows, and other load slows calls for no longer than that after it has gone."""
_SWITCH = 3e-6
"""A yield that took longer let another thread run. A choice: alone, one takes under 1 µs."""
_PROMPT = 4 * _SWITCH
"""A peer that gets the core only after a longer pause was kept waiting: a sleep costs as much."""
_ALONE_PAUSE = 100e-6
"""The most seconds between yields that nobody takes up, which then cost under 1% of the time."""
_LOADED_PAUSE = 0.1
"""The most seconds between yields that other load takes up, each for a time slice of a few ms. The
pause grows to this only if that goes on happening."""

_MOST_POLLED = 8
"""Mailboxes that one spin looks at. A choice: one for each worker of a host with eight GPUs."""

_Polled = tuple[memoryview, Callable[[], None], Callable[[], None]]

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


def fires_by(event: _device.Event, until: float) -> bool:
    """Hold this thread until `event` fires, or the time is `until`."""
    backend = _device.backend
    with backend.capture_safe():
        while not backend.query(event):
            if monotonic() > until:
                return False
    return True


class Spinner:
    """Keeps one loop turning, and so polling its sockets and running its other work.

    It starts only if the last message came within the window, so sparse traffic never spins.
    A spin that catches little, or loses its core for long, may be keeping others waiting, and
    counts as a miss.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        # A link's receiver sees to torch's state by itself, so a turn skips a runtime's hook.
        self._call_soon = MethodType(type(loop).call_soon, loop)
        self._context = contextvars.Context()
        self.spinning = False
        self._polled: tuple[_Polled, ...] = ()
        self._since = self._off_core = self._device_at = self._rest = 0.0
        self._next_spin = 0.0
        """The earliest time for one. Infinite during one."""
        self._next_yield = self._yield_pause = self._back_at = 0.0
        self._loaded_pause = self._loaded_until = 0.0
        self._window = WINDOW
        self._quick = False
        """Whether the last message came within the window."""
        self._catches = 0
        self._copies = Backoff()

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Spinner":
        return _spinners.get(loop) or _spinners.setdefault(loop, Spinner(loop))

    def expect(self) -> None:
        """A message is likely to come soon."""
        self._since = now = monotonic()
        if now > self._next_spin and self._quick and not at_work:
            self.spinning = True
            self._next_spin, self._catches, self._off_core = inf, 0, now - thread_time()
            self._call_soon(self._turn, context=self._context)

    def expect_device(self) -> None:
        """A device copy has started, so the next messages will be slower to come."""
        self._window, self._device_at = DEVICE_WINDOW, monotonic()

    def outwait(self, event: _device.Event) -> bool:
        """Whether a copy's event fires within `COPY_WINDOW`. One that is behind kernels won't."""
        if self._copies.skips():
            return False
        self.expect_device()
        fired = fires_by(event, self._device_at + COPY_WINDOW)
        (self._copies.caught if fired else self._copies.missed)()
        return fired

    def heard(self) -> float:
        """A message came. Gives the time."""
        now = monotonic()
        self._quick = now - self._since < self._window
        self._catches += 1
        return now

    def poll(self, flag: memoryview, found: Callable[[], None], end: Callable[[], None]) -> bool:
        """During a spin: call `found` in each of its turns if `flag[0]`, and `end` after the last.

        Returns whether there was room.
        """
        if room := len(self._polled) < _MOST_POLLED:
            self._polled += ((flag, found, end),)
        return room

    def forget(self, found: Callable[[], None]) -> None:
        self._polled = tuple(each for each in self._polled if each[1] != found)

    def _turn(self) -> None:
        try:
            for flag, found, _ in self._polled:
                if flag[0]:
                    found()
        finally:
            # Two ends that spin on one core answer each other late, but before either's next turn.
            if (now := monotonic()) - self._since < self._window and self._quick and not at_work:
                turn = self._turn if now < self._next_yield else self._yield
                self._call_soon(turn, context=self._context)
            else:
                self._end()

    def _yield(self) -> None:
        """A turn that first offers the core to others. How long it is away tells who they are."""
        began = monotonic()
        os.sched_yield()
        away = monotonic() - began
        if away > 2 * self._window:  # Longer than a peer's own spin.
            again = began < self._loaded_until + _LOADED_PAUSE
            self._loaded_pause = min(away + 4 * self._loaded_pause * again, _LOADED_PAUSE)
            self._next_yield = self._loaded_until = began + away + self._loaded_pause
        elif away > _SWITCH:
            late = self._yield_pause > _PROMPT and began < self._back_at + self._window
            self._yield_pause, self._back_at = 0.0, began + away
            self._off_core += away
            if late:
                # Between scheduling groups, Linux lets the peer in only once this one has spun for
                # as long as the peer has worked. Sleeping hands the core over at once.
                self._catches = 0
                self._end()
                return
        else:
            self._next_yield = began + self._yield_pause
            self._yield_pause = min(2 * self._yield_pause + _SWITCH, _ALONE_PAUSE)
        self._turn()

    def _end(self) -> None:
        polled, self._polled, self.spinning = self._polled, (), False
        now, catches = monotonic(), self._catches
        if now - self._device_at > DEVICE_WINDOW:
            self._window = WINDOW
        if catches < _PAYS_FROM or now - thread_time() - self._off_core > catches * _TOLERATED:
            self._rest = min(2 * self._rest or _FIRST_REST, _LONGEST_REST)
            self._next_spin = now + self._rest
        else:
            self._rest = self._next_spin = 0.0
        with ExitStack() as stack:  # Each is called, even if a handler exits.
            for _, _, end in polled:
                stack.callback(end)
