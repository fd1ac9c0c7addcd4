"""A server: it accepts connections for a service, or for a pool behind it, and closes down.

Each connection gets a `Callee`, and all share one table of handlers. Once closing begins no request
starts, callers are told so that they can go elsewhere, and what is running gets until a
deadline. Any task may close a server, even one of its own handlers.

To serve a pool is to serve a `RelayTable`, whose handlers make the same request of the pool.
"""

import asyncio
import contextvars
import os
import signal
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context
from dataclasses import replace
from functools import partial
from ssl import SSLContext
from typing import Any, Self

from aiotensor._errors import AiotensorError
from aiotensor._futures.stuck import Watchdog
from aiotensor._futures.threads import queued_work, running_job, serves_many
from aiotensor._futures.triage import priority
from aiotensor._rpc.budget import Budget
from aiotensor._rpc.caller import Call
from aiotensor._rpc.client import Target, View, request
from aiotensor._rpc.context import adopt_work, current_request
from aiotensor._rpc.dispatch import Callee
from aiotensor._rpc.messages import CALL, STREAM
from aiotensor._rpc.opening import Opening, close_all
from aiotensor._rpc.peer import AddressLike, Device, make_codec
from aiotensor._rpc.remote import RemoteObject, remote
from aiotensor._rpc.service import Handler, HandlerTable, Service, ServiceTable
from aiotensor._rpc.streaming import rpc_stream
from aiotensor._state import capture
from aiotensor._telemetry import otel
from aiotensor._transport import Address, Limits, Link, Listener, listen


class _Sigterm:
    """A process has one handler for a signal, however many servers wait for it.

    `anyio.open_signal_receiver` would not do: a second receiver replaces the first, and leaving one
    doesn't put back the handler that the program had before.
    """

    def __init__(self) -> None:
        self._callbacks: list[Callable[[], None]] = []
        self._previous: Any = None
        # A forked child has the default handler again, and none of its parent's servers.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_callbacks", []))

    @contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        loop = asyncio.get_running_loop()
        if not (callbacks := self._callbacks):
            self._previous = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            loop.add_signal_handler(signal.SIGTERM, self._received)
        callbacks.append(callback)
        try:
            yield
        finally:
            callbacks.remove(callback)
            if not callbacks:
                loop.remove_signal_handler(signal.SIGTERM)
                signal.signal(signal.SIGTERM, self._previous)

    def _received(self) -> None:
        for callback in self._callbacks:
            callback()


_sigterm = _Sigterm()
_open: "weakref.WeakSet[Server]" = weakref.WeakSet()


def is_served_by(loop: asyncio.AbstractEventLoop, address: Address) -> bool:
    """Whether `address` leads to a server that only `loop` can run."""
    for server in list(_open):
        own = server._listener.address
        by_loopback = own.port == address.port and address.host in ("localhost", "127.0.0.1", "::1")
        if server._loop is loop and (own == address or by_loopback):
            return True
    return False


def handlers_context() -> Context:
    """Handlers inherit the variables that are set here, but not the running request or job."""
    context = contextvars.copy_context()
    context.run(current_request.set, None)
    context.run(running_job.set, None)
    context.run(priority.set, 0)
    context.run(serves_many.set, True)
    context.run(queued_work.set, adopt_work)
    return context


class Server:
    """A service that is being served. `serve` makes one."""

    _listener: Listener
    _loop: asyncio.AbstractEventLoop
    healthy: Callable[[], bool] | None = None
    """Asked before an error is sent. Once it says no, callers are sent elsewhere ahead of that
    error, and `serve_forever` drains."""

    def __init__(
        self, served: Service | Target, allow: Iterable[type], trusted: bool, limits: Limits
    ) -> None:
        self._limits = limits
        self._codec = make_codec(allow, trusted, limits)
        self._state = capture()
        self._budget = Budget(limits.max_buffered_bytes, limits.max_spilled_bytes)
        context = handlers_context()
        self._table: HandlerTable
        if isinstance(served, Service):
            self._table = ServiceTable(context, served, self._codec)
        elif isinstance(served, Target):
            self._table = RelayTable(context, served)
            if served._service is not None:
                served._service.allow_in(self._codec)
        elif isinstance(served, Opening):
            raise TypeError(served.advice)
        else:
            raise TypeError(
                f"serve takes a Service or a pool, not a {type(served).__name__}: "
                "make an aiotensor.Service(), and put @service.expose on each function"
            )
        self._callees: set[Callee] = set()
        self._stopping = asyncio.Event()
        self._closing: asyncio.Task[None] | None = None
        self._watchdog = Watchdog(limits.stuck_timeout)

    @property
    def address(self) -> str:
        """What to give to `connect`."""
        return str(self._listener.address)

    def why_unhealthy(self) -> str | None:
        """None, unless it is closing or something is stuck past `limits.stuck_timeout`.

        Any thread may ask, so a health check can be answered while the loop is held.
        """
        return "the server is closing" if self._stopping.is_set() else self._watchdog.complaint

    def _accept(self, link: Link) -> Callee:
        callee = Callee(
            link,
            self._table,
            self._codec,
            self._state,
            self._limits,
            self._check_health,
            self._budget,
        )
        self._callees.add(callee)
        callee.closed.add_done_callback(lambda _: self._callees.discard(callee))
        return callee

    def _check_health(self) -> None:
        if self.healthy is not None and not self._stopping.is_set() and not self.healthy():
            self._stopping.set()
            for callee in self._callees:
                callee.stop_admitting()

    async def serve_forever(self) -> None:
        """Serve until SIGTERM, `aclose` or cancellation, then drain and close.

        Only the main thread can hear SIGTERM. A second one cuts the draining short.
        """
        with _sigterm.calling(self._terminate):
            try:
                await self._stopping.wait()
            finally:
                await self.aclose()

    def _terminate(self) -> None:
        if self._stopping.is_set():
            for callee in list(self._callees):
                callee.abort("the server was told to stop twice")
        self._stopping.set()

    async def aclose(self, timeout: float | None = None) -> None:
        """Take no new calls, and give those that run `timeout` seconds before cancelling them.

        The default is `limits.close_timeout`; 0 closes abruptly, as does cancelling this. In one
        of the server's own handlers, it starts the closing and returns.
        """
        self._stopping.set()
        self._listener.close()
        _open.discard(self)
        timeout = self._limits.close_timeout if timeout is None else timeout
        closing = self._close_connections(timeout)
        request = current_request.get()
        if request is not None and request.work is not None and request.callee in self._callees:
            # The draining waits for this very handler, so the handler can't wait for it.
            self._closing = asyncio.create_task(closing, context=contextvars.Context())
        else:
            await closing

    async def _close_connections(self, timeout: float) -> None:
        try:
            await close_all(self._callees, timeout, f"the server at {self.address} was closed")
        finally:
            self._watchdog.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Server at {self.address}{' (closed)' if self._stopping.is_set() else ''}>"


