"""The serving end of one connection: which requests start, and when.

A request starts only if it is in time, within the limits, next in program order, and names
something exposed. Its header tells all that, so its arguments are decoded only after those checks.
Every refusal says that the handler did not run. `Responder` takes over from there.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Any, ClassVar

from aiotensor._codec import Codec
from aiotensor._errors import (
    AuthError,
    CodecError,
    DeadlineExceeded,
    Overloaded,
    PeerLost,
)
from aiotensor._futures import stuck
from aiotensor._futures.triage import priority
from aiotensor._rpc import messages as m
from aiotensor._rpc.budget import Account, Budget
from aiotensor._rpc.context import RequestContext
from aiotensor._rpc.deadlines import CallerClock
from aiotensor._rpc.loans import LOAN, Objects
from aiotensor._rpc.messages import (
    CALL,
    DESCRIBE,
    SMALL,
    STREAM,
    Body,
    Buffers,
    decode_header,
    record_current_streams,
)
from aiotensor._rpc.program_order import LATE, RequestOrder
from aiotensor._rpc.responder import Args, Kwargs, Responder
from aiotensor._rpc.service import Handler, HandlerTable
from aiotensor._rpc.streaming import ServerStream
from aiotensor._state import State, default_modes
from aiotensor._state.snapshot import current, switch
from aiotensor._telemetry import metrics, timings
from aiotensor._telemetry.metrics import Registry
from aiotensor._telemetry.otel import API, modules
from aiotensor._transport import Limits, Link

_Message = tuple[int, int, bytes, Body, Buffers, m.RequestHeader]
"""The arguments of `message_received`."""

_nbytes_of = attrgetter("nbytes")
_PROBES = 1024
"""Descriptions that may be under way on a connection beyond `max_calls`. A ping holds nothing."""


class Callee(Responder):
    """Admits the requests that arrive on a link, and starts their handlers."""

    alive: ClassVar[Registry["Callee"]] = Registry()
    served_by_closed: ClassVar[int] = 0
    __slots__ = (
        "_clock", "_is_in_state", "_last_started", "_limits", "_lost", "_most_running", "_order",
        "_table", "closed", "streams",
    )  # fmt: skip

    def __init__(
        self,
        link: Link,
        table: HandlerTable,
        codec: Codec,
        state: State,
        limits: Limits,
        before_error: Callable[[], None],
        budget: Budget,
    ) -> None:
        objects = Objects(self, table, limits.max_objects)
        super().__init__(link, codec, state, before_error, objects, limits)
        self.streams: dict[int, ServerStream] = {}
        self.closed: asyncio.Future[None] = self.loop.create_future()
        """Done once the link is gone and nothing runs."""
        self._table, self._lost = table, False
        self._is_in_state = state.prepare_test()
        self._limits = limits
        self._most_running = limits.max_calls
        """None at all once it is draining."""
        self._clock = CallerClock(same_host=link.address.scheme == "unix")
        self._last_started = 0
        """The highest channel whose request has started."""
        self._order = RequestOrder(
            self.loop,
            self._in_default_modes,
            self.message_received,
            self._refuse_waiting,
        )
        self.account = Account(budget, self)
        link.account(self.account.piled_up, self.account.most)
        link.delivery.tell_beginnings(self._message_begun, self._order.drop)
        link.delivery.in_slices(m.PING, self._may_run)
        self.alive.add(self)

    def _in_default_modes(self, fn: Callable[[], None]) -> None:
        with default_modes():
            fn()
        if self._draining:
            self._close_if_idle()

    @property
    def behind(self) -> bool:
        return self.link.delivery.behind or bool(self._order.waiting)

    def holds(self) -> tuple[int, int]:
        order = self._order
        return len(self.running) + len(order.waiting), self._nbytes + order.nbytes

    def _refuse_waiting(self, channel: int, name: str, error: Exception) -> None:
        self.message_refused(CALL, channel, error)
        _record_refusal(CALL, m.RequestHeader(name, 0, 0), error)

    # The link's callbacks

    def _message_begun(self, kind: int, channel: int, meta: bytes) -> None:
        """The first frame of a large message has come: keep its place in program order."""
        if kind < m.PING:
            self._order.begun(kind, channel, decode_header(meta))

    def _may_run(self, kind: int, meta: bytes) -> bool:
        """Whether a message is a call that is still in time. Any other is never decoded."""
        if kind > m.CREATE:
            return False
        header = decode_header(meta)
        return header.timeout > self._clock.lag(header.sent, monotonic())

    def message_received(
        self,
        kind: int,
        channel: int,
        meta: bytes,
        body: Body,
        buffers: Buffers,
        waited: m.RequestHeader | None = None,
    ) -> None:
        """Decode a request and start its handler, now or when its turn has come.

        `RequestOrder` calls this again for one that has `waited`, and gives its header. Every
        request comes through here, so the usual steps are in line.
        """
        if kind > DESCRIBE:
            self._control(kind, channel, meta)
            return
        header = waited or decode_header(meta)
        now = monotonic()
        lag = self._clock.lag(header.sent, now)
        deadline, nbytes = now + header.timeout - lag, len(body)
        try:
            # Most requests are small, early, and find nothing in their way.
            if not (
                lag <= LATE < header.timeout
                and nbytes <= SMALL
                and len(self.running) < self._most_running
                and not (buffers or self._order.waiting)
            ):
                nbytes += sum(map(_nbytes_of, buffers)) + m.PART_BYTES * len(buffers)
                message = kind, channel, meta, body, buffers, header
                if not self._may_start(message, nbytes, deadline, lag, waited is not None):
                    return

            # Find the handler, and only then decode its arguments.
            table = self.objects.tables.get(header.object) if header.object else self._table
            if table is None:
                table = self.objects.find_any(header.object, self.codec.trusted)
            name, codec = header.name, None
            handler = None if kind or header.grad else table.calls.get(name)  # CALL is 0.
            if handler is None:
                if header.grad:
                    admit = partial(self._admit, kind, header, table, body, buffers)
                    found = self.graphs.admit(kind, header, table, body, buffers, admit)
                    handler, args, kwargs, codec = found
                    name = name if codec else None  # A backward's is not one that was looked up.
                else:
                    handler, args, kwargs = self._admit(
                        kind, header, table, body, buffers, self.codec
                    )
            elif handler.takes_encoded:
                args, kwargs = self.codec.decode_item(body, buffers, name)  # type: ignore[arg-type]
            else:
                args, kwargs = self.codec.decode(body, buffers, name)  # type: ignore[arg-type]
            if buffers:
                if self.state.placement != self.link.placement:
                    self.state.call(record_current_streams, buffers)
                if monotonic() >= deadline:
                    raise DeadlineExceeded("it expired while it was decoded, and was not run")
                if type(buffers) is list and not header.grad:
                    # Now only `args` and `kwargs` lead to them, and `reply` can empty those.
                    args = list(args)  # type: ignore[assignment]
                    buffers.clear()
        except Exception as error:
            # Where in aiotensor it was refused is of no use to the caller.
            self.message_refused(kind, channel, error.with_traceback(None))
            _record_refusal(kind, header, error)
            return

        # Start it, right here.
        if channel > self._last_started:
            self._last_started = channel
        context = table.context.copy()
        if header.priority:
            context.run(priority.set, header.priority)
        if (timings.on or API in modules) and kind <= m.CREATE:
            name = name or str(getattr(handler.fn, "__name__", "a function"))
            if timing := timings.serving(
                name, not handler.relays, now - lag, header.trace, context
            ):
                self._records[channel] = timing
        make = ServerStream if kind == STREAM else RequestContext
        request = make(self, channel, deadline, nbytes, header, handler.relays, codec)
        start: Callable[[RequestContext, Handler, Args, Kwargs], None]
        if kind:
            start = partial(self._start_other, kind, table)
        else:
            start = self.run_async if handler.is_coroutine or self.delayed else self.run_plain
        delivery = self.link.delivery
        if not (delivery.settled or self._is_in_state()):
            context.run(self.state.call, start, request, handler, args, kwargs)
            return
        try:
            context.run(start, request, handler, args, kwargs)
        finally:
            # One that takes its item encoded runs none of the user's code here.
            if not (handler.takes_encoded or self._is_in_state()):
                switch(current(), self.state)
            delivery.settled = delivery.in_slice

    def _may_start(
        self, message: _Message, nbytes: int, deadline: float, lag: float, waited: bool
    ) -> bool:
        """Is it in time, is there room, and is it its turn? If not, it is answered, or it waits."""
        kind, channel, _, _, _, header = message
        order, calls = self._order, len(self.running)
        if not header.timeout > lag:
            order.drop(channel)
            self.tell(m.EXPIRED, channel)
            expired = DeadlineExceeded("it expired on its way, and was not run")
            _record_refusal(kind, header, expired)
            return False
        if self._draining:
            raise PeerLost(f"the server at {self.link.address} is closing")
        waits = (order.waiting or lag > LATE) and not waited and kind < m.PING
        if waits:
            calls += len(order.waiting) - (channel in order.waiting)
        if calls >= self._limits.max_calls or nbytes > SMALL:
            self._check_limits(kind, calls, nbytes)
        if waits:
            if lag > LATE:  # Its cancellation may be among those that have been read.
                self.link.delivery.extend_slice()
            order.arrived(kind, channel, header, nbytes, deadline, lag > LATE, message)
        return not waits

    def _start_other(
        self,
        kind: int,
        table: HandlerTable,
        request: RequestContext,
        handler: Handler,
        args: Args,
        kwargs: Kwargs,
    ) -> None:
        """Start a request that is no CALL."""
        if isinstance(request, ServerStream):
            self.streams[request.channel] = request
            self.start(request, request.run(handler, args, kwargs, self.streams))
        elif kind == m.CREATE:
            self.objects.free(request.channel)  # A faulty caller may use a channel twice.
            self.objects.tables[request.channel] = None
            self.start(request, self.create(request, table, handler, args, kwargs))
        elif kind == m.RELEASE:
            self.run_async(request, handler, args, kwargs)
        elif kind == DESCRIBE:
            self.start(request, self.run_probe(request, handler, args))
        else:
            self.run_plain(request, handler, args, kwargs)

    def _admit(
        self,
        kind: int,
        header: m.RequestHeader,
        table: HandlerTable,
        body: Body,
        buffers: Buffers,
        codec: Codec,
    ) -> tuple[Handler, tuple[Any, ...], dict[str, Any]]:
        """A request's handler and arguments. Nothing is decoded for one that is refused."""
        if kind == m.PING:
            return _PING, (), {}
        if kind == m.DESCRIBE:
            return _DESCRIBE, (table,), {}
        if kind == m.RELEASE:
            self.objects.remove(header.object)
            return _RELEASE, (table,), {}
        if kind == m.STREAM and len(self.streams) >= self._limits.max_streams:
            raise self._full("open streams", "max_streams")
        if kind == m.CREATE and self.objects.is_full():
            raise self._full("remote objects", "max_objects")
        if header.name is not None:
            handler = table.find(kind, header.name)
            args, kwargs = codec.decode(body, buffers, header.name)
            return handler, args, kwargs
        if not self.codec.trusted:
            raise AuthError(
                "this server runs only what it exposes: expose the function and call it by name, "
                "or serve with trusted=True"
            )
        args, kwargs, fn = codec.decode(body, buffers, "a call")
        return table.find(kind, fn), args, kwargs

    def _check_limits(self, kind: int, calls: int, nbytes: int) -> None:
        if calls >= self._limits.max_calls + _PROBES * (kind == DESCRIBE) and kind != m.PING:
            raise self._full("calls in flight", "max_calls")
        held = self._nbytes + self._order.nbytes
        if nbytes > SMALL and held:
            if held + nbytes > self._limits.max_queued_bytes:
                raise self._full("bytes of arguments in flight", "max_queued_bytes")
            if held > self.account.most:
                raise Overloaded("the caller has sent more than the server allowed it")

    def _full(self, what: str, limit: str) -> Overloaded:
        most = getattr(self._limits, limit)
        return Overloaded(f"the server takes at most {most} {what} on one connection ({limit})")

    def _control(self, kind: int, channel: int, meta: bytes) -> None:
        """A caller's message that is not a request."""
        if kind == m.CREDIT:
            if stream := self.streams.get(channel):
                stream.credit(*m.COUNT.unpack(meta))
        elif kind in (m.CANCEL, m.STOP):
            if self.link.withdraw(channel):  # The reply may have been waiting for a kernel.
                self.state.call(stuck.abandon_kernels)
            self._order.drop(channel)
            self.objects.free(channel)
            self.graphs.drop(channel)
            if request := self.running.get(channel):
                if monotonic() >= request.deadline:  # The caller's timer fired before ours.
                    self._note(channel, DeadlineExceeded("the caller's time ran out"))
                request.cancel()
            elif kind == m.STOP:
                self.tell(m.END, channel, m.COUNT.pack(0))
        elif kind == m.ASK:
            self.account.asked(meta)
        elif kind == LOAN:
            self.objects.received(meta)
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
        if request := self.running.get(channel):
            request.cancel()

    def link_lost(self, error: PeerLost) -> None:
        self._lost = self._draining = True
        self._most_running = 0
        self._deadlines.close()
        self._order.close()
        self.objects.close()
        self.account.link_lost()
        self.graphs.clear()
        for request in list(self.running.values()):
            request.cancel()
        self._close_if_idle()

    # Closing

    def stop_admitting(self) -> None:
        """Refuse new requests, and tell the caller which of its own will never start."""
        if not self._draining:
            self._draining, self._most_running = True, 0
            self.tell(m.DRAINING, self._last_started)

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
            self.account.close()
            Callee.served_by_closed += self.served
            self.closed.set_result(None)
        else:
            self.link.close()


