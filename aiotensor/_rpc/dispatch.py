"""The serving end of one connection: which requests start, and how each is answered."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar

from aiotensor._codec import Codec
from aiotensor._errors import (
    AiotensorError,
    AuthError,
    CodecError,
    DeadlineExceeded,
    Overloaded,
    PeerLost,
)
from aiotensor._rpc import messages as m
from aiotensor._rpc import responder as handling
from aiotensor._rpc.context import RequestContext, current_request
from aiotensor._rpc.deadlines import CallerClock, Deadlines
from aiotensor._rpc.messages import (
    CALL,
    DESCRIBE,
    REPLY,
    Body,
    Buffers,
    Captured,
    decode_request,
    keep_for_current_streams,
)
from aiotensor._rpc.program_order import LATE, RequestOrder
from aiotensor._rpc.service import Handler, HandlerTable
from aiotensor._rpc.streaming import ServerStream
from aiotensor._state import State, default_modes, start_task
from aiotensor._telemetry import lag as loop_lag
from aiotensor._telemetry import metrics
from aiotensor._telemetry.otel import API, modules, recorder
from aiotensor._telemetry.registry import Registry
from aiotensor._transport import Limits, Link

if TYPE_CHECKING:
    from aiotensor._telemetry.spans import Record


class Callee:
    """Runs the requests that arrive on a link."""

    alive: ClassVar[Registry["Callee"]] = Registry()
    served_by_closed: ClassVar[int] = 0

    def __init__(
        self,
        link: Link,
        directory: HandlerTable,
        codec: Codec,
        state: State,
        limits: Limits,
        before_error: Callable[[], None],
    ) -> None:
        self.link = link
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self.codec = codec
        self.state = state
        self.running: dict[int, RequestContext] = {}
        """Requests that outlasted their first step, until their handlers have really ended."""
        self.settled: deque[tuple[Context, RequestContext, Handler, Any]] = deque()
        """Requests whose futures are done, until the loop's next turn answers them."""
        self.feeds: dict[int, ServerStream] = {}
        self.objects: dict[int, HandlerTable | None] = {}
        """By the channel that created each. None while it is being built."""
        self.unstarted = 0
        """Tasks that have yet to take their first step. No handler may start ahead of them."""
        self.served = 0
        self.closed: asyncio.Future[None] = self.loop.create_future()
        """Done once the link is gone and nothing runs."""
        self._directory = directory
        self._limits = limits
        self._before_error = before_error
        self._deadlines = Deadlines(self.loop, self.running, self.expire)
        self._clock = CallerClock(same_host=link.address.scheme == "unix")
        self._records: dict[int, Record] = {}
        """Empty unless OpenTelemetry is in use."""
        self._last = 0
        self._nbytes = 0
        self._draining = False
        self._lost = False
        self._order = RequestOrder(self.loop, self._in_default_modes)
        link.tell_beginnings(self._message_begun, self._order.drop)
        self.alive.add(self)

    def _in_default_modes(self, fn: Callable[[], None]) -> None:
        with default_modes():
            fn()
        if self._draining:
            self._close_if_idle()

    # What the link tells

    def _message_begun(self, kind: int, channel: int, meta: bytes) -> None:
        if kind < m.PING:
            self._order.begun(channel, decode_request(meta))

    def message_received(
        self,
        kind: int,
        channel: int,
        meta: bytes,
        body: Body,
        buffers: Buffers,
        in_turn: bool = False,
    ) -> None:
        """Decode a request and start its handler, now or when its turn has come."""
        if kind > DESCRIBE:
            self._control(kind, channel, meta)
            return
        request = decode_request(meta)
        now = monotonic()
        lag = self._clock.lag(request.sent, now)
        deadline = now + request.timeout - lag
        if not deadline > now:
            self._order.drop(channel)
            self.tell(m.EXPIRED, channel)
            _record_refusal(
                kind, request, DeadlineExceeded("it expired on its way, and was not run")
            )
            return
        name = request.name
        try:
            if self._draining:
                raise PeerLost(f"the server at {self.link.address} is closing")
            order, calls, nbytes = self._order, len(self.running), len(body)
            for buffer in buffers:
                nbytes += buffer.nbytes
            waits = (order.waiting or lag > LATE) and not in_turn and kind < m.PING
            if waits:
                calls += len(order.waiting) - (channel in order.waiting)
            if calls >= self._limits.max_calls:
                raise self._full("calls in flight", "max_calls")
            if self._nbytes + order.nbytes + nbytes > self._limits.max_queued_bytes:
                raise self._full("bytes of arguments in flight", "max_queued_bytes")
            if waits:
                start = partial(self.message_received, kind, channel, meta, body, buffers, True)
                order.arrived(channel, request, nbytes, lag > LATE, start)
                return
            directory = self.objects.get(request.object) if request.object else self._directory
            if directory is None:
                raise PeerLost("the remote object is closed")
            handler = directory.calls.get(name) if kind == CALL else None
            if handler is None:
                handler, args, kwargs = self._admit(kind, request, directory, body, buffers)
            else:
                args, kwargs = self.codec.decode(body, buffers, name)  # type: ignore[arg-type]
            if buffers and self.state.placement != self.link.placement:
                self.state.call(keep_for_current_streams, buffers)
            if buffers and monotonic() >= deadline:
                raise DeadlineExceeded("it expired while it was decoded, and was not run")
        except Exception as error:
            # Where in aiotensor it was refused is of no use to the caller.
            self.message_refused(kind, channel, error.with_traceback(None))
            _record_refusal(kind, request, error)
            return
        if channel > self._last:
            self._last = channel
        context = directory.context.copy()
        if API in modules and kind <= m.CREATE and (recording := recorder()):
            name = name or getattr(handler.fn, "__name__", "a function")
            self._records[channel] = recording.serving(str(name), request.trace, context)
        scope = (ServerStream if kind == m.STREAM else RequestContext)(
            self, channel, deadline, nbytes, request
        )
        if handler.relays:
            scope.relays = True
        if type(scope) is ServerStream:
            self.feeds[channel] = scope
            self.start(scope, scope.run(handler, args, kwargs), context)
        elif kind == m.CREATE:
            self.objects[channel] = None
            self.start(scope, handling.create(scope, directory, handler, args, kwargs), context)
        elif handler.kind == "coroutine" or self.unstarted:
            self.start(scope, handling.run_in_task(scope, handler, args, kwargs), context)
        else:
            context.run(self.state.call, handling.run_plain, scope, handler, args, kwargs)

    def _admit(
        self, kind: int, request: m.Request, directory: HandlerTable, body: Body, buffers: Buffers
    ) -> tuple[Handler, tuple[Any, ...], dict[str, Any]]:
        """A request's handler and arguments. Nothing is decoded for one that is refused."""
        if kind == m.PING:
            return _PING, (), {}
        if kind == m.DESCRIBE:
            return _DESCRIBE, (directory,), {}
        if kind == m.RELEASE:
            self.objects.pop(request.object, None)
            return _RELEASE, (directory,), {}
        if kind == m.STREAM and len(self.feeds) >= self._limits.max_streams:
            raise self._full("open streams", "max_streams")
        if kind == m.CREATE and len(self.objects) >= self._limits.max_objects:
            raise self._full("remote objects", "max_objects")
        if request.name is not None:
            handler = directory.find(kind, request.name)
            args, kwargs = self.codec.decode(body, buffers, request.name)
            return handler, args, kwargs
        if not self.codec.trusted:
            raise AuthError(
                "this server runs only what it exposes: expose the function and call it by name, "
                "or serve with trusted=True"
            )
        args, kwargs, fn = self.codec.decode(body, buffers, "a call")
        return directory.find(kind, fn), args, kwargs

    def _full(self, what: str, limit: str) -> Overloaded:
        most = getattr(self._limits, limit)
        return Overloaded(f"the server takes at most {most} {what} on one connection ({limit})")

    def _control(self, kind: int, channel: int, meta: bytes) -> None:
        if kind == m.CREDIT:
            if feed := self.feeds.get(channel):
                feed.credit(*m.COUNT.unpack(meta))
        elif kind in (m.CANCEL, m.STOP):
            self.link.withdraw(channel)
            self._order.drop(channel)
            self.objects.pop(channel, None)
            if scope := self.running.get(channel):
                scope.cancel()
            elif kind == m.STOP:
                self.tell(m.END, channel, m.COUNT.pack(0))
        elif kind == m.CLOCK:
            self._clock.reset(*m.TIME.unpack(meta))
        else:
            raise CodecError(f"a caller sent a message of kind {kind}")

    def message_refused(self, kind: int, channel: int, error: Exception) -> None:
        self._order.drop(channel)
        self.send_error(channel, error, m.NOT_RUN)

    def send_failed(self, kind: int, channel: int, error: Exception) -> None:
        self.link.withdraw(channel)
        self.send_error(channel, m.undelivered(error))
        if scope := self.running.get(channel):
            scope.cancel()

    def link_lost(self, error: PeerLost) -> None:
        self._lost = self._draining = True
        self._deadlines.close()
        self._order.close()
        self.objects.clear()
        for scope in list(self.running.values()):
            scope.cancel()
        self._close_if_idle()

    # The life of a request

    def start(
        self, scope: RequestContext, coroutine: Coroutine[Any, Any, None], context: Context
    ) -> None:
        """Run the handler in a task. The coroutine must first call `handling.begin`."""
        self.unstarted += 1
        context.run(current_request.set, scope)
        self.track(scope, start_task(coroutine, self.state, loop=self.loop, context=context))

    def track(self, scope: RequestContext, work: "asyncio.Future[Any]") -> None:
        if scope.work is None:
            self._nbytes += scope.nbytes
        scope.work = work
        self.running[scope.channel] = scope
        self._deadlines.watch(scope.deadline, scope.channel)

    def finish(self, scope: RequestContext) -> None:
        """The handler has ended."""
        scope.deadline = inf
        if scope.cancelled and scope.children:  # Until the next turn, its traceback holds them.
            self.loop.call_soon(scope.cancel_leftovers, scope.work)
        self.served += 1
        if self._records and (record := self._records.pop(scope.channel, None)):
            record.end(asyncio.CancelledError() if scope.cancelled else None)
        if scope.work is not None:
            scope.work = None
            self._nbytes -= scope.nbytes
            self.running.pop(scope.channel, None)
            if self._draining:
                self._close_if_idle()

    def expire(self, scope: RequestContext) -> None:
        if not scope.cancelled:
            self.tell(m.EXPIRED, scope.channel)
            self._note(scope.channel, DeadlineExceeded("the caller's time ran out"))
            scope.cancel()

    def _note(self, channel: int, error: BaseException) -> None:
        if (record := self._records.get(channel)) and record.error is None:
            record.error = error

    def reply(self, scope: RequestContext, value: object) -> None:
        """Send a result. Device tensors are captured on the current streams."""
        if scope.cancelled:
            return
        try:
            with default_modes():
                if type(value) is Captured:
                    self.link.send(REPLY, scope.channel, b"", value.body, value.parts, None)
                else:
                    body, parts = self.codec.encode(value)
                    self.link.send(REPLY, scope.channel, b"", body, parts)
        except Exception as error:
            self.send_error(scope.channel, m.undelivered(error))

    def send_error(self, channel: int, error: BaseException, meta: bytes = m.RAN) -> None:
        self._note(channel, error)
        if not self.link.closed:
            with default_modes():
                self._before_error()
                try:
                    self.link.send(m.ERROR, channel, meta, *self.codec.encode_raised(error))
                except AiotensorError:  # Its parts can't be captured or queued.
                    self.tell(m.ERROR, channel, meta, self.codec.encode_error(error))

    def tell(self, kind: int, channel: int, meta: bytes = b"", body: bytes = b"") -> None:
        """Send a small message. If even that fails, only ending the link tells the caller."""
        try:
            self.link.send(kind, channel, meta, body)
        except (PeerLost, Overloaded, CodecError) as error:
            if not self.link.closed:
                self.link.abort(str(error))

    # Closing

    def stop_admitting(self) -> None:
        if not self._draining:
            self._draining = True
            self.tell(m.DRAINING, self._last)

    def drain(self) -> None:
        self.stop_admitting()
        self._close_if_idle()

    def abort(self, reason: str) -> None:
        self.link.abort(reason)

    def _close_if_idle(self) -> None:
        if self.running or self._order.nbytes or self.closed.done():
            return
        if self._lost:
            self.alive.discard(self)
            Callee.served_by_closed += self.served
            self.closed.set_result(None)
        else:
            self.link.close()


