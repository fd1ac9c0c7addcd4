"""The callee's half of backpressure: sharing a server's memory among its connections.

A server holds requests until their handlers end, and replies until their clients read them. The
`Budget` bounds both. It gives each connection's `Account` credit for requests (see `credit`), and
marks one whose replies pile up as *backed up*, so that no more of its handlers start. Those that
have started still make theirs, and what the budget has no room for is *spilled* to disk.

A connection may hold twice what is left free: one alone two thirds at most, and many equal shares.
So there is always room for a newcomer. Nothing may wait for ever, so three things are given beyond
that rule: a little to whoever holds next to nothing, one request of any size at a time, and a
*reserve*. That is for a connection which has waited in vain, since the calls that fill the budget
may be waiting for its next one: a barrier's, or a stream that it feeds. What is so *borrowed* takes
nothing from the others' shares.

Calls pay nothing for this. What a connection holds is measured when it asks for credit, when its
replies pile up, and on a timer for as long as anybody waits.
"""

import asyncio
import threading
from collections.abc import Sequence
from contextvars import Context
from time import monotonic
from typing import Protocol

from aiotensor._buffers import memory
from aiotensor._codec import Part
from aiotensor._errors import CodecError, Overloaded, PeerLost
from aiotensor._futures.entry import on_loop
from aiotensor._rpc import messages as m
from aiotensor._rpc.messages import BYTES, CALLS, FIRST_CREDIT, SMALL
from aiotensor._transport import Link

_ALWAYS = FIRST_CREDIT[CALLS] // 16, FIRST_CREDIT[BYTES] // 16
"""What any connection may hold, however full the server is: 32 calls, and 64 KiB."""
_ENOUGH = 256 << 20
"""What one connection holds at first, however large the budget. A choice: more would only lengthen
a queue. But calls may be waiting for each other, so it doubles while none of them ends."""
_FEW = 4
"""So many messages are enough too, whatever their size."""
_SPARE = 32
"""Whoever asks for bytes gets one part in this many of those that are free, since asking costs half
as much as a call. A choice: so many connections are then promised half of the budget."""
_MOST_CALLS = 2048
"""The most credit for calls that is given at once. A choice: a ping waits in the socket behind so
many at most, and it still allows 10,000 calls a second over a round trip of 100 ms."""
_RESERVE = 2
"""Budgets that a server holds with its reserve, apart from its largest request. By default that is
a quarter of the container."""
_IDLE = 1.0
"""Seconds without an ASK after which a full server takes credit back, or without a grant after
which a connection has waited in vain. The first costs it one round trip, which is little."""
_AHEAD = 100e-6
"""Seconds for which threads may run ahead of a loop that is spilling. A choice: a batch, which
other clients share, then waits a few times and not for each of its calls."""
_READING = 16 << 20
"""A client that takes so many bytes within `_IDLE` is reading: it is more than Linux's largest
default socket buffers, 4 MiB for sending and 6 MiB for receiving, would take in its place."""
_READERS_BUDGETS = 2
"""With no room on disk: how many more budgets of replies may wait in memory for such a client."""
_PATIENCE, _QUICK = 0.25, 512 << 20
"""Before a reply is dropped, the loop is held for a client that takes so many bytes a second. All
clients together may fall so many seconds behind that. Choices: one may be collecting garbage, and
at this rate sending a reply holds the loop not much longer than making and copying it did."""
_SOONEST, _LATEST = 0.002, 0.05
"""Seconds between looks for room: while they find some, and at most. Whoever waits has a share of
the budget queued here already, so the server has work in the meantime."""
_REST = 20
"""Looks take at most about one part in this many of the loop's time, however many connections. So
does waiting for clients that fall behind."""


class Holder(Protocol):
    """The serving end of a connection."""

    link: Link
    loop: asyncio.AbstractEventLoop

    def holds(self) -> tuple[int, int]:
        """Its requests whose handlers have not ended, and their bytes."""

    def tell(self, kind: int, channel: int, meta: bytes = b"") -> None: ...

    def set_backed_up(self, backed_up: bool) -> None: ...


