"""Sending new calls around a callee that may be stuck.

Once a caller gives up on a call, it counts as load no more, though its thread, its kernel or the
callee's very loop may run on. Word of that from the callee would come too late for the next call,
or never. So the callee is under suspicion from that moment, until it has answered pings with the
news that nothing is stuck. A ping follows the cancellation on one socket, so it sees the effect.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextvars import Context
from math import inf
from time import monotonic
from typing import Any, TypeVar

from aiotensor._rpc.caller import Call, Caller, Options
from aiotensor._rpc.client import Target, request
from aiotensor._rpc.messages import PING
from aiotensor._rpc.streaming import StreamCall

T = TypeVar("T")

_CLEAR_ANSWERS = 2
"""A cancellation may take some turns of the callee's loop to reach a thread's future."""
_LONGEST_PAUSE = 0.25
"""Seconds between pings. Below this it is half the stuck call's age, so its end is seen soon."""
_ALIKE = 0.1
"""Seconds. Under overload every callee is briefly stuck, and their loads must still decide."""


class _Ping(Call):
    def _wind_down(self) -> None:
        self.cancel()  # Closing does not wait for it.


class Suspicion(Target):
    """Follows one connection. `changed` is called whenever `since` has."""

    _options = Options(inf)

    def __init__(self, caller: Caller, changed: Callable[["Suspicion"], object]) -> None:
        self.caller, self._changed = caller, changed
        self.since = inf
        """From when the callee may have been stuck. Infinite while it is not suspected."""
        self.answers = 0
        self.given_up: set[int] = set()
        """The channels of the calls that were given up since the last answer."""
        self._clear = 0
        self._ping: Call | None = None
        self._verdict: asyncio.Future[None] | None = None
        caller.closed.add_done_callback(self._closed, context=Context())
        caller.on_given_up = self._call_given_up

    def _route(self) -> Caller:
        return self.caller

    def _closed(self, _: object) -> None:
        self.caller.on_given_up = None  # It would be a cycle, which holds the link's memory.

    def _call_given_up(self, call: Call) -> None:
        if call._name not in ("ping", "describe"):
            self.given_up.add(call._channel)
            self.raise_doubt()
        if isinstance(call, StreamCall):
            call.verdict = self._verdict = self._verdict or self.caller.loop.create_future()

    def raise_doubt(self) -> None:
        self._clear = 0 if self._ping is None else -1  # A ping that has left says nothing of this.
        if self.since == inf:
            self.caller.loop.call_soon(self._ask, context=Context())
            self._set(monotonic())

    def has_earlier_calls(self) -> bool:
        """Whether anybody still waits for a call that may be what holds up the ping."""
        last = inf if self._ping is None else self._ping._channel
        return any(n < last and not call._stopped for n, call in self.caller.pending.items())

    def _ask(self) -> None:
        self._ping = request(_Ping, PING, self, "ping", (), {})
        self._ping.add_done_callback(self._answered)

    def _answered(self, ping: Any) -> None:
        self._ping = None
        self.given_up.clear()
        failed = ping.cancelled() or ping.exception() is not None  # The connection is ending.
        self.answers += not failed
        age = None if failed else ping.result()
        if type(age) is float and 0 <= age < inf:
            self._clear = 0
            self.caller.loop.call_later(min(age / 2 + 0.001, _LONGEST_PAUSE), self._ask)
            self._set(monotonic() - age)
        elif not failed and self._clear + 1 < _CLEAR_ANSWERS:
            self._clear += 1
            self._ask()
            self._set(monotonic())
        else:
            self._set(inf)
        if self._ping is None and self._verdict is not None:
            self._verdict.set_result(None)
            self._verdict = None

    def _set(self, since: float) -> None:
        self.since = since
        self._changed(self)


def least_suspect(since: Mapping[T, float]) -> list[T]:
    """Those that are not suspected or, if all are, those that have been for the shortest time."""
    latest = max(since.values(), default=inf)
    return [each for each, time in since.items() if time >= latest - _ALIKE]
