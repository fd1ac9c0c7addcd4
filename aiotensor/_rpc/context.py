"""The request that a handler is serving, and how its end reaches the calls that it makes.

When a request is cancelled or expires, work done only for it should stop, and work that anybody
else waits for must go on. A call that the handler awaits is cancelled with the handler's task, as
anything is in asyncio, so `asyncio.shield` protects it. Two kinds of call are beyond that
cancellation, and are followed here as the request's children: those that the handler started and
left, and those that its threads make through `connect_sync`.
"""

import asyncio
from collections.abc import Sequence
from contextvars import Context, ContextVar
from math import inf
from time import monotonic
from typing import Any, Protocol, TypeAlias, cast
from weakref import ref

import msgspec

from aiotensor._codec import Codec
from aiotensor._errors import DeadlineExceeded
from aiotensor._futures.entry import on_loop
from aiotensor._futures.future import Future
from aiotensor._futures.threads import Job, running_job
from aiotensor._futures.triage import Reader, requester
from aiotensor._futures.waiters import cancel_alone, has_other_waiters, is_private, leads_only_to
from aiotensor._internals.asyncio_objects import awaited_by, callbacks_of, is_shields, peek_result
from aiotensor._internals.task_steps import running_task
from aiotensor._rpc.messages import Captured, RequestHeader
from aiotensor._state import State

_Maker: TypeAlias = "asyncio.Task[Any] | Job | None"
"""What made a call: a task, an offloaded function's job, or something unknown."""


class Receiver(Reader, Protocol):
    """The serving end of the connection on which a request came."""

    thread: int
    """The identifier of its loop's thread."""
    state: State
    """That in which its handlers start."""

    def check_reading(self) -> None: ...

    def reply(self, request: "RequestContext", value: object) -> None: ...

    def finish(self, request: "RequestContext") -> None: ...

    def queue_answer(self, request: "RequestContext") -> None: ...


