"""Refusing queued calls that can't meet their deadlines.

A queue that gets more than it can do grows until each call waits for nearly all its time. From then
on every call starts too late, and no reply is of any use. So while calls wait, their queue is
*reviewed* on a timer: it walks them in order, adds up what they should cost, and fails with
`Overloaded` those that would end too late. A call that never waits pays only for being timed.

A wrong refusal loses a call that would have succeeded, so estimates err on the low side. Only runs
of the present backlog count, since earlier ones may have had other arguments, and a few slow runs,
such as a model's first, are not enough to go by. Under a long timeout, such as the default, nobody
is in a hurry to hear: a `gather` may have its slow calls first, so it is judged only near its end.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import Context, ContextVar
from math import inf
from time import monotonic
from typing import Any, Protocol
from weakref import WeakMethod

from aiotensor._errors import Overloaded

_MARGIN = 0.1
"""The share of a call's timeout that is kept for its reply's way back, and for a low estimate."""
_WIDE_MARGIN = 0.4
"""The same for calls that come while others are being refused. There is then work enough, so a
shorter queue loses nothing, and it leaves time for a busy loop, a relay or a second queue."""
_SHORTEST_QUEUE = 5
"""In runs. The wide margin doesn't cut a queue below this, lest it run dry or batch too little."""
_PERIOD = _MARGIN / 2
"""The share of a timeout between reviews, so that no call gets through its margin unseen."""
_PATIENCE = 0.5
"""The share of a timeout for which a backlog must have lasted, if few of its runs were timed."""
_LONG = 60.0
"""Seconds from which a timeout is taken for a guard against hangs, not a target. A choice."""
_FEWEST, _RECENT, _ENOUGH = 3, 16, 32
"""Runs: the fewest that give an estimate, those that it averages, and those that make it sure.
`torch.compile` compiles a function 8 times at most, so by then none of the recent ones did."""
_REST = 20e-6
"""Seconds between reviews for each call that stays queued. Judging one takes about a microsecond,
so reviews take a twentieth of the loop's time at most, however long the queue."""


class Reader(Protocol):
    """The connection on which a request came, and to which its reply goes."""

    loop: asyncio.AbstractEventLoop
    backed_up: bool
    """Its client is not taking the replies that are ready."""

    @property
    def behind(self) -> bool:
        """Whether it has read requests that the loop's next turns are to start."""

    def when_reading(self, callback: Callable[[], object]) -> None:
        """On `loop`: call back once it is not backed up, which may be now."""


class Timed(Protocol):
    """A request with a deadline."""

    deadline: float
    """By `monotonic`. Infinite if there is none, or the request is over."""

    @property
    def timeout(self) -> float:
        """The seconds that its caller gave it."""

    def alone_waits_for(self, future: Any, /) -> bool:
        """Whether `future` is bound by `deadline`: not shielded, shared or left to run."""


class Requester(Timed, Protocol):
    """What a queue knows of the request on whose behalf a call is made."""

    @property
    def callee(self) -> Reader: ...


requester: ContextVar[Requester | None] = ContextVar("aiotensor.request", default=None)
"""Set in each handler's context, and so inherited by its tasks and offloaded functions."""

priority: ContextVar[int] = ContextVar("aiotensor.priority", default=0)
"""Of the calls that are made in this context. Higher goes first."""