def _record_refusal(kind: int, request: m.Request, error: Exception) -> None:
    if kind <= m.CREATE and (recording := recorder()):
        recording.serving(request.name or "a function", request.trace, Context()).end(error)


async def _describe(directory: HandlerTable) -> dict[str, Any]:
    loop_lag.figures()  # The first reading starts the probe, which then has its first turn.
    await asyncio.sleep(0)
    stats = metrics.stats()
    stats["calls_running"] -= 1  # This request is none of the service's work.
    exposed, workers = await asyncio.gather(directory.exposed(), directory.workers())
    return {"exposed": exposed, "stats": stats, "workers": workers}


async def _release(directory: HandlerTable) -> None:
    await directory.release()


_PING = Handler(lambda: None)
_DESCRIBE = Handler(_describe)
_RELEASE = Handler(_release)


def _metrics() -> dict[str, int]:
    """What `stats()` says of served requests. Between readings, they cost one counter."""
    callees = Callee.alive.members()
    return {
        "calls_running": sum(len(callee.running) for callee in callees),
        "calls_served": Callee.served_by_closed + sum(callee.served for callee in callees),
        "clients": len(callees),
        "remote_objects": sum(len(callee.objects) for callee in callees),
        "streams": sum(len(callee.feeds) for callee in callees),
    }


metrics.sources.append(_metrics)
loop_lag.loop_sources.append(lambda: [callee.loop for callee in Callee.alive.members()])
