"""The caller's half of backpressure: a request leaves only when the callee has room for it.

A callee can't push back by not reading its socket, since pings and cancellations come that way too.
So it gives *credit*, in two *lanes*: every request takes one call, and a large one its bytes too.
Being apart, they let small calls pass while large ones wait. Each count is cumulative: the callee
says in a ROOM how much may have been sent in all, so a message that is repeated, or crosses
another, does no harm. The caller sends ASK when half of its credit is used, or when a request has
to wait. `budget` is the other half.

A request that has no credit, or no connection yet, is captured and *held* here. Held requests leave
by priority, and in program order within one.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import Context
from heapq import heappop, heappush
from math import inf

from aiotensor._buffers.borrowed import Borrowed, borrow
from aiotensor._codec import Part
from aiotensor._errors import CodecError, Overloaded
from aiotensor._rpc import messages as m
from aiotensor._rpc.messages import BYTES, CALLS, FIRST_CREDIT, PART_BYTES, SMALL
from aiotensor._rpc.program_order import Lines, Place
from aiotensor._state import capture
from aiotensor._transport import Limits, Link
from aiotensor._transport.frames import PACK


class _Lane:
    """What may still be sent, of calls or of bytes."""

    __slots__ = ("asked", "index", "left", "limit", "low", "priority")

    def __init__(self, index: int) -> None:
        self.index = index
        self.limit = self.left = FIRST_CREDIT[index]
        self.low = self.left // 2
        """With less than this left, more is asked for. 0 once that is done."""
        self.asked: tuple[int, bool] | None = None
        """What the ASK that is unanswered said."""
        self.priority = 0
        """That of the last request that had to wait for this lane."""


class _Held(Place):
    """A captured request. Make it in `default_modes`."""

    free = False
    """It is first in its lines, and so in one of `SendQueue`'s heaps."""
    _parts: Sequence[Part] = ()
    _borrowed: tuple[Borrowed, ...] = ()

    def __init__(
        self,
        kind: int,
        channel: int,
        meta: bytes,
        body: bytes,
        parts: list[Part],
        copy: bool | None,
        nbytes: int,
        lines: "Lines[_Held]",
    ) -> None:
        header = m.decode_header(meta)
        # A request that needs no bytes leaves by its rank, and none of a later rank passes it.
        lined = nbytes > SMALL or header.object != 0 or lines.has_task_of(header)
        Place.__init__(self, kind, channel, header, lined)
        self.kind, self.nbytes, self._meta, self._body = kind, nbytes, meta, body
        if parts:
            self._state = capture()
            self._parts = parts if copy is None else [self._keep(part, copy) for part in parts]

    def _keep(self, part: Part, copy: bool) -> Part:
        if not copy and part.nbytes > PACK and (borrowed := borrow(part.tensor)):
            self._borrowed = (*self._borrowed, borrowed)
            return Part(part.tensor.detach(), part.nbytes, part.device)
        return m.copy_parts([part])[0]

    def send(self, link: Link) -> None:
        if not self._parts:
            link.send(self.kind, self.channel, self._meta, self._body)
            return
        if any(borrowed.changed() for borrowed in self._borrowed):
            raise CodecError(
                "a tensor was changed while copy=False had it borrowed, so the call was not made: "
                "leave it alone until the call settles, or use copy=True"
            )
        # Device parts are read on the streams on which they were captured.
        message = self.kind, self.channel, self._meta, self._body, self._parts
        self._state.call(link.send, *message, False if self._borrowed else None)


