"""The future that knows about devices: the consumer's half.

A tensor is handed over long before its kernels have run. To use it safely on other streams takes
two things: those streams must wait for the producer's events, and the allocator must be told not to
reuse the memory while they may still read it. Every way of reading a `Future` (`await`, `result`,
`ordered`, `then`) sees to both, through `DeviceValue.hand_over`. `promise` has the producer's half.

A process with no device has nothing to hand over, so there asyncio's C methods do the reading.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Generator
from types import BuiltinMethodType
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
from torch import Tensor

from aiotensor import _device
from aiotensor._device import HostBackend, Placement
from aiotensor._device.side_streams import Taken
from aiotensor._errors import DeviceError
from aiotensor._futures import interop
from aiotensor._futures.device_value import NOTHING, record_value
from aiotensor._futures.entry import running_loop
from aiotensor._futures.promise import Promise
from aiotensor._futures.streams import Context
from aiotensor._futures.waiters import Unshared
from aiotensor._internals.task_steps import running_task
from aiotensor._state import State, capture, hooked_loops
from aiotensor._state.loop_hooks import LoopHooks
from aiotensor._state.snapshot import current, switch

if TYPE_CHECKING:
    import concurrent.futures

    _Step = tuple["Future[Any]", Callable[[Any], Any], State, contextvars.Context, Context | None]

T = TypeVar("T")
R = TypeVar("R")

_Base: Any = asyncio.Future
_result, _add_done_callback, _Task = _Base.result, _Base.add_done_callback, asyncio.Task


class Future(Promise[T]):
    """An asyncio future with two moments.

    It is *set* when its value exists, with kernels enqueued and events recorded, and *done* when
    those events have fired. `await` resumes at *done*; `ordered` and `then` act at *set*.

    Cancelling it stops no kernel: the value's memory is held until its events fire.

    `set_result` and `set_exception` may be called from any thread, the rest on the loop's alone.
    """

    _awaited = False
    """Some task has been suspended at it."""
    _step: _Step | None = None
    """For a child of `then`, until its function is called."""
    _taken: Taken = NOTHING
    """From then on: the pooled streams that its function ran on."""

    def __await__(self) -> Generator[Any, None, T]:
        try:
            if not self.done():
                self._asyncio_future_blocking = self._awaited = True
                hooks = hooked_loops.get(self._loop)
                placement = _device.backend.placement() if hooks is None else None
                try:
                    yield self
                except GeneratorExit:  # Closed by the collector, in some other task.
                    raise
                except BaseException:
                    _resume_at(placement, hooks)
                    raise
                if hooks is None or not hooks.switcher.on:
                    _resume_at(placement, hooks)
                if not self.done():
                    raise RuntimeError("await wasn't used with future")
            value: T = _result(self)
        except BaseException:
            del self  # See `result`.
            raise
        if (device_value := self._device_value) is None:
            return value
        if device_value.arrays:
            device_value.hand_over(False)
        return value if self._read is None else self._read(value)

    __iter__ = __await__

    def add_done_callback(
        self, fn: Callable[[Any], object], /, *, context: contextvars.Context | None = None
    ) -> None:
        """As in asyncio. The caller counts as a consumer: this is all that `gather` calls."""
        if context is None:  # An empty context is false.
            context = contextvars.copy_context()
        elif type(fn) is BuiltinMethodType and isinstance(fn.__self__, _Task):
            _add_done_callback(self, fn, context=context)  # Its `await` will hand the value over.
            return
        if streams := _device.backend.all_working_streams():
            if self._device_value is not None:
                self._device_value.keep_for(streams)
            else:
                self._consumers = {*streams, *self._consumers} if self._consumers else streams
        _add_done_callback(self, fn, context=context)

    def result(self) -> T:
        """As in asyncio. The value is safe to use and to free on the caller's streams."""
        try:
            value: T = _result(self)
        except BaseException:
            # This frame joins the error's traceback. With the future in it they would form a
            # cycle, and the awaiter's variables would last until the next collection.
            del self
            raise
        if (device_value := self._device_value) is None:
            return value
        # A task that is being woken asks too, from outside its own streams.
        if device_value.arrays and (not self._awaited or running_task(self._loop) is not None):
            device_value.hand_over(False)
        return value if self._read is None else self._read(value)

    async def ordered(self) -> T:
        """The value as soon as it is set, with the caller's streams waiting for its events.

        Tensors that a kernel or copy writes on the host are not ready until *done*. Cancelling
        this wait cancels the future, unless others are waiting for it too.
        """
        if self._device_value is None and not self.done():
            arrival: Future[None] = Future(loop=self._loop)
            self._when_set(lambda _: arrival._set_host_result(None))
            arrival._pass_cancel_to(Unshared(self, arrival))
            await arrival
        device_value = self._device_value
        if device_value is None or self.done():
            return self.result()
        self._handed_on = True
        device_value.hand_over(True)
        value: T = device_value.value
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
        if context is not None and not isinstance(context, Context):
            raise TypeError(
                "then's context comes from aiotensor.current_context() or a future's .context, "
                f"and can't be a {type(context).__module__}.{type(context).__name__}"
            )
        child: Future[Any] = Future(None, self._loop)
        child._step = self, fn, capture(), contextvars.copy_context(), context
        self._pass_cancel_to(child)
        child._producers_references = 2  # A dependent, and in a listener.
        self._when_set(child._continue)
        return child

    def cancel(self, msg: Any | None = None) -> bool:
        """Cancel the future for every awaiter, and its children and source, but not its parent."""
        if self._step is not None:  # The parent may live for good, and see many such children.
            self._step[0]._forget(self, self._continue)
            self._step = None
        return super().cancel(msg)

    def _continue(self, parent: Future[Any]) -> None:
        if self._step is None:
            return
        _, fn, state, variables, context = self._step
        self._step, self._producers_references = None, 0
        if self.done() or self._inherit_failure(parent):
            return
        device_value = parent._device_value or parent._held()
        try:
            if context is None:
                self._taken = {}
                state = device_value.side_state(state, self._taken, parent._taken)
            else:
                state = state.placed(context._placement)
            # This is `state.call`, spelled out because its arguments cost as much as its work.
            outer = current()
            try:
                switch(outer, state)
                device_value.hand_over(True)
                result = variables.run(fn, device_value.value)
                if type(result) is Tensor or not interop.is_pending(result):
                    self._publish(record_value(result, True, None))
                else:
                    placement = _device.backend.placement()
                    also = () if placement is None else (placement[1][placement[0]],)
                    variables.run(interop.follow, self, result, also)
            finally:
                switch(current(), outer)
        except BaseException as error:
            self._fail(error)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise

    def to_torch(self) -> torch.futures.Future[T]:
        """A CUDA-aware torch future. Its `wait` blocks, so call that on another thread."""
        return interop.to_torch(self)

    @property
    def context(self) -> Context:
        """The device and streams that were current at *set*."""
        return Context(self._held().placement)

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """The devices that hold the value's tensors."""
        return tuple(map(_device.backend.device, sorted(self._held().arrays)))