def _record_refusal(kind: int, header: m.RequestHeader, error: Exception) -> None:
    """Count a refused request, and give it its span, if either is asked for."""
    name = header.name or "a function"
    if kind <= m.CREATE and (
        timing := timings.serving(name, False, monotonic(), header.trace, Context())
    ):
        timing.end(error)


# The requests that every callee answers, whatever it exposes


async def _describe(table: HandlerTable) -> dict[str, Any]:
    metrics.loop_lag()  # The first reading starts the probe, which then has its first turn.
    await asyncio.sleep(0)
    stats = metrics.stats()
    stats["calls_running"] -= 1  # This request is none of the service's work.
    exposed, workers = await asyncio.gather(table.exposed(), table.workers())
    timed = {"timings": timings.snapshot()} if timings.on else {}
    return {"exposed": exposed, "stats": stats, "workers": workers, **timed}


async def _release(table: HandlerTable) -> None:
    await table.release()


_PING = Handler(stuck.oldest_age)
_DESCRIBE = Handler(_describe)
_RELEASE = Handler(_release)


def _metrics() -> dict[str, int]:
    """What `stats()` says of served requests. Between readings, they cost one counter."""
    callees = Callee.alive.members()
    return {
        "calls_running": sum(len(callee.running) for callee in callees),
        "calls_served": Callee.served_by_closed + sum(callee.served for callee in callees),
        "buffered_bytes": sum(callee.holds()[1] + callee.link.unsent_bytes for callee in callees),
        "clients_backed_up": sum(callee.backed_up for callee in callees),
        "clients": len(callees),
        "remote_objects": sum(len(callee.objects) for callee in callees),
        "streams": sum(len(callee.streams) for callee in callees),
    }


metrics.sources.append(_metrics)
metrics.loop_sources.append(lambda: [callee.loop for callee in Callee.alive.members()])