class RequestContext(msgspec.Struct, eq=False):
    """A request that is being served. As a struct, it takes no Python to make."""

    callee: Receiver
    channel: int
    deadline: float
    """Infinite once the request is over: a task that outlives its handler is on its own."""
    nbytes: int
    header: RequestHeader
    relays: bool
    """The handler only passes the request on."""
    codec: Codec | None
    """Its own, until it has replied, if it keeps its graph."""
    work: "asyncio.Future[Any] | None" = None
    """The task or future that will give the reply."""
    context: Context | None = None
    """The handler's variables, while `work` is a future."""
    interruptible: bool = True
    """False while `work` is cleaning up, which a cancellation must not cut short."""
    cancelled: bool = False
    """Nobody waits for the reply any more."""
    children: "dict[ref[Future[Any]], _Maker]" = {}
    """The calls that were made on its behalf, each with what made it, for as long as they live."""
    _leftovers: "Sequence[ref[Future[Any]]]" = ()
    """The children that it had when it was cancelled."""
    _shielding: bool = False
    """When it was cancelled, the handler was waiting under `asyncio.shield`."""

    @property
    def task(self) -> int:
        """The caller's task, among those of all connections. The handler's calls count as its."""
        return hash((id(self.callee), self.header.task)) >> 2

    @property
    def timeout(self) -> float:
        return self.header.timeout

    def alone_waits_for(self, future: "asyncio.Future[Any]") -> bool:
        return leads_only_to(future, self.work)

    def work_is_set(self, future: Future[Any]) -> None:
        """The listener of `work`, if that is a future."""
        result = peek_result(future)
        # What is encoded, and on the host, needs no state of the handler's.
        if type(result) is Captured and not (result.parts and _has_device_parts(result)):
            self.context = None
            self.callee.reply(self, result)
            self.callee.finish(self)
        elif future.done():
            self.callee.queue_answer(self)
        else:  # Unlike the future's own method, this names no consumer: the answer is the consumer.
            asyncio.Future.add_done_callback(future, self.work_is_set)

    def check_in_time(self, _: object = None) -> None:
        """For any thread, before it starts work that only this request waits for."""
        if self.callee.backed_up:
            self.callee.check_reading()  # First, since it may wait.
        if self.cancelled or monotonic() >= self.deadline:
            raise DeadlineExceeded(
                "the call's time ran out before its turn came, and it was not run"
            )

    def _check_if_awaited(self, future: Future[Any]) -> None:
        """Refuse to start `future` late, if the handler is waiting for it and nobody else is."""
        if monotonic() < self.deadline and not self.callee.backed_up:
            return
        work = self.work
        if work is None or self.cancelled or awaited_by(work) is not future:
            return
        if not has_other_waiters(future, work):
            self.check_in_time()
            if future.cancelled():
                raise DeadlineExceeded("the call was cancelled as its turn came, and was not run")

    def _follow(self, future: Future[Any], maker: "_Maker") -> None:
        children = self.children
        children[ref(future, children.pop)] = maker

    def adopt(self, call: Future[Any], task: "asyncio.Task[Any] | None", thread: int) -> float:
        """Follow a call that `task`, or else `thread`, makes. Give the time when it must end.

        A task is told of a cancellation once, and may then make calls to clean up. A thread can't
        be told, so its later calls are cancelled.
        """
        if call.get_loop() is self.callee.loop:
            self._follow(call, task)
            own = task is None or task is self.work
            # The call may yet be shielded or shared, so it can't be sent with this deadline.
            return self.deadline if self.relays or (own and monotonic() >= self.deadline) else inf
        job = running_job.get()  # The call is on another loop: it came through `connect_sync`.
        self._follow(call, job)
        if self.cancelled and self._is_abandoned(job):
            raise asyncio.CancelledError("the request that this call serves was cancelled")
        own = thread == self.callee.thread if job is None else job.future is self.work
        return self.deadline if own or (job is None and monotonic() >= self.deadline) else inf

    def cancel(self) -> None:
        """Cancel the handler. Once that has ended, `cancel_leftovers` follows."""
        if self.cancelled:
            return
        self.cancelled = True
        self.deadline = inf
        self._leftovers = [*self.children]
        if awaited := awaited_by(self.work):
            self._shielding = any(map(is_shields, callbacks_of(awaited)))
        if self.interruptible and self.work is not None:
            cancel_alone(self.work)
        self._interrupt_threads()

    def cancel_leftovers(self, task: object) -> None:
        """The handler's `task` has ended: so do its calls that nobody holds or has shielded."""
        children = self.children
        for reference in self._leftovers:
            # `is_private` counts references, so the call is held in a list and in no variable.
            box: list[Any] = [reference()]
            if box[0] is None or box[0].done() or box[0].get_loop() is not self.callee.loop:
                continue
            maker: Any = children.get(reference)
            gone = maker is None or maker is task or maker.cancelled()
            if gone and not box[0]._shielded and is_private(box):
                getattr(box[0], "_interrupt", box[0].cancel)()
        self._interrupt_threads()

    def _interrupt_threads(self) -> None:
        for reference, job in self.children.copy().items():
            call: Any = reference()
            if call is None or call.done() or call.get_loop() is self.callee.loop:
                continue
            if self._is_abandoned(job):  # type: ignore[arg-type]
                on_loop(call.get_loop(), call._interrupt)

    def _is_abandoned(self, job: Job | None) -> bool:
        """Of a cancelled request: whether nobody waits for what this thread is doing."""
        return not self._shielding if job is None else job.future.cancelled()


def _has_device_parts(result: Captured) -> bool:
    return any(part.device is not None for part in result.parts)


def adopt_work(future: Future[Any]) -> None:
    """Follow an offloaded or batched call that the running handler makes."""
    request = current_request.get()
    if request is not None and (loop := future.get_loop()) is request.callee.loop:
        request._follow(future, running_task(loop))
        # The loop cancels a request that expires, but it may be held by something else.
        future._before_start = request._check_if_awaited


current_request = cast(ContextVar[RequestContext | None], requester)
"""The same variable, with the type that only this floor can name."""
