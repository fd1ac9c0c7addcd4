"""Taking the result of anything that can be waited for, and giving ours to torch.

torch futures, `dist.Work`, events, `concurrent.futures` and awaitables each tell of their end on a
thread and streams of their own. `feed` hears each where its kernels are, so that the events that
our future records really cover them. `follow` repeats that until the result is a plain value.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from functools import partial
from types import GeneratorType
from typing import Any, TypeVar, cast

import torch
import torch.distributed

from aiotensor import _device
from aiotensor._device import Stream
from aiotensor._errors import DeviceError
from aiotensor._futures.device_value import DeviceValue, capture_signal
from aiotensor._futures.entry import on_loop
from aiotensor._futures.promise import Promise, cancel_message
from aiotensor._futures.streams import Context
from aiotensor._futures.waiters import Unshared
from aiotensor._futures.work import follow_work
from aiotensor._state import State, capture, start_task

T = TypeVar("T")

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict, torch.Tensor})
_WORK: tuple[type, ...] = (torch.distributed.Work,) if torch.distributed.is_available() else ()
_FUTURES = (torch.Future, concurrent.futures.Future, *_WORK)


def is_pending(value: object) -> bool:
    """Whether `wrap` takes `value`."""
    kind = type(value)
    if kind in _PLAIN:
        return False
    if kind is GeneratorType:
        return inspect.isawaitable(value)
    return issubclass(kind, (*_FUTURES, *_device.backend.signal_types)) or hasattr(
        kind, "__await__"
    )


def feed(future: Promise[Any], source: Any) -> None:
    """Make a new `future` take the result of `source`."""
    before = sys.getrefcount(future)
    _listen(future, source)
    future._producers_references = sys.getrefcount(future) - before


def _listen(future: Promise[Any], source: Any) -> None:
    if not is_pending(source):
        raise TypeError(
            f"can't wait for a {type(source).__name__}: wrap takes a future, an awaitable, a "
            "dist.Work, an event or a stream. For a value, use aiotensor.ready(value)."
        )
    if isinstance(source, _device.backend.signal_types):
        try:
            future._publish(capture_signal(source))
        except DeviceError as error:
            future._fail(error)
    elif isinstance(source, torch.Future):
        # Unlike `value`, `wait` orders the callback's streams after the torch future's events.
        source.add_done_callback(lambda done: settle(future, done.wait))
    elif isinstance(source, _WORK):
        follow_work(source, future, partial(settle, future))
    elif isinstance(source, concurrent.futures.Future):
        future._pass_cancel_to(_Cancels(source))
        source.add_done_callback(partial(_copy_result, future, capture()))
    elif asyncio.isfuture(source):
        loop = source.get_loop()
        future._pass_cancel_to(Unshared(source, future))
        on_loop(loop, source.add_done_callback, partial(_copy_result, future, capture()))
    else:
        task = start_task(_await(future, source), capture(), loop=future.get_loop())
        task.add_done_callback(partial(_abandon, future, source))
        future._pass_cancel_to(task)


class _Cancels:
    """A `concurrent.futures` future is cancelled without a message."""

    def __init__(self, source: concurrent.futures.Future[Any]) -> None:
        self._source = source

    def cancel(self, msg: object) -> None:
        self._source.cancel()


def follow(future: Promise[Any], source: object, also: Iterable[Stream] = ()) -> None:
    """Give `future` the result of `source`, flattened to any depth; it may be a plain value.

    The result also waits for what is enqueued on the streams `also`.
    """
    if source is future:
        future._fail(TypeError("a future can't wait for itself"))
    elif not is_pending(source):
        future.set_result(source)
    else:
        loop = future.get_loop()
        if isinstance(source, Promise) and source.get_loop() is loop:
            inner = source
        else:
            try:
                feed(inner := Promise(loop=loop), source)
            except Exception as error:
                future._fail(error)
                return
        future._producers_references = 1  # In the listener.
        future._pass_cancel_to(Unshared(inner, future))
        inner._when_set(lambda _: _take(future, inner, source, also))


def _take(
    future: Promise[Any], inner: Promise[Any], source: object, also: Iterable[Stream]
) -> None:
    if future.done() or future._inherit_failure(inner):
        return
    device_value = inner._held()
    if device_value.value is inner:
        follow(future, future)
    elif device_value.value is not source and is_pending(device_value.value):
        follow(future, device_value.value, also)
    else:  # Many clients and pools give themselves back when awaited: flattening ends there.
        try:
            future._publish(device_value.extended(also) if also else device_value)
        except DeviceError as error:
            future._fail(error)


def settle(future: Promise[Any], get: Callable[[], Any]) -> None:
    """Give `future` what `get` returns or raises, flattened, from any thread."""
    try:
        value = get()
    except BaseException as error:
        future.set_exception(error)
    else:
        _resolve(future, value, None)


def _resolve(future: Promise[Any], value: Any, awaited: object) -> None:
    if value is not awaited and is_pending(value):
        on_loop(future.get_loop(), capture().call, follow, future, value)
    else:
        future.set_result(value, covers_stream=awaited is not None)


def _copy_result(future: Promise[Any], state: State, source: Any) -> None:
    if source.cancelled():
        on_loop(future.get_loop(), future.cancel, cancel_message(source))
    elif isinstance(source, concurrent.futures.Future):
        # On the thread that made the value, whose streams hold its kernels.
        settle(future, source.result)
    else:
        # A task's streams are gone with it; it most likely had those of whoever wraps it.
        state.call(settle, future, source.result)


async def _await(future: Promise[Any], source: Awaitable[Any]) -> None:
    try:
        value = await source
    except Exception as error:
        future.set_exception(error)
    else:
        # Inside the task, where the awaitable's streams are still current.
        _resolve(future, value, source)


def _abandon(future: Promise[Any], source: object, task: asyncio.Task[None]) -> None:
    if task.cancelled():
        future.cancel(cancel_message(task))
        if inspect.iscoroutine(source):
            source.close()  # It may never have started.
    elif (error := task.exception()) is not None:
        future._fail(error)


class _Box:
    """A finished value, which torch can't look into: it finds a value's tensors by pickling it."""

    def __init__(self, device_value: DeviceValue) -> None:
        self.device_value = device_value

    def __reduce__(self) -> Any:
        return tuple, ()


class _TorchFuture(torch.futures.Future[T]):
    """torch takes a future's devices up front, and a callback makes a context on each of them.

    So these are the devices that are active by then. torch would refuse a value on another.
    """

    def __init__(self) -> None:
        self.covers = _device.backend.active_devices() if _device.backend.type == "cuda" else ()
        super().__init__(devices=list(map(_device.backend.device, self.covers)))

    def wait(self) -> T:
        return self._open(super().wait())

    def value(self) -> T:
        return self._open(super().value())

    def _open(self, value: Any) -> T:
        if type(value) is _Box:
            value.device_value.hand_over(wait=False)
            value = value.device_value.value
        return cast(T, value)


def to_torch(future: Promise[T]) -> torch.futures.Future[T]:
    """See `Future.to_torch`."""
    backend = _device.backend
    bridged: _TorchFuture[Any] = _TorchFuture()

    def is_covered(device_value: DeviceValue) -> bool:
        return all(device in bridged.covers for device in device_value.arrays)

    def when_done(_: object) -> None:
        # torch sets the device that is current now, whenever it runs a callback.
        with backend.on_active_device() if bridged.covers else nullcontext():
            if future.cancelled():
                bridged.set_exception(concurrent.futures.CancelledError())
            elif (error := future.exception()) is not None:
                bridged.set_exception(
                    error if isinstance(error, Exception) else RuntimeError(error)
                )
            elif (
                future._device_value is None
                or backend.type != "cuda"
                or is_covered(future._device_value)
            ):
                bridged.set_result(future.result())
            else:
                bridged.set_result(_Box(future._device_value))

    def hand_on(_: object) -> None:
        device_value = future._device_value
        if future.done():
            when_done(future)
        elif (
            device_value
            and type(device_value.value) is torch.Tensor
            and device_value.arrays
            and is_covered(device_value)
        ):
            side = device_value.side_state(capture().placed(device_value.placement), {}, {})
            with Context(side.placement), backend.on_active_device():
                device_value.hand_over(wait=True)
                bridged.set_result(device_value.value)
        else:
            # torch's future covers only the tensors that it finds by pickling the value.
            future.add_done_callback(when_done)

    future._when_set(hand_on)
    return bridged
