"""How the end of a request reaches the calls that its handler makes.

A call that the handler awaits is cancelled with the handler's task, as anything is in asyncio, so
`asyncio.shield` protects it. Two kinds of call are beyond that cancellation, and are followed here:
those that the handler started and left, and those of its threads.
"""

import asyncio
from collections.abc import Sequence
from contextvars import ContextVar
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any
from weakref import ref

from aiotensor._errors import DeadlineExceeded
from aiotensor._futures.entry import on_loop
from aiotensor._futures.threads import Job, running_job
from aiotensor._futures.waiters import cancel_alone, is_private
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
    relays = False
    """The handler only passes the request on."""
    children: "dict[Call, Job | None] | None" = None
    """The unsettled calls of the handler and of its threads, each with its job, if known."""
    _leftovers: "Sequence[ref[Call]]" = ()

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

    def check_in_time(self) -> None:
        """For any thread, before it starts work that only this request waits for."""
        if self.cancelled or monotonic() >= self.deadline:
            raise DeadlineExceeded(
                "the call's time ran out before its turn came, and it was not run"
            )

    def adopt(self, call: "Call") -> float:
        """Follow a call of the handler or one of its threads, and give the time when it must end.

        A task is told of a cancellation once, and may then make calls to clean up. A thread can't
        be told, so its later calls are cancelled.
        """
        job = running_job.get()
        on_thread = call.get_loop() is not self.callee.loop
        children = vars(self).setdefault("children", {})
        children[call] = job
        call._producers_references = 2
        asyncio.Future.add_done_callback(call, children.pop)
        if on_thread and self.cancelled and _is_abandoned(job):
            raise asyncio.CancelledError("the request that this call serves was cancelled")
        # Any other call may yet be shielded or shared, so it can't be sent with this deadline.
        bound = self.relays or (on_thread and (job is None or job.future is self.work))
        return self.deadline if bound or monotonic() >= self.deadline else inf

    def cancel(self) -> None:
        if self.cancelled:
            return
        self.cancelled = True
        self.deadline = inf
        self._leftovers = [*map(ref, [*(self.children or ())])]
        # A task that is cancelled before its first step would never get to report its end.
        if self.started and self.work is not None:
            cancel_alone(self.work)
        self._interrupt_threads()

    def cancel_leftovers(self) -> None:
        """The cancelled handler has ended: so do its calls that nobody holds or has shielded."""
        self._interrupt_threads()
        for reference in self._leftovers:
            box: list[Any] = [reference()]
            own = box[0] is not None and box[0].get_loop() is self.callee.loop
            if own and not (box[0].done() or box[0]._shielded) and is_private(box):
                box[0].interrupt()

    def _interrupt_threads(self) -> None:
        for call, job in list((self.children or {}).items()):
            if call.get_loop() is not self.callee.loop and _is_abandoned(job):
                on_loop(call.get_loop(), call.interrupt)


def _is_abandoned(job: Job | None) -> bool:
    return job is None or job.future.cancelled()


current_scope: ContextVar[Scope | None] = ContextVar("aiotensor.scope", default=None)
