"""Both ends of a stream: a generator in one process, and its reader in another.

A generator may be faster than its reader, so it runs at most a window ahead. Each ITEM takes places
in that window, the reader gives them back with CREDIT as it reads, and the generator pauses while
none is free. Items are numbered, so one that could not be sent is an error and never a gap. An
error comes after the items before it. A reader that leaves sends STOP, and may wait for the END or
ERROR that follows the generator's cleanup.
"""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterable
from math import inf
from time import monotonic
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from aiotensor._errors import AiotensorError, DeadlineExceeded, Overloaded, PeerLost
from aiotensor._futures.future import Future
from aiotensor._futures.interop import is_pending
from aiotensor._futures.tracebacks import drop_frames
from aiotensor._rpc import messages as m
from aiotensor._rpc.caller import Call, closed_peer
from aiotensor._rpc.client import Target, request, resolve
from aiotensor._rpc.context import RequestContext
from aiotensor._rpc.messages import Body, Buffers, on_device
from aiotensor._rpc.opening import CLEANUP_GRACE
from aiotensor._rpc.remote import RemoteObject, on_collection
from aiotensor._rpc.responder import Args, Kwargs, Responder
from aiotensor._rpc.results import flatten, waited_for
from aiotensor._rpc.service import Handler
from aiotensor._state import default_modes

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S")


# The reading end

_VERDICT = 0.1
"""Seconds that closing waits to learn whether the callee is stuck. A choice: it takes two round
trips, unless another call holds the callee's loop."""


class StreamCall(Call):
    """A stream's unread items. As a future, it is done when the generator is, or is given up on."""

    verdict: asyncio.Future[None] | None = None
    """Once it is given up, where calls are routed: done when it is known whether that is stuck."""

    def __init__(self, *, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop=loop)
        self.items: deque[tuple[Any, int]] = deque()
        """Each with its places in the window. A device item waits inside a Future."""
        self.error: BaseException | None = None
        """What the reader gets after the items."""
        self.readers: list[asyncio.Future[None]] = []
        self._received = 0
        self._cut_short: BaseException | None = None
        """Why it ended before the generator did, for its span."""

    def _failure(self) -> BaseException | None:
        return self._cut_short

    def _streamed(self, kind: int, meta: bytes, body: Body, buffers: Buffers) -> None:
        assert self._caller is not None
        if kind == m.END:
            if not self._stopped:
                self._check_place(*m.COUNT.unpack(meta))
            self._end()
        elif not self._stopped:
            index, places = m.PLACE.unpack(meta)
            self._check_place(index)
            self._received += 1
            item = self._caller.codec.decode(body, buffers, self._name)
            if buffers and on_device(buffers):
                item = _DeviceItem(item)
            self.items.append((item, places))
            if self.readers:
                self._wake()

    def _check_place(self, index: int) -> None:
        if index != self._received:
            raise AiotensorError(
                f"the callee could not send item {self._received} of {self._name!r}"
            )

    def _wake(self) -> None:
        self._deadline = inf
        for reader in self.readers:
            if not reader.done():
                reader.set_result(None)
        self.readers.clear()

    def _end(self) -> None:
        if self._caller is not None:
            self._caller.forget(self._channel)
        if not self.done():
            self._set_host_result(None)
        self._wake()

    def _fail(self, error: BaseException) -> None:
        if self._received and isinstance(error, PeerLost):
            error.maybe_ran = True
        drop_frames(error)
        self.error = self.error or error
        self._cut_short = self._cut_short or error
        self._end()

    def _expire(self, error: DeadlineExceeded) -> None:
        self.stop(error)

    def stop(self, error: BaseException | None = None) -> None:
        """Have the generator closed. The reader gets `error` in place of any unread items."""
        if self._stopped:
            return
        self._stopped = True
        if not self.done():
            self._cut_short = error or asyncio.CancelledError()
        self.items.clear()
        self.error = error
        self._wake()
        if self._caller is not None and not self.done():
            if self._caller.withdraw(self._channel):
                self._end()
            else:
                self._caller.tell(m.STOP, self._channel)

    def _interrupt(self) -> None:
        self.stop(asyncio.CancelledError())

    def _wind_down(self) -> None:
        assert self._caller is not None
        error = closed_peer(self._caller.label)
        error.maybe_ran = True
        self.stop(error)