def _resume_at(placement: Placement, hooks: LoopHooks | None) -> None:
    """Restore an awaiter's device and streams, unless the runtime that it waited in has."""
    if hooks is None:
        _device.backend.place(placement)
    elif not hooks.switcher.on:  # It could end because the task was in the loop's own state.
        hooks.switcher.place_as_base()


class GuardedFuture(Future[T]):
    """A future that may be given a `_read`, which its readers go through even with no device."""

    __await__ = __iter__ = Future.__await__
    result = Future.result


class Signal(Future[None]):
    """A future for work alone. With nothing to hand over, only its awaiters need Python."""

    result, add_done_callback = _result, _add_done_callback


_READERS = {
    name: vars(Future)[name] for name in ("__await__", "__iter__", "result", "add_done_callback")
}


def _fit_readers() -> None:
    no_device = type(_device.backend) is HostBackend
    for name, ours in _READERS.items():
        setattr(Future, name, getattr(_Base, name) if no_device else ours)


_fit_readers()
_device.on_change.append(_fit_readers)


@overload
def ready() -> Future[None]: ...
@overload
def ready(value: T) -> Future[T]: ...
def ready(value: Any = None) -> Future[Any]:
    """A future for `value` and the work that is already enqueued on the current streams."""
    future: Future[Any] = Signal() if value is None else Future()
    try:
        future._publish(record_value(value, True, None))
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
    interop.feed(future, source)
    return future
