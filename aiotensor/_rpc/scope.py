"""How a request's deadline and cancellation reach the calls that its handler makes."""

import asyncio
from contextvars import ContextVar
from math import inf
from typing import TYPE_CHECKING, Any

from aiotensor._futures.entry import on_loop
from aiotensor._rpc.messages import Request

if TYPE_CHECKING:
    from aiotensor._rpc.callee import Callee
    from aiotensor._rpc.pending import Call


class Scope:
    """A request that is being served."""

    # Most requests end before they need any of these, so they start as class attributes.
    work: "asyncio.Future[Any] | None" = None
    """The task or future that will give the reply."""
    started = False
    cancelled = False
    """Nobody waits for the reply any more."""
    _children: "set[Call] | None" = None

    def __init__(
        self, callee: "Callee", channel: int, deadline: float, nbytes: int, request: Request
    ) -> None:
        self.callee = callee
        self.request = request
        self.nbytes = nbytes
        self.channel = channel
        self.deadline = deadline
        """Infinite once the request is over: a task that outlives its handler is on its own."""

    @property
    def task(self) -> int:
        """The caller's task, among those of all connections. The handler's calls count as its."""
        return hash((id(self.callee), self.request.task)) >> 2

    def adopt(self, call: "Call") -> float:
        """Make `call` end with this request, and give the time by which it must.

        Any thread may call this. A task is told of a cancellation once, and may then make calls
        to clean up. A thread can't be told, so its later calls are cancelled.
        """
        children = vars(self).setdefault("_children", set())
        children.add(call)
        call.add_done_callback(children.discard)
        if self.cancelled and call.get_loop() is not self.callee.loop:
            raise asyncio.CancelledError("the request that this call serves was cancelled")
        return self.deadline

    def cancel(self) -> None:
        if self.cancelled:
            return
        self.cancelled = True
        self.deadline = inf
        # A task that is cancelled before its first step would never get to report its end.
        if self.started and self.work is not None:
            self.work.cancel()
        for call in list(self._children or ()):
            on_loop(call.get_loop(), call.interrupt)


current_scope: ContextVar[Scope | None] = ContextVar("aiotensor.scope", default=None)