class Cost:
    """How long one function's latest runs took. Any thread may add one."""

    __slots__ = ("_runs", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self._runs: deque[tuple[float, float]] = deque(maxlen=_ENOUGH)

    def add(self, began: float) -> None:
        """A run has just ended. `began` is when it got the use of what its queue waits for."""
        now = monotonic()
        self._runs.append((now, now - began))

    def since(self, when: float) -> list[float]:
        return [seconds for ended, seconds in self._runs.copy() if ended >= when]


class Triage:
    """Calls one queue's `review` while it has calls with deadlines, and judges them.

    `review` is a bound method, and is held weakly. It walks the waiting calls in the order in which
    they will run, and asks `expected` and then `refusal` of each.
    """

    def __init__(self, review: Callable[[], object]) -> None:
        self._review = WeakMethod(review)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._alarm = inf
        """When the next review is. A timer that was set for another time does nothing."""
        self._rested = 0.0
        self._since = inf
        """When the present backlog began."""
        self._refusing = inf, 0.0
        """From when until when calls get the wide margin: to one timeout after the last call that
        missed the narrow one. So a load that only the wide one refuses is soon served again."""
        self._now = 0.0
        self._shortest = inf
        """The least timeout that this review has seen."""
        self._sure = True
        self._estimates: dict[Cost, float] = {}

    def watch(self, request: Timed) -> None:
        """On the loop: a call that is made for `request` has to wait."""
        now = monotonic()
        loop = self._loop
        if loop is not None and loop is not asyncio.get_running_loop() and not loop.is_running():
            self._loop, self._alarm, self._since = None, inf, inf
        if now < self._since:
            self._since = now
        due = now + _PERIOD * request.timeout
        if due < self._alarm and request.deadline < inf:
            self._arm(due)

    def idle(self) -> None:
        """On any thread: nothing waits or runs, so the backlog is over."""
        self._since = inf

    def expected(self, cost: Cost) -> float:
        """The seconds that one run should take, or 0 if that is not known."""
        if (seconds := self._estimates.get(cost)) is None:
            runs, seconds = cost.since(self._since), 0.0
            if len(runs) >= _FEWEST:
                self._sure &= len(runs) >= _ENOUGH
                recent = sorted(runs[-_RECENT:])[:-1]
                seconds = sum(recent) / len(recent)
            self._estimates[cost] = seconds
        return seconds

    def refusal(
        self, future: object, request: Timed, cost: Cost, ends_in: float
    ) -> Overloaded | None:
        """The error for a call that would end in `ends_in` seconds, if that is too late."""
        left, timeout = request.deadline - self._now, request.timeout
        self._rested += _REST
        if timeout < self._shortest and left < inf:
            self._shortest = timeout
        if not ends_in or ends_in <= left - _WIDE_MARGIN * timeout:
            return None
        hopeless, (first, last) = ends_in > left - _MARGIN * timeout, self._refusing
        crowded = first < request.deadline - timeout and self._now < last
        if timeout >= _LONG and not crowded:
            hopeless = left < ends_in and left < _MARGIN * timeout + self.expected(cost)
        if not (hopeless or (crowded and ends_in > _SHORTEST_QUEUE * self.expected(cost))):
            return None
        patience = timeout * (_PERIOD if self._sure else _PATIENCE)
        if self._now - self._since < patience or not request.alone_waits_for(future):
            return None
        if hopeless:
            self._refusing = first if self._now < last else self._now, self._now + timeout
        self._rested -= _REST
        return Overloaded(
            f"{cost.name} has more calls than it can do in time: this one would end in about "
            f"{ends_in:.3g} s and has {max(left, 0):.3g} s left, so it was not run. Retry later"
        )

    def _arm(self, due: float) -> None:
        due = max(due, self._rested)
        if due < self._alarm:
            self._alarm, self._loop = due, asyncio.get_running_loop()
            # uvloop rounds a delay to whole milliseconds, and would spin on a shorter one.
            self._loop.call_later(max(due - monotonic(), 0.001), self._ring, due, context=Context())

    def _ring(self, due: float) -> None:
        if due != self._alarm or (review := self._review()) is None:
            return
        self._alarm = self._shortest = inf
        self._now = self._rested = monotonic()
        self._sure = True
        try:
            review()
        finally:
            self._estimates.clear()
        if self._shortest < inf:
            self._arm(self._now + _PERIOD * self._shortest)
        else:
            self._loop, self._since = None, inf
