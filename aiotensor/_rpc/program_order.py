"""Program order: a request starts after the earlier ones of its task, and of its remote object.

Messages of different channels overtake each other, so that a small call never waits behind a
stranger's large one. But the first frame of every request leaves, and so arrives, after those of
the requests that it must follow. One that can't go on yet takes a `Place` in `Lines`: one line for
its task and one for its object, within its priority. It goes on when it is first in both. A caller
keeps such lines for requests that wait for credit, and a callee in `RequestOrder`.

That is also where requests queue when handlers keep the loop busy. They start in short runs,
so that the loop goes on reading, and those that would start too late are refused. Whole requests
start in the order of their ranks, which is their tasks' order too, so most need join no line.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextvars import Context
from heapq import heappop, heappush
from math import inf
from time import monotonic
from typing import Any, Generic, TypeVar

from aiotensor._futures.triage import Cost, Triage
from aiotensor._rpc.messages import PING, RELEASE, RequestHeader

LATE = 0.02
"""Seconds on its way after which a request may have a cancellation right behind it.

A loop that keeps up reads a request within a few milliseconds. One that was held finds the request
and its cancellation side by side, and must read on before it starts anything.
"""
_READS_AHEAD = 3
"""Turns of the loop that a late request waits. A chosen margin: each turn reads the socket once."""
_RUN = 1e-3
"""Seconds of starting waiting requests after which the loop turns. A choice: dozens of quick calls
share that turn, and other connections wait for no longer than one step of uvloop's timers."""
_MOST_COSTS = 256
"""Names that are timed in one backlog. The caller chooses them, so they need some bound."""


class Place:
    """A request's place in its lines."""

    follows: Sequence[Hashable] = ()
    """The lines in which it must be first."""
    lines: Sequence[Hashable] = ()

    def __init__(self, kind: int, channel: int, header: RequestHeader, lined: bool = True) -> None:
        self.channel = channel
        self.rank = -header.priority, channel
        """Of those that are free to go on, the least goes first."""
        if lined and kind < PING:
            self.follows = self.lines = [_line_of_task(header)]
            if header.object:
                self.follows = [*self.follows, ("object", header.object, header.priority)]
                self.lines = [*self.follows, header.object]
                if kind == RELEASE:  # It comes after the object's calls, whatever their priorities.
                    self.follows = self.lines


def _line_of_task(header: RequestHeader) -> Hashable:
    return "task", header.task, header.priority


P = TypeVar("P", bound=Place)


class Lines(Generic[P]):
    """The places of one connection's requests."""

    def __init__(self) -> None:
        self.waiting: dict[int, P] = {}
        """By channel."""
        self._lines: dict[Hashable, OrderedDict[P, None]] = {}

    def join(self, place: P) -> None:
        self.waiting[place.channel] = place
        for key in place.lines:
            if (line := self._lines.get(key)) is None:
                line = self._lines[key] = OrderedDict()
            line[place] = None

    def leave(self, place: P) -> set[P]:
        """Gives the places that have come to the front of a line."""
        del self.waiting[place.channel]
        heads = set()
        for key in place.lines:
            line = self._lines[key]
            was_first = next(iter(line)) is place
            del line[place]
            if not line:
                del self._lines[key]
            elif was_first:
                heads.add(next(iter(line)))
        return heads

    def has_task_of(self, header: RequestHeader) -> bool:
        return bool(self._lines) and _line_of_task(header) in self._lines

    def is_first(self, place: P) -> bool:
        return all(next(iter(self._lines[key])) is place for key in place.follows)

    def clear(self) -> None:
        self.waiting.clear()
        self._lines.clear()


class _Arrival(Place):
    message: tuple[Any, ...] | None = None
    """The arguments for `start`. None until the whole message is here."""
    cost: Cost
    nbytes = 0
    deadline = timeout = inf
    paused = False
    """It came late, and waits for a cancellation that may be behind it."""

    def alone_waits_for(self, _: object) -> bool:
        return True