class _DeviceItem(Future[Any]):
    """Awaiting it makes the item safe to use and to free on the reader's streams."""

    def __init__(self, item: object) -> None:
        super().__init__()
        self._set_finished_result(item)


class RemoteStream(Generic[T]):
    """The items of a generator in another process. Closing or dropping it closes the generator."""

    def __init__(self, call: StreamCall, to: Target | int) -> None:
        self._call = call
        self._read = 0
        """Places in the window that are free, but not yet given back."""
        if call._caller is not None:
            options = resolve(to)._options
            self._timeout = options.timeout
            # Credit goes back by half windows, so the generator has the other half meanwhile.
            self._credit_at = (options.window + 1) // 2
            call._deadline = inf  # Time counts only while somebody waits for an item.
        self._finalizer = on_collection(self, call.get_loop(), call.stop)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        """The next item. Cancelling this loses nothing, and leaves the generator running."""
        call = self._call
        while not call.items:
            if call.error is not None:
                error, call.error = call.error, None
                raise error
            if call._stopped or call.done():
                raise StopAsyncIteration
            await self._arrival()
        item, places = entry = call.items.popleft()
        if type(item) is _DeviceItem:
            try:
                item = await asyncio.shield(item)
            except asyncio.CancelledError:
                if not call._stopped:
                    call.items.appendleft(entry)
                raise
        self._read += places
        if self._read >= self._credit_at and call._caller is not None and not call.done():
            call._caller.tell(m.CREDIT, call._channel, m.COUNT.pack(self._read))
            self._read = 0
        return item  # type: ignore[no-any-return]

    async def _arrival(self) -> None:
        """Wait for an item or the end, under the timeout."""
        call, now = self._call, monotonic()
        caller = call._caller
        assert caller is not None
        call._timeout = self._timeout
        call._deadline = now + call._timeout
        caller.deadlines.watch(call._deadline, call._channel)
        reader = caller.loop.create_future()
        call.readers.append(reader)
        try:
            await reader
        except asyncio.CancelledError:
            if reader in call.readers:
                call.readers.remove(reader)
            if not call.readers:
                call._deadline = inf
            raise

    async def aclose(self, timeout: float | None = None) -> None:
        """Close the generator, wait for its cleanup, and raise what that raised.

        The wait lasts at most `timeout` seconds, by default as long as for an item.
        """
        call = self._call
        call.stop()
        call.error = None
        if call._caller is None or call.done():
            return
        try:
            await asyncio.wait(
                [call], timeout=min(self._timeout if timeout is None else timeout, 1e9)
            )
            # Until then the callee is avoided, and a `gather` that follows would go without it.
            if call.done() and call.verdict is not None:
                await asyncio.wait([call.verdict], timeout=_VERDICT)
        finally:
            call._end()
        error, call.error = call.error, None
        # With the connection or the time gone, there is nothing more to learn of the cleanup.
        if error is not None and not isinstance(error, PeerLost | DeadlineExceeded):
            raise error

    async def __aenter__(self) -> Self:
        """Raises if the request could not be sent."""
        call = self._call
        if call._caller is None and call.error is not None:
            error, call.error = call.error, None
            raise error
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Whoever was cancelled or ran out of time may be dealing with a stuck callee.
        hurried = kind is not None and issubclass(kind, asyncio.CancelledError | TimeoutError)
        await self.aclose(CLEANUP_GRACE if hurried else None)

    def __repr__(self) -> str:
        return f"<stream of {self._call._name!r}>"