class _Share:
    """One connection's part of one lane."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.window = self.limit = FIRST_CREDIT[index]
        """How much credit it would be given, and the most that it may have sent in all."""
        self.sent = self.limit
        """As of its last ASK. Before any, its first credit is not counted as promised."""
        self.enough = _ENOUGH
        self.held = self.need = 0
        self.urgent = self.in_reserve = False
        self.largest = 0
        """The largest request that it has waited for since it last held nothing."""
        self.counted = 0
        """What it holds and is promised, as it stands in the budget's total."""
        self.own: int | None = None
        """While it is beyond its share: what it held when it began to borrow."""
        self.borrowed = 0
        """Its requests and credit beyond that."""


class Budget:
    """One server's memory for requests and replies."""

    def __init__(self, nbytes: int, disk: int) -> None:
        self.disk, self.spilled = disk, 0
        """The most bytes of replies on disk, and those that are there."""
        self.sizes = max(nbytes // SMALL, FIRST_CREDIT[CALLS]), nbytes
        """By lane. A small call is counted, and taken to need `SMALL` bytes."""
        self.totals, self.borrowed = [0, 0], [0, 0]
        self.unsent = 0
        """Bytes of replies, which are part of the total too."""
        self.largest = 0
        """The bytes of the largest request that may be here, as of the last look."""
        self.accounts: set[Account] = set()
        self.waiting: dict[Account, None] = {}
        """Those that lack credit for a request or are backed up, the longest waiting first."""
        self._timer: asyncio.TimerHandle | None = None
        self._period = _SOONEST
        self._rest = self._full_at = 0.0
        self._patience, self._pushed_at = _PATIENCE, 0.0
        """The seconds for which the loop could still be held in vain, as of that time."""

    def push(self, link: Link) -> bool:
        """Hold the loop, to send more of a client's replies. Returns whether it is keeping up."""
        began = monotonic()
        patience = min(self._patience + (began - self._pushed_at) / _REST, _PATIENCE)
        taken = link.push(max(patience, 0.0))
        self._pushed_at = monotonic()
        self._patience = patience + taken / _QUICK - (self._pushed_at - began)
        return taken > 0 and self._patience > 0

    def look_soon(self) -> None:
        """Somebody got less than they wanted, perhaps only because the totals are out of date."""
        if self._timer is None or self._period > _SOONEST:
            self._arm(_SOONEST)

    def _arm(self, period: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._period, loop = period, asyncio.get_running_loop()
        self._timer = loop.call_later(max(period, self._rest), self._look, context=Context())

    def _look(self) -> None:
        self._timer, self.largest, began = None, 0, monotonic()
        for account in [*self.accounts]:
            account.measure()
            self.largest = max(self.largest, account.largest)
            if account.asked_at < began - _IDLE and account not in self.waiting:
                account.take_back()
        served = [account.serve() for account in [*self.waiting]]
        self._rest = _REST * (monotonic() - began)
        if self.waiting:
            if began > self._full_at + memory.IDLE:
                memory.free_unused()
            self._full_at = began
            self._arm(_SOONEST if any(served) else min(2 * self._period, _LATEST))


class Account:
    """What one connection holds of a `Budget`, and is promised."""

    def __init__(self, budget: Budget, holder: Holder) -> None:
        self.asked_at = 0.0
        self._budget, self._holder = budget, holder
        self._shares = _Share(CALLS), _Share(BYTES)
        self._unsent = self._spilled = self._framed = 0
        self._no_disk = ""
        """Why its last reply could not be spilled, for as long as it has been backed up since."""
        self._reading_until = self._ahead_until = 0.0
        self._too_slow = False
        """It was waited for in vain, and has been backed up ever since."""
        self._backed_up = self._has_waited = False
        budget.accounts.add(self)

    @property
    def largest(self) -> int:
        share = self._shares[BYTES]
        return min(share.largest, share.counted)

    @property
    def most(self) -> int:
        """Bytes of requests that only a caller who ignores its credit can have here."""
        return _RESERVE * self._budget.sizes[BYTES] + FIRST_CREDIT[BYTES] + self.largest

    def measure(self) -> None:
        link, (calls, nbytes) = self._holder.link, self._holder.holds()
        self._count(calls, nbytes + link.arriving_bytes, link.unsent_bytes, link.spilled_bytes)
        # Large replies are framed only as fast as the socket takes them.
        if link.framed >= self._framed + _READING:
            self._framed, self._reading_until = link.framed, monotonic() + _IDLE

    def _count(self, calls: int, nbytes: int, unsent: int, spilled: int) -> None:
        self._budget.unsent += unsent - self._unsent
        self._budget.spilled += spilled - self._spilled
        self._unsent, self._spilled = unsent, spilled
        for share, held in zip(self._shares, (calls, nbytes + unsent), strict=True):
            share.held = held
            self._recount(share)

    def _recount(self, share: _Share) -> None:
        counted = share.held + max(share.limit - share.sent, 0)
        self._budget.totals[share.index] += counted - share.counted
        requests = counted - self._unsent * (share.index == BYTES)
        borrowed = 0 if share.own is None else max(requests - share.own, 0)
        self._budget.borrowed[share.index] += borrowed - share.borrowed
        share.counted, share.borrowed = counted, borrowed

    def _free(self, share: _Share) -> tuple[int, int]:
        """What would be free were this share not here, and what the others have borrowed."""
        budget, index = self._budget, share.index
        free = budget.sizes[index] - budget.totals[index] + share.counted
        return free, budget.borrowed[index] - share.borrowed

    # Credit

    def asked(self, meta: bytes) -> None:
        """An ASK has come."""
        if len(meta) != m.DEMAND.size or meta[0] > BYTES:
            raise CodecError("a caller's request for credit is damaged")
        index, sent, need, urgent = m.DEMAND.unpack(meta)
        share, budget = self._shares[index], self._budget
        share.sent, share.need, share.urgent = sent, need, urgent
        if need:
            most = budget.sizes[BYTES] if index == BYTES else _MOST_CALLS
            share.window = min(2 * max(share.window, need), most)
            share.enough = max(share.enough, _FEW * need)
        self.asked_at = monotonic()
        self.measure()
        if not share.held:
            share.largest = 0
        self._grant(share)
        if share.need:
            budget.waiting[self] = None
        if share.need or share.limit - sent < share.window:
            budget.look_soon()

    def _grant(self, share: _Share) -> bool:
        size, need = self._budget.sizes[share.index], share.need
        free, lent = self._free(share)
        room = min(2 * (free + lent) // 3, share.enough) - share.held
        window = max(share.window, min(free // _SPARE, _ENOUGH // 4) if share.index == BYTES else 0)
        credit = max(min(window, room), _ALWAYS[share.index] - share.held)
        alone = share.held <= size // 8 and share.held < free
        if need <= credit:
            share.in_reserve &= not need
            share.own = None if room > 0 else share.own
        elif alone or (share.urgent and share.held + need <= free) or self._fits_reserve(share):
            credit, share.own = need, share.held if share.own is None else share.own
        limit = max(share.limit, share.sent + credit)
        if limit < share.sent + need or (limit == share.limit and not need):
            return False
        share.need, share.largest = 0, max(share.largest, need)
        self._set_limit(share, min(limit, 2**64 - 1))
        return True

    def _fits_reserve(self, share: _Share) -> bool:
        if not share.in_reserve or self._backed_up or share.held + share.need > share.enough:
            return False
        budget = self._budget
        return budget.totals[BYTES] + share.need - budget.largest <= _RESERVE * budget.sizes[BYTES]

    def _set_limit(self, share: _Share, limit: int) -> None:
        share.limit = limit
        self._recount(share)
        self._holder.tell(m.ROOM, 0, m.SUPPLY.pack(share.index, limit))

    def take_back(self) -> None:
        """End the credit that was given after its last ASK."""
        for share in self._shares:
            if share.limit > share.sent:
                share.window, share.enough = FIRST_CREDIT[share.index], _ENOUGH
                self._set_limit(share, share.sent)

    def serve(self) -> bool:
        """Give it what it waits for, if there is room now. Returns whether it got anything."""
        large, self._has_waited = self._shares[BYTES], True
        if large.need and not self._backed_up and monotonic() > self.asked_at + _IDLE:
            large.enough = max(large.enough, 2 * (large.held + large.need))
            large.in_reserve = True
            self.asked_at = monotonic()
        served = [self._grant(share) for share in self._shares if share.need]
        if self._backed_up and not self._has_too_much_unsent():
            self._backed_up, self._too_slow, self._no_disk = False, False, ""
            self._holder.set_backed_up(False)
            served.append(True)
        if any(served):
            self.asked_at = monotonic()
            self._budget.waiting.pop(self, None)
            if self._backed_up or any(share.need for share in self._shares):
                self._budget.waiting[self] = None
        return any(served)

    # Replies

    def _has_too_much_unsent(self) -> bool:
        # Its own credit is left out: a client that isn't reading is not using that either.
        share = self._shares[BYTES]
        free = sum(self._free(share)) - share.held
        channels = self._holder.link.unsent_channels
        if (self._spilled and channels) or (self._unsent > _ENOUGH and channels > _FEW):
            return True
        return self._unsent > max(2 * free, FIRST_CREDIT[BYTES])

    def piled_up(self) -> None:
        """The link has just queued a message, and has many bytes unsent."""
        self.measure()
        if not self._backed_up and self._has_too_much_unsent():
            self._backed_up = True
            self._holder.set_backed_up(True)
            self._budget.waiting[self] = None
            self._budget.look_soon()

    def spills(
        self, kind: int, channel: int, meta: bytes, body: bytes, parts: Sequence[Part]
    ) -> bool:
        """While backed up, before a result is sent: send it by the disk, if memory is full.

        Raises `Overloaded` if it fits in neither, and has to be dropped.
        """
        budget, nbytes = self._budget, len(body) + sum(part.nbytes for part in parts)
        if nbytes <= SMALL:
            return False
        self.measure()
        if budget.unsent + nbytes <= budget.sizes[BYTES]:
            return False
        # As with memory, it may take twice what it leaves: of the setting, and of half the disk.
        own, held = self._spilled + nbytes, budget.spilled + nbytes
        try:
            if own > 2 * (budget.disk - held):
                raise OSError("this client has used its share of max_spilled_bytes")
            self._holder.link.send_by_disk(kind, channel, meta, body, parts, own + held)
        except PeerLost:
            raise
        except OSError as error:
            self._no_disk = str(error)
        else:
            self._no_disk = ""
            self.measure()
            return True
        if not self._makes_room(2):
            raise self._unread()
        return False

    def check_reading(self) -> None:
        """For any thread, before it starts work whose result this client is to be sent."""
        if self._no_disk and self._is_over(1):
            raise self._unread()
        if self._spilled and monotonic() > self._ahead_until and not asyncio._get_running_loop():
            # A thread can make results faster than the loop spills them.
            on_loop(self._holder.loop, (turned := threading.Event()).set)
            turned.wait(_IDLE)
            self._ahead_until = monotonic() + _AHEAD

    def _unread(self) -> Overloaded:
        return Overloaded(
            "the server is full of replies that this client has yet to read (max_buffered_bytes), "
            f"and no more can wait on disk: {self._no_disk}"
        )

    def _is_over(self, budgets: int) -> bool:
        """Whether it is backed up, and the server has that many whole budgets of unsent replies."""
        budgets += _READERS_BUDGETS * (monotonic() < self._reading_until)
        return self._backed_up and self._budget.unsent > budgets * self._budget.sizes[BYTES]

    def _makes_room(self, budgets: int) -> bool:
        """If it `_is_over`, let its client read until it is not, or has all. Says if that worked.

        Many handlers may end in one turn of the loop, and until that is over nothing leaves.
        """
        link = self._holder.link
        while self._is_over(budgets) and link.unsent_bytes:
            if self._too_slow:
                return False
            self._too_slow = not self._budget.push(link)
            self.measure()
        return True

    def link_lost(self) -> None:
        """What its handlers still hold counts until `close`."""
        for share in self._shares:
            share.need, share.sent = 0, share.limit
        self._budget.waiting.pop(self, None)
        self._backed_up = False
        self._holder.set_backed_up(False)
        self.measure()

    def close(self) -> None:
        self._count(0, 0, 0, 0)
        self._budget.accounts.discard(self)
        if self._has_waited:
            memory.free_unused()
