"""The future that knows about devices."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch

from aiotensor import _device
from aiotensor._device import Stream
from aiotensor._errors import DeviceError
from aiotensor._futures import bridges
from aiotensor._futures.context import Context
from aiotensor._futures.entry import in_turn, on_loop, running_loop
from aiotensor._futures.outcome import NOTHING, Outcome, capture_outcome, finished_outcome
from aiotensor._futures.poller import poller_of
from aiotensor._state import State, capture

if TYPE_CHECKING:
    import concurrent.futures

T = TypeVar("T")
R = TypeVar("R")

_Base: Any = asyncio.Future
_get_running_loop = asyncio._get_running_loop


class Future(asyncio.Future[T]):
    """An asyncio future with two moments.

    It is *set* when its value exists, with kernels enqueued and events recorded, and *done* when
    those events have fired. `await` resumes at *done*; `ordered` and `then` act at *set*.

    Cancelling it stops no kernel: the value's memory is held until its events fire.

    `set_result` and `set_exception` may be called from any thread, the rest on the loop's alone.
    """

    _allowed: list[int] | None = None
    _claimed = False
    _outcome: Outcome | None = None
    _unfired = 0
    _awaited = False
    _handed_on = False
    _yielding = False
    _listeners: list[Callable[[Future[T]], object]] | None = None
    _consumers: set[Stream] | None = None
    _dependents: list[Any] | None = None
    """What cancellation reaches: children, and the source that this future follows."""

    def __init__(
        self,
        devices: Iterable[torch.device | str | int] | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        _Base.__init__(self, loop=loop or _get_running_loop() or running_loop("a future"))
        if devices is not None:
            named = [devices] if isinstance(devices, str | int | torch.device) else devices
            self._allowed = [i for i in map(_device.backend.index, named) if i is not None]

    # Producing

    def set_result(self, result: T, *, covers_stream: bool = False) -> None:
        """Set the value, recording an event on this thread's stream of each device it uses.

        `covers_stream` records the current stream even if the value shows no tensor on it. A value
        on an undeclared device fails the future. After a cancellation the value is dropped.
        """
        self._claim()
        try:
            outcome = capture_outcome(result, covers_stream, self._allowed)
        except Exception as error:
            on_loop(self._loop, self._fail, error)
        else:
            on_loop(self._loop, self._publish, outcome)

    def set_host_result(self, result: T) -> None:
        """Like `set_result`, on the loop's thread, for a value with no device memory or work."""
        if not self.done():
            self._outcome = Outcome(result, None, NOTHING, NOTHING)
            _Base.set_result(self, result)
            if self._listeners:
                self._tell_listeners()

    def set_finished_result(self, result: T) -> None:
        """Like `set_result`, on the loop's thread, for a value whose device work is done."""
        self._publish(finished_outcome(result))

    def set_exception(self, exception: type | BaseException) -> None:
        """Fail the future. A `CancelledError` cancels it."""
        error = exception() if isinstance(exception, type) else exception
        if not isinstance(error, BaseException):
            raise TypeError(f"set_exception takes an exception, not {type(error).__name__}")
        self._claim()
        on_loop(self._loop, self._fail, error)

    def follow(self, source: object, also: Iterable[Stream] = ()) -> None:
        """Take the result of `source`, flattened to any depth; it may be a plain value.

        The result also waits for what is enqueued on the streams `also`.
        """
        if isinstance(source, Future) and source._loop is self._loop:
            if source is self:
                self._fail(TypeError("a future can't wait for itself"))
                return
            self._depend(source)
            source._listen(lambda inner: self._take(inner, also))
        elif not bridges.is_pending(source):
            self.set_result(source)  # type: ignore[arg-type]
        else:
            self.follow(wrap(source, loop=self._loop), also)

    def _take(self, inner: Future[Any], also: Iterable[Stream]) -> None:
        if self.done() or self._inherit_failure(inner):
            return
        outcome = inner._outcome
        assert outcome is not None
        if bridges.is_pending(outcome.value):
            self.follow(self if outcome.value is inner else outcome.value, also)
            return
        try:
            self._publish(outcome.extended(also) if also else outcome)
        except DeviceError as error:
            self._fail(error)

    def _claim(self) -> None:
        if (self._claimed or self._outcome is not None or self.done()) and not self.cancelled():
            raise asyncio.InvalidStateError("the future is already set")
        self._claimed = True

    def _publish(self, outcome: Outcome) -> None:
        if self._outcome is not None:
            return
        self._outcome = outcome
        if self._consumers and outcome.arrays:
            outcome.keep_for(self._consumers)
        if events := outcome.events:
            self._unfired = len(events)
            poller = poller_of(self._loop)
            for stream in events:
                poller.watch(stream, events[stream], self)
        else:
            self._finish()
        if self._listeners:
            self._tell_listeners()

    def _event_fired(self, fault: DeviceError | None) -> None:
        self._unfired -= 1
        if fault is not None:
            self._fail(fault)
            if self._handed_on and not self.cancelled():
                self.exception()  # Seen: the work that was ordered after it fails as well.
        elif not self._unfired:
            self._finish()

    def _finish(self) -> None:
        outcome = self._outcome
        assert outcome is not None
        self._dependents = None
        if self.done():
            self._outcome = None
            return
        outcome.events = NOTHING
        _Base.set_result(self, outcome.value)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, asyncio.CancelledError):
            self.cancel()
        elif not self.done():
            if isinstance(error, StopIteration):  # asyncio refuses it, as coroutines do.
                cause, error = error, RuntimeError("the function raised StopIteration")
                error.__cause__ = cause
            self._dependents = None
            _Base.set_exception(self, error)
            self._tell_listeners()

    def _inherit_failure(self, source: Future[Any]) -> bool:
        if source.cancelled():
            self.cancel()
        elif source.done() and (error := source.exception()) is not None:
            self._fail(error)
        else:
            source._handed_on = True
            return False
        return True

    def cancel(self, msg: Any | None = None) -> bool:
        """Cancel the future for every awaiter, and its children and source, but not its parent."""
        if not _Base.cancel(self, msg):
            return False
        dependents, self._dependents = self._dependents, None
        for dependent in dependents or ():
            in_turn(dependent.cancel)
        self._tell_listeners()
        return True

    def _depend(self, other: Any) -> None:
        if self.cancelled():
            in_turn(other.cancel)
        elif self._dependents is not None:
            self._dependents.append(other)
        elif not self.done():
            self._dependents = [other]

    def _listen(self, listener: Callable[[Future[T]], object]) -> None:
        """Call `listener` once the future is set, has failed or is cancelled."""
        if self._outcome is not None or self.done():
            in_turn(listener, self)
        elif self._listeners is None:
            self._listeners = [listener]
        else:
            self._listeners.append(listener)

    def _tell_listeners(self) -> None:
        listeners, self._listeners = self._listeners, None
        for listener in listeners or ():
            in_turn(listener, self)

    # Consuming

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            backend = _device.backend
            placement = backend.placement()
            self._asyncio_future_blocking = self._awaited = self._yielding = True
            try:
                yield self
            except GeneratorExit:  # Closed by the collector, in some other task.
                raise
            except BaseException:
                backend.place(placement)
                raise
            backend.place(placement)
        value: T = _Base.result(self)
        outcome = self._outcome
        if outcome is not None and outcome.arrays:
            outcome.hand_over(wait=False)
        return value

    __iter__ = __await__

    def add_done_callback(
        self, fn: Callable[[Any], object], /, *, context: contextvars.Context | None = None
    ) -> None:
        """As in asyncio. The caller counts as a consumer: this is all that `gather` calls."""
        if self._yielding:
            self._yielding = False
        elif _device.backend.placement() is not None:
            backend = _device.backend
            streams = {s for d in range(backend.device_count()) for s in backend.working_streams(d)}
            if self._outcome is not None:
                self._outcome.keep_for(streams)
            else:
                self._consumers = streams.union(self._consumers or ())
        if context is None:  # An empty context is false.
            context = contextvars.copy_context()
        _Base.add_done_callback(self, fn, context=context)

    def result(self) -> T:
        """As in asyncio. The value is safe to use and to free on the caller's streams."""
        value: T = _Base.result(self)
        outcome = self._outcome
        # A task that is being woken asks too, from outside its own streams.
        if outcome is not None and outcome.arrays and (not self._awaited or _in_task(self._loop)):
            outcome.hand_over(wait=False)
        return value

    async def ordered(self) -> T:
        """The value as soon as it is set, with the caller's streams waiting for its events.

        Tensors that a kernel or copy writes on the host are not ready until *done*. Cancelling
        this wait cancels the future.
        """
        if self._outcome is None and not self.done():
            arrival: Future[None] = Future(loop=self._loop)
            self._listen(lambda _: arrival.set_host_result(None))
            arrival._depend(self)
            await arrival
        outcome = self._outcome
        if outcome is None or self.done():
            return self.result()
        self._handed_on = True
        outcome.hand_over(wait=True)
        value: T = outcome.value
        return value

    @overload
    def then(
        self, fn: Callable[[T], Awaitable[R]], *, context: Context | None = None
    ) -> Future[R]: ...
    @overload
    def then(self, fn: Callable[[T], R], *, context: Context | None = None) -> Future[R]: ...
    def then(self, fn: Callable[[T], Any], *, context: Context | None = None) -> Future[Any]:
        """A future for `fn(value)`, called at *set* in the caller's modes.

        `fn` runs on the device that was current at *set* and on pooled streams that wait for the
        events, or in `context`. If it returns anything that `wrap` takes, that is flattened. An
        error skips `fn`. Cancelling the child leaves this future alone.
        """
        if not callable(fn):
            raise TypeError(f"then takes a function of the value, not {type(fn).__name__}")
        child: Future[Any] = Future(loop=self._loop)
        variables, state = contextvars.copy_context(), capture()
        self._depend(child)
        self._listen(lambda parent: variables.run(child._continue, parent, fn, state, context))
        return child

    def _continue(
        self, parent: Future[Any], fn: Callable[[Any], Any], state: State, context: Context | None
    ) -> None:
        if self.done() or self._inherit_failure(parent):
            return
        outcome = parent._outcome
        assert outcome is not None
        try:
            placement = (
                outcome.side_placement(state.placement) if context is None else context._placement
            )
            state.placed(placement).call(self._call, fn, outcome)
        except BaseException as error:
            self._fail(error)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise

    def _call(self, fn: Callable[[Any], Any], outcome: Outcome) -> None:
        outcome.hand_over(wait=True)
        result = fn(outcome.value)
        if not bridges.is_pending(result):
            self._publish(capture_outcome(result, True, None))
            return
        placement = _device.backend.placement()
        self.follow(result, () if placement is None else (placement[1][placement[0]],))

    def to_torch(self) -> torch.futures.Future[T]:
        """A CUDA-aware torch future. Its `wait` blocks, so call that on another thread."""
        return bridges.to_torch(self)

    @property
    def context(self) -> Context:
        """The device and streams that were current at *set*."""
        return Context(self._require_outcome().placement)

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """The devices that hold the value's tensors."""
        return tuple(map(_device.backend.device, sorted(self._require_outcome().arrays)))

    def _require_outcome(self) -> Outcome:
        if self._outcome is None:
            raise asyncio.InvalidStateError("the future has no value: await it, or its ordered()")
        return self._outcome