@overload
def rpc_stream(
    to: RemoteObject[S],
    fn: Callable[Concatenate[S, P], AsyncIterable[T] | Iterable[T]],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> RemoteStream[T]: ...
@overload
def rpc_stream(
    to: Target | int,
    fn: Callable[P, AsyncIterable[T] | Iterable[T] | Awaitable[AsyncIterable[T]]],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> RemoteStream[T]: ...
@overload
def rpc_stream(to: Target | int, fn: str, /, *args: Any, **kwargs: Any) -> RemoteStream[Any]: ...
def rpc_stream(
    to: Target | int, fn: str | Callable[..., Any], /, *args: Any, **kwargs: Any
) -> RemoteStream[Any]:
    """Run a generator in another process: `async with rpc_stream(...) as items`, then `async for`.

    The arguments are captured and sent now. The generator runs at most a window ahead of its
    reader, and the target's timeout applies to each wait for an item.
    """
    return RemoteStream(request(StreamCall, m.STREAM, to, fn, args, kwargs), to)


# The serving end

_TURN = 200e-6
"""How long a generator that never waits may keep the loop, and its items from being written.

A chosen balance: small items that follow each other share a turn of the loop, and other callers
wait for no longer than a few quick calls would take.
"""


class ServerStream(RequestContext):
    """A stream that is being served. One task runs it all, so the generator has its own state."""

    callee: Responder
    _room: int = 0
    """Free places in the window. A large item may take it below zero."""
    _sent: int = 0
    _turn_ends: float = 0.0
    _credited: asyncio.Future[None] | None = None

    def __post_init__(self) -> None:
        self._room = self.header.window

    def credit(self, places: int) -> None:
        self._room += places
        if self._room > 0 and self._credited is not None and not self._credited.done():
            self._credited.set_result(None)

    async def run(
        self, handler: Handler, args: Args, kwargs: Kwargs, streams: dict[int, "ServerStream"]
    ) -> None:
        """Run the generator to its end, and then leave the connection's open `streams`."""
        callee = self.callee
        try:
            if callee.delayed:
                await callee.wait_for_reader(self)
            self.deadline = inf  # From here on the caller times each item.
            box = [handler.fn(*args, **kwargs)]
            if not isinstance(box[0], AsyncIterable):
                await flatten(box)
            await self._send_all(box.pop())
            callee.tell(m.END, self.channel, m.COUNT.pack(self._sent))
        except BaseException as error:
            if self.cancelled and isinstance(error, asyncio.CancelledError):
                callee.tell(m.END, self.channel, m.COUNT.pack(self._sent))
            else:
                # A reader that has stopped the stream still waits to hear how its cleanup went.
                callee.report(self, error, awaited=not callee.link.closed)
        finally:
            streams.pop(self.channel, None)
            callee.finish(self)

    async def _send_all(self, source: Any) -> None:
        """Send every item of `source`, and close it however this ends.

        A paused stream lets go of its last item: there may be thousands, and no budget counts them.
        """
        if isinstance(source, AsyncIterable):
            items: Any = aiter(source)
            try:
                async for item in items:
                    if not self._send(await waited_for([item]) if is_pending(item) else item):
                        del item
                        await self._pause()
            finally:
                self.interruptible = False
                if hasattr(items, "aclose"):
                    await items.aclose()
        elif isinstance(source, Iterable) and iter(source) is source:
            try:
                for item in source:
                    if not self._send(await waited_for([item]) if is_pending(item) else item):
                        del item
                        await self._pause()
            finally:
                if inspect.isgenerator(source):
                    source.close()
        else:
            raise TypeError(
                f"the function returned a {type(source).__name__}, not an iterator: use rpc_call"
            )

    def _send(self, item: object) -> bool:
        """Send an item, and say whether the generator may go straight on."""
        if self.cancelled:  # The generator swallowed the cancellation.
            raise asyncio.CancelledError
        link = self.callee.link
        with default_modes():
            body, parts = self.callee.codec.encode(item)
            places = 1 + sum(part.nbytes for part in parts) // m.WINDOW_UNIT if parts else 1
            message = m.ITEM, self.channel, m.PLACE.pack(self._sent, places), body, parts
            try:
                if not (self.callee.backed_up and self.callee.account.spills(*message)):
                    link.send(*message)
            except Overloaded as error:
                raise m.undelivered(error) from error
        self._sent += 1
        self._room -= places
        return self._room > 0 and not parts and monotonic() < self._turn_ends

    async def _pause(self) -> None:
        """Let the loop turn, and wait for room in the window and in the socket."""
        if self._room > 0:
            await asyncio.sleep(0)
        else:
            self._credited = self.callee.loop.create_future()
            await self._credited
        if self.callee.link.congested:
            await self.callee.link.drain()
        self._turn_ends = monotonic() + _TURN
