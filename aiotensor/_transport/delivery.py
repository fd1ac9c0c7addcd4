"""Giving a link's messages to its receiver, without holding the loop for long.

One read may bring hundreds of small requests, and each takes the receiver far longer than it took
to parse. So a callee is given them in *slices*, between which the loop turns, and serves its timers
and its other connections. The links that are *behind* share one slice's time in each turn.

The invariant: a message that waits for its slice is as if it had not been read yet. All keep their
order, but for one kind, such as pings, that the receiver lets pass.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import Context
from math import inf
from operator import itemgetter
from time import monotonic
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

from aiotensor._codec.pieces import IN_PIECES
from aiotensor._errors import PeerLost
from aiotensor._state import default_modes
from aiotensor._transport.frames import OVERHEAD
from aiotensor._transport.long_messages import LongMessage
from aiotensor._transport.receive import Arrival, Buffer, Inbox
from aiotensor._transport.send import SLICE
from aiotensor._transport.writer import FrameWriter

_MOST_AHEAD = 1 << 20
"""Bytes of messages that wait for their slice, past which no more are read. A choice: room for the
small calls of a few hundred tasks."""

_kind, _meta, _body, _buffers = itemgetter(0), itemgetter(2), itemgetter(3), itemgetter(4)

_behind: "WeakKeyDictionary[asyncio.AbstractEventLoop, WeakSet[Delivery]]" = WeakKeyDictionary()


class Receiver(Protocol):
    """Takes what a link receives. A link never calls it from inside one of its own public methods.

    Messages and refusals are handed over in torch's default modes.
    """

    def message_received(
        self, kind: int, channel: int, meta: bytes, body: bytes, buffers: Sequence[Buffer]
    ) -> None:
        """`buffers` are the parts: private and complete. The receiver may keep them."""

    def message_refused(self, kind: int, channel: int, error: Exception) -> None:
        """An incoming message was dropped. The link lives."""

    def send_failed(self, kind: int, channel: int, error: Exception) -> None:
        """An outgoing message failed after `send` returned, and won't arrive. The link lives."""

    def link_lost(self, error: PeerLost) -> None:
        """Called once, last, whoever ended the link."""


class Delivery:
    """Takes one link's arrivals from its inbox to its receiver."""

    receiver: Receiver

    def __init__(
        self,
        inbox: Inbox,
        writer: FrameWriter,
        ended: Callable[[], None],
        failed: Callable[[BaseException], None],
    ) -> None:
        """`ended` is called after each slice, and `failed` with what the receiver raises."""
        self.behind = False
        """Messages wait for their slice, which the loop's next turn gives them."""
        self.in_slice = self.settled = False
        """Between the messages of a slice, only the receiver runs. So during one it may set
        `settled`, to note that the thread is in its state. The slice's end clears both."""
        self._inbox, self._writer, self._ended, self.failed = inbox, writer, ended, failed
        self._loop = asyncio.get_running_loop()
        self._all_behind = _behind.setdefault(self._loop, WeakSet())
        self._first: int | None = None
        """The kind that passes messages which wait. None if there are no slices."""
        self._slice_ends = inf

    def tell_beginnings(
        self, begun: Callable[[int, int, bytes], None], dropped: Callable[[int], None]
    ) -> None:
        """Call `begun(kind, channel, meta)` for a message that later ones may overtake.

        That message is then received or refused, or else `dropped(channel)` is called.
        """
        self._begun, self._dropped = begun, dropped
        self._inbox.tells_beginnings = True

    def in_slices(self, first: int, may_run: Callable[[int, bytes], bool]) -> None:
        """Let the loop turn between slices. The kind `first` passes messages that wait.

        A long message is parsed ahead only while `may_run(kind, meta)`.
        """
        self._first, self._may_run = first, may_run

    def extend_slice(self) -> None:
        """For the receiver, while it is given a message: let this slice take all that was read."""
        self._slice_ends = inf

    def is_full(self) -> bool:
        """Whether so much waits that no more should be read. One message with parts is so much."""
        arrivals = self._inbox.arrivals
        room = _MOST_AHEAD - OVERHEAD * len(arrivals)
        if room <= 0 or any(map(_buffers, arrivals)):
            return True
        return sum(map(len, map(_meta, arrivals))) + sum(map(len, map(_body, arrivals))) >= room

    def hand_over(self, last: bool = False) -> None:
        """Give the receiver a slice of what has arrived, or all of it if this is the `last`."""
        self._writer.burst_ends = 0.0
        arrivals, received = self._inbox.arrivals, self.receiver.message_received
        if sliced := len(arrivals) > 1 and self._first is not None:
            self._slice_ends = inf if last else monotonic() + SLICE / (len(self._all_behind) + 1)
        self.in_slice = True
        try:
            with default_modes():
                while arrivals:
                    arrival: Any = arrivals.popleft()
                    if type(arrival[4]) is tuple:  # It has no parts.
                        received(*arrival)
                    elif not self._give(arrival, last):
                        self._fall_behind()
                        break
                    if sliced and monotonic() > self._slice_ends and arrivals:
                        self._fall_behind()
                        break
        except BaseException as error:
            self.failed(error)
        finally:
            self.in_slice = self.settled = False
        self._ended()

    def _give(self, arrival: Arrival, last: bool) -> bool:
        """Hand over any other `Arrival`, or put back one that needs more turns to be parsed."""
        outcome: Any
        kind, channel, meta, body, outcome = arrival
        if type(outcome) is list and outcome and body == IN_PIECES:
            outcome = LongMessage(outcome, frees=self._first is not None)
        if type(outcome) is LongMessage:
            wanted = self._first is None or self._may_run(kind, meta)
            if wanted and not last and outcome.advance():
                self._inbox.arrivals.appendleft((kind, channel, meta, body, outcome))  # type: ignore[arg-type]
                return False
            outcome = outcome.buffers()
        if isinstance(outcome, Exception):
            self.receiver.message_refused(kind, channel, outcome)
        elif outcome is True:
            self._begun(kind, channel, meta)
        elif outcome is False:
            self._dropped(channel)
        else:
            self.receiver.message_received(kind, channel, meta, body, outcome)
        return True

    def _fall_behind(self) -> None:
        if not self.behind:
            self.behind = True
            self._all_behind.add(self)
            self._loop.call_soon(self._next_slice, context=Context())

    def _next_slice(self) -> None:
        self.behind = False
        self._all_behind.discard(self)
        if self._first in map(_kind, arrivals := self._inbox.arrivals):
            ordered = sorted(arrivals, key=lambda arrival: arrival[0] != self._first)
            arrivals.clear()
            arrivals += ordered
        if arrivals:
            self.hand_over()

    def close(self) -> Receiver:
        """Give up the receiver, so that what it holds need not wait for the cycle collector."""
        receiver = self.receiver
        for name in "receiver", "_begun", "_dropped", "_may_run":
            vars(self).pop(name, None)
        return receiver
