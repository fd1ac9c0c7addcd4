"""Program order: a request starts after the earlier ones of its task, and of its remote object.

Messages of different channels overtake each other, so that a small call never waits behind a
stranger's large one. But the first frame of every request arrives in the order in which the
requests were made. A request that can't start yet takes its place here, in a queue for its task and
one for its object, and starts when it is complete and first in both.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass

from aiotensor._rpc.messages import RequestHeader

LATE = 0.02
"""Seconds on its way after which a request may have a cancellation right behind it.

A loop that keeps up reads a request within a few milliseconds. One that was held finds the request
and its cancellation side by side, and must read on before it starts anything.
"""
_READS_AHEAD = 3
"""Turns of the loop that a late request waits. A chosen margin: each turn reads the socket once."""


@dataclass(slots=True, eq=False)
class _Place:
    """A request's place in its queues."""

    channel: int
    keys: tuple[int, ...]
    """Its queues: its task's, and its remote object's if it has one."""
    start: Callable[[], None] | None = None
    """None until the whole message is here."""
    nbytes: int = 0
    paused: bool = False
    """It came late, and waits for a cancellation that may be behind it."""


class RequestOrder:
    """The requests of one connection that have begun to arrive, and have not started."""

    def __init__(self, loop: asyncio.AbstractEventLoop, run: Callable[..., None]) -> None:
        """`run(fn)` calls `fn` in the state in which messages are handled."""
        self.waiting: dict[int, _Place] = {}
        """By channel. While this is empty, a request that is not late needs no place."""
        self.nbytes = 0
        self._loop = loop
        self._run = run
        self._queues: dict[int, OrderedDict[_Place, None]] = {}
        self._paused: list[_Place] = []
        self._candidates: deque[_Place] = deque()
        """Those that may have become free to start."""

    def begun(self, channel: int, header: RequestHeader) -> _Place:
        """Keep the place of a request whose parts are on their way."""
        place = self.waiting.get(channel)
        if place is None:
            # Tasks are even numbers and objects odd ones.
            task = 2 * header.task
            keys = (task, 2 * header.object + 1) if header.object else (task,)
            place = self.waiting[channel] = _Place(channel, keys)
            for key in keys:
                self._queues.setdefault(key, OrderedDict())[place] = None
        return place

    def arrived(
        self,
        channel: int,
        header: RequestHeader,
        nbytes: int,
        late: bool,
        start: Callable[[], None],
    ) -> None:
        """Call `start` when the request's turn has come, which may be now."""
        place = self.begun(channel, header)
        self.nbytes += nbytes - place.nbytes
        place.start, place.nbytes = start, nbytes
        if not late:
            self._candidates.append(place)
            self._start_ready()
            return
        place.paused = True
        if not self._paused:
            self._loop.call_soon(self._end_pause, _READS_AHEAD, context=Context())
        self._paused.append(place)

    def drop(self, channel: int) -> None:
        """The request will never start."""
        if place := self.waiting.get(channel):
            self._remove(place)
            # The cancellations of the requests behind it may be the very next messages.
            self._loop.call_soon(self._run, self._start_ready, context=Context())

    def close(self) -> None:
        self.waiting.clear()
        self._queues.clear()
        self._paused.clear()
        self._candidates.clear()

    def _end_pause(self, reads: int) -> None:
        if reads:  # The loop reads the socket between two of its turns.
            self._loop.call_soon(self._end_pause, reads - 1)
            return
        paused, self._paused = self._paused, []
        for place in paused:
            place.paused = False
        self._candidates += paused
        self._run(self._start_ready)

    def _remove(self, place: _Place) -> None:
        del self.waiting[place.channel]
        self.nbytes -= place.nbytes
        place.start = None
        for key in place.keys:
            queue = self._queues[key]
            del queue[place]
            if queue:
                self._candidates.append(next(iter(queue)))
            else:
                del self._queues[key]

    def _start_ready(self) -> None:
        while self._candidates:
            place = self._candidates.popleft()
            start = place.start
            if start is None or place.paused:
                continue
            if all(next(iter(self._queues[key])) is place for key in place.keys):
                self._remove(place)
                start()