class SendQueue:
    """One connection's credit, and the requests that are held."""

    def __init__(
        self,
        limits: Limits,
        tell: Callable[[int, int, bytes], None],
        fail: Callable[[int, BaseException], None],
    ) -> None:
        self._lines: Lines[_Held] = Lines()
        self.held = self._lines.waiting
        self._limits, self._tell, self._fail = limits, tell, fail
        self._loop = asyncio.get_running_loop()
        self._link: Link | None = None
        self._lanes = self.calls, self._bytes = _Lane(CALLS), _Lane(BYTES)
        self.floor: float = inf
        """While more calls are left than this, a small request may just be sent, and counted."""
        self._free: tuple[list[tuple[int, int]], ...] = [], [], []
        """Heaps of the ranks of those that wait only for credit: probes, small and large ones."""
        self._nbytes = 0
        self._due = False

    def send(
        self,
        kind: int,
        channel: int,
        meta: bytes,
        body: bytes,
        parts: list[Part],
        copy: bool | None,
    ) -> bool:
        """Send a request, or else hold it and return False. Then `pump` must follow."""
        link, nbytes = self._link, len(body)
        for part in parts:
            nbytes += part.nbytes + PART_BYTES
        if link is None or not self._may_leave(link, kind, nbytes, len(parts)):
            self._hold(kind, channel, meta, body, parts, copy, nbytes)
            return False
        link.send(kind, channel, meta, body, parts, copy)
        if kind < m.PING:
            self._spend(nbytes)
        return True

    def _may_leave(self, link: Link, kind: int, nbytes: int, parts: int) -> bool:
        """A probe needs no credit, and the link is to refuse at once what it never could send."""
        if kind >= m.PING or link.closed:
            return True
        if nbytes - parts * PART_BYTES > self._limits.max_message_bytes:
            return True
        return not self.held and self.calls.left > 0 and nbytes <= max(self._bytes.left, SMALL)

    def _spend(self, nbytes: int) -> None:
        """After sending, so that the callee has seen all that an ASK counts."""
        self.calls.left -= 1
        if nbytes > SMALL:
            self._bytes.left -= nbytes
        if self.held:
            return  # The first that has to wait will ask. Two ASKs for each ROOM would multiply.
        for lane in self._lanes:
            if lane.low and lane.left < lane.low:
                self._ask(lane, 0, False)
        self.floor = self.calls.low

    def _ask(self, lane: _Lane, need: int, urgent: bool) -> None:
        if lane.asked != (need, urgent):
            lane.asked, lane.low = (need, urgent), 0
            self._tell(m.ASK, 0, m.DEMAND.pack(lane.index, lane.limit - lane.left, need, urgent))

    def granted(self, meta: bytes) -> None:
        """A ROOM has come."""
        index, limit = m.SUPPLY.unpack(meta)
        lane = self._lanes[index]
        lane.left += limit - lane.limit
        lane.limit, lane.low, lane.asked = limit, max(lane.left // 2, 0), None
        self.pump()

    # Held requests

    def _hold(
        self,
        kind: int,
        channel: int,
        meta: bytes,
        body: bytes,
        parts: list[Part],
        copy: bool | None,
        nbytes: int,
    ) -> None:
        limits, what = self._limits, "a connection" if self._link is None else "room at the callee"
        if nbytes > SMALL and self._nbytes and self._nbytes + nbytes > limits.max_queued_bytes:
            raise Overloaded(f"{self._nbytes:,} bytes wait here for {what} (max_queued_bytes)")
        if len(self.held) >= limits.max_calls:
            raise Overloaded(f"{len(self.held):,} calls wait here for {what} (max_calls)")
        held = _Held(kind, channel, meta, body, parts, copy, nbytes, self._lines)
        self._lines.join(held)
        self.floor = inf
        self._nbytes += nbytes
        self._offer(held)

    def _offer(self, held: _Held) -> None:
        if not held.free and (not held.follows or self._lines.is_first(held)):
            held.free = True
            heappush(self._free[(held.kind < m.PING) + (held.nbytes > SMALL)], held.rank)

    def _remove(self, held: _Held) -> None:
        self._nbytes -= held.nbytes
        for head in self._lines.leave(held):
            self._offer(head)

    def withdraw(self, channel: int) -> bool:
        """Returns whether the request was held."""
        if (held := self.held.get(channel)) is None:
            return False
        self._remove(held)
        if not self._due:  # Not at once: those behind it may be the next to be cancelled.
            self._due = True
            self._loop.call_soon(self._resume, context=Context())
        return True

    def _resume(self) -> None:
        self._due = False
        if len(self._free[1]) + len(self._free[2]) > 2 * len(self.held):
            for heap in self._free:
                heap[:] = sorted(rank for rank in heap if rank[1] in self.held)
        self.pump()

    def attach(self, link: Link) -> None:
        self._link = link
        self.pump()

    def pump(self) -> None:
        """Send the held requests for which there is credit, and ask for the next one's."""
        while (link := self._link) is not None and not link.closed and (held := self._next()):
            self._remove(held)
            try:
                held.send(link)
            except Exception as error:
                self._fail(held.channel, error)
            else:
                if held.kind < m.PING:
                    self._spend(held.nbytes)
        self.floor = inf if link is None or self.held else self.calls.low

    def _next(self) -> _Held | None:
        probes, smalls, larges = self._free
        probe = self._first(probes) if probes else None
        small, large = self._first(smalls), self._first(larges) if larges else None
        if probe or not (first := small or large):
            return probe
        if small and large and large.rank < small.rank:
            first = large
        if not self._has(self.calls, 1, first):
            return None
        return large if first is large and self._has(self._bytes, large.nbytes, large) else small

    def _has(self, lane: _Lane, need: int, held: _Held) -> bool:
        priority = -held.rank[0]
        if need <= lane.left:
            lane.priority = priority
            return True
        self._ask(lane, need, priority > lane.priority)
        return False

    def _first(self, heap: list[tuple[int, int]]) -> _Held | None:
        while heap:
            if (held := self.held.get(heap[0][1])) is not None:
                return held
            heappop(heap)
        return None

    def close(self) -> dict[int, _Held]:
        """Gives the requests that were held."""
        held = self.held.copy()
        self._lines.clear()
        self._nbytes = 0
        return held