def serve(
    service: Service | Target,
    address: AddressLike | None = None,
    *,
    secret: str | bytes | None = None,
    ssl: SSLContext | bool | None = None,
    allow: Iterable[type] = (),
    trusted: bool = False,
    device: Device = None,
    limits: Limits | None = None,
) -> Opening[Server]:
    """Serve a service, or pass calls on to a pool. Await it, or use `async with`.

    Every handler starts from the torch state and the context variables that are current here.

    Args:
        address: `unix://PATH` or `tcp://HOST:PORT`, where port 0 picks one. By default a private
            Unix socket.
        secret: What callers must know, which TCP needs. By default `AIOTENSOR_SECRET`.
        ssl: Needed off loopback: a context, or False to say that the network is trusted.
        allow: Types that arguments may hold, beyond plain data and the exposed signatures.
        trusted: Take any function and any pickled object: callers can run any code here.
        device: The device on which arguments' device tensors arrive. By default the current one.
        limits: Bounds on sizes, counts and times.
    """
    otel.publish_metrics()
    server = Server(service, allow, trusted, limits or Limits())

    async def start() -> Server:
        server._listener = await listen(
            address, server._accept, secret=secret, ssl=ssl, limits=server._limits, device=device
        )
        server._loop = asyncio.get_running_loop()
        _open.add(server)
        server._watchdog.start()
        return server

    return Opening("serve", start())


_DESCRIBE_TIMEOUT = 1.0
"""Seconds for a worker's metrics: one whose loop is held must not hide the others'.

It is well within the 5 s that `aiotensor inspect` waits by default.
"""


class RelayTable(HandlerTable):
    """Passes every request on to a target, which checks each name as it would for any caller.

    It does no routing: the target picks the connection, as for a call made in this process.
    """

    def __init__(self, context: Context, target: Target) -> None:
        super().__init__(context)
        self._owned = target
        # The original caller's deadline is inherited, and what arrived is private to the request.
        self._target = target.with_options(timeout=None)
        self._target._options = replace(self._target._options, copy=None, grad=False)

    def find(self, kind: int, fn: str | Callable[..., Any]) -> Handler:
        relay = _call if kind == CALL else _stream if kind == STREAM else remote
        handler = Handler(partial(relay, self._target, fn), relays=True)
        service = self._target._service
        if kind == CALL and service is not None and isinstance(fn, str) and fn in service.handlers:
            self.calls[fn] = handler
        return handler

    async def create(
        self, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> HandlerTable:
        return RelayTable(self.context, await handler.fn(*args, **kwargs))

    async def exposed(self) -> dict[str, Any]:
        exposed: dict[str, Any] = (await self._target.describe())["exposed"]
        return exposed

    async def workers(self) -> list[dict[str, Any] | None]:
        members = self._owned if isinstance(self._owned, Iterable) else ()
        return await asyncio.gather(*map(_metrics_of, members))

    async def release(self) -> None:
        if isinstance(self._owned, RemoteObject):
            await self._owned.aclose()

    def abandon(self) -> None:
        if isinstance(self._owned, RemoteObject):
            self._owned._abandon()


async def _metrics_of(member: Target) -> dict[str, Any] | None:
    try:
        metrics: dict[str, Any] = (await member.with_options(timeout=_DESCRIBE_TIMEOUT).describe())[
            "stats"
        ]
    except AiotensorError:
        return None
    return metrics


def _call(target: Target, fn: Any, /, *args: Any, **kwargs: Any) -> Call:
    if (served := current_request.get()) is not None and served.header.grad:
        target = View(target, replace(target._options, grad=True))
    return request(Call, CALL, target, fn, args, kwargs)


async def _stream(target: Target, fn: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    items = rpc_stream(target, fn, *args, **kwargs)
    try:
        async for item in items:
            yield item
    finally:
        await items.aclose()