class RequestOrder:
    """The requests of one connection that have begun to arrive, and have not started."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        run: Callable[[Callable[[], None]], None],
        start: Callable[..., None],
        refuse: Callable[[int, str, Exception], None],
    ) -> None:
        """`run(fn)` calls `fn` in the state in which messages are handled."""
        self._lines: Lines[_Arrival] = Lines()
        self.waiting = self._lines.waiting
        """While this is empty, a request that is not late needs no place."""
        self.nbytes = 0
        self._loop, self._run, self._start, self._refuse = loop, run, start, refuse
        self._paused: list[_Arrival] = []
        self._candidates: list[tuple[int, int]] = []
        """A heap of the ranks of those that may have become free to start."""
        self._resuming = False
        self._ended = 0.0
        """When the last start ended, if others have been waiting for the loop since then."""
        self._costs: dict[str | None, Cost] = {}
        self._unknown = Cost("a function")
        self._triage = Triage(self._review)

    def begun(self, kind: int, channel: int, header: RequestHeader) -> _Arrival:
        """Keep the place of a request whose parts are on their way."""
        place = self.waiting.get(channel)
        if place is None:
            self._lines.join(place := _Arrival(kind, channel, header))
        return place

    def arrived(
        self,
        kind: int,
        channel: int,
        header: RequestHeader,
        nbytes: int,
        deadline: float,
        late: bool,
        message: tuple[Any, ...],
    ) -> None:
        """Start a request when its turn has come, which may be now."""
        if (place := self.waiting.get(channel)) is None:
            lined = header.object != 0 or self._lines.has_task_of(header)
            self._lines.join(place := _Arrival(kind, channel, header, lined))
        self.nbytes += nbytes - place.nbytes
        place.message, place.nbytes = message, nbytes
        place.cost = self._costs.get(header.name) or self._new_cost(header.name)
        if kind != RELEASE:
            place.deadline, place.timeout = deadline, header.timeout
        if not (late or self._paused):  # It is not to pass those that have waited longer.
            heappush(self._candidates, place.rank)
            if self._resuming:
                self._triage.watch(place)
            else:
                self._start_ready()
            return
        self._triage.watch(place)
        place.paused = True
        if not self._paused:
            self._loop.call_soon(self._end_pause, _READS_AHEAD, context=Context())
        self._paused.append(place)

    def _new_cost(self, name: str | None) -> Cost:
        if len(self._costs) >= _MOST_COSTS:
            return self._unknown
        return self._costs.setdefault(name, Cost(f"{name or 'a function':.100}"))

    def drop(self, channel: int) -> None:
        """The request will never start."""
        if place := self.waiting.get(channel):
            self._remove(place)
            self._resume_soon()  # The cancellations of those behind it may be the next messages.

    def close(self) -> None:
        self._lines.clear()
        self._paused.clear()
        self._candidates.clear()
        self.nbytes = 0

    def _end_pause(self, reads: int) -> None:
        if reads:  # The loop reads the socket between two of its turns.
            self._loop.call_soon(self._end_pause, reads - 1)
            return
        paused, self._paused = self._paused, []
        for place in paused:
            place.paused = False
            heappush(self._candidates, place.rank)
        if not self._resuming:
            self._run(self._start_ready)

    def _remove(self, place: _Arrival) -> None:
        self.nbytes -= place.nbytes
        place.message = None
        for head in self._lines.leave(place):
            heappush(self._candidates, head.rank)

    def _resume_soon(self) -> None:
        if not self._resuming:
            self._resuming = True
            self._loop.call_soon(self._run, self._start_ready, context=Context())

    def _start_ready(self) -> None:
        self._resuming = False
        now = monotonic()
        began, self._ended = self._ended or now, 0.0
        # Where the loop's other work takes long, these get as long, or they would hardly move.
        until = now + min(max(now - began, _RUN), LATE)
        while self._candidates and now <= until:
            place = self.waiting.get(heappop(self._candidates)[1])
            if place is None or place.paused or (message := place.message) is None:
                continue
            if place.follows and not self._lines.is_first(place):
                continue
            self._remove(place)
            self._start(*message)
            if now < place.deadline:  # Otherwise it was only told that it had expired.
                place.cost.add(began)
            began = now = monotonic()
        if self._candidates:
            self._ended = now
            self._resume_soon()
        elif not self.waiting:
            self._costs.clear()
            self._triage.idle()

    def _review(self) -> None:
        """Refuse the requests that the loop won't get to in time."""
        ahead = 0.0
        for place in sorted(self.waiting.values(), key=lambda place: place.rank):
            if place.message is not None:
                ends_in = ahead + self._triage.expected(place.cost)
                if error := self._triage.refusal(None, place, place.cost, ends_in):
                    self._refuse(place.channel, place.cost.name, error)
                else:
                    ahead = ends_in