def _in_task(loop: asyncio.AbstractEventLoop) -> bool:
    return asyncio.current_task(loop) is not None


@overload
def ready() -> Future[None]: ...
@overload
def ready(value: T) -> Future[T]: ...
def ready(value: Any = None) -> Future[Any]:
    """A future for `value` and the work that is already enqueued on the current streams."""
    future: Future[Any] = Future()
    try:
        future._publish(capture_outcome(value, True, None))
    except DeviceError as error:
        future._fail(error)
    return future


@overload
def wrap(
    source: Awaitable[T] | torch.futures.Future[T] | concurrent.futures.Future[T],
    *,
    loop: asyncio.AbstractEventLoop | None = None,
) -> Future[T]: ...
@overload
def wrap(source: object, *, loop: asyncio.AbstractEventLoop | None = None) -> Future[Any]: ...
def wrap(source: object, *, loop: asyncio.AbstractEventLoop | None = None) -> Future[Any]:
    """A future for a torch or `concurrent.futures` future, `dist.Work`, event, stream or awaitable.

    Cancelling it cancels an awaitable or a `concurrent.futures` future; the others run on.
    """
    loop = loop or running_loop("aiotensor.wrap")
    if isinstance(source, Future) and source._loop is loop:
        return source
    future: Future[Any] = Future(loop=loop)
    bridges.feed(future, source)
    return future
