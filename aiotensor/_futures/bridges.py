"""Between our futures and other people's."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from types import GeneratorType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed

from aiotensor import _device
from aiotensor._errors import DeviceError
from aiotensor._futures.context import Context
from aiotensor._futures.entry import on_loop
from aiotensor._futures.outcome import capture_signal
from aiotensor._futures.work import follow_work
from aiotensor._state import State, capture, start_task

if TYPE_CHECKING:
    from aiotensor._futures.future import Future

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


def feed(future: Future[Any], source: Any) -> None:
    """Make `future` take the result of `source`."""
    if not is_pending(source):
        raise TypeError(
            f"can't wait for a {type(source).__name__}: wrap takes a future, an awaitable, a "
            "dist.Work, an event or a stream. For a value, use aiotensor.ready(value)."
        )
    if isinstance(source, _device.backend.signal_types):
        try:
            future.publish(capture_signal(source))
        except DeviceError as error:
            future.fail(error)
    elif isinstance(source, torch.Future):
        # Unlike `value`, `wait` orders the callback's streams after the torch future's events.
        source.add_done_callback(lambda done: settle(future, done.wait))
    elif isinstance(source, _WORK):
        follow_work(source, future, partial(settle, future))
    elif isinstance(source, concurrent.futures.Future):
        future.pass_cancel_to(source)
        source.add_done_callback(partial(_copy_result, future, capture()))
    elif asyncio.isfuture(source):
        loop = source.get_loop()
        future.pass_cancel_to(_Canceller(partial(on_loop, loop, source.cancel)))
        on_loop(loop, source.add_done_callback, partial(_copy_result, future, capture()))
    else:
        task = start_task(_await(future, source), capture(), loop=future.get_loop())
        task.add_done_callback(partial(_abandon, future, source))
        future.pass_cancel_to(task)


class _Canceller:
    def __init__(self, cancel: Callable[[], None]) -> None:
        self.cancel = cancel


def settle(future: Future[Any], get: Callable[[], Any]) -> None:
    """Give `future` what `get` returns or raises, flattened, from any thread."""
    try:
        value = get()
    except BaseException as error:
        future.set_exception(error)
    else:
        _resolve(future, value, None)


def _resolve(future: Future[Any], value: Any, awaited: object) -> None:
    if value is not awaited and is_pending(value):
        on_loop(future.get_loop(), capture().call, future.follow, value)
    else:
        future.set_result(value, covers_stream=awaited is not None)


def _copy_result(future: Future[Any], state: State, source: Any) -> None:
    if source.cancelled():
        on_loop(future.get_loop(), future.cancel)
    elif isinstance(source, concurrent.futures.Future):
        # On the thread that made the value, whose streams hold its kernels.
        settle(future, source.result)
    else:
        # A task's streams are gone with it; it most likely had those of whoever wraps it.
        state.call(settle, future, source.result)


async def _await(future: Future[Any], source: Awaitable[Any]) -> None:
    try:
        value = await source
    except Exception as error:
        future.set_exception(error)
    else:
        # Inside the task, where the awaitable's streams are still current.
        _resolve(future, value, source)


def _abandon(future: Future[Any], source: object, task: asyncio.Task[None]) -> None:
    if task.cancelled():
        future.cancel()
        if inspect.iscoroutine(source):
            source.close()  # It may never have started.
    elif (error := task.exception()) is not None:
        future.fail(error)


def to_torch(future: Future[T]) -> torch.futures.Future[T]:
    """See `Future.to_torch`."""
    backend = _device.backend
    known = future.outcome
    aware = backend.type == "cuda" and (known is None or bool(known.arrays))
    devices: Any = [backend.device(index) for index in range(backend.device_count() * aware)]
    bridged: torch.futures.Future[T] = torch.futures.Future(devices=devices)

    def when_done(_: object) -> None:
        if future.cancelled():
            bridged.set_exception(concurrent.futures.CancelledError())  # type: ignore[arg-type]
        elif (error := future.exception()) is not None:
            bridged.set_exception(error if isinstance(error, Exception) else RuntimeError(error))  # type: ignore[arg-type]
        else:
            bridged.set_result(future.result())

    def hand_on(_: object) -> None:
        outcome = future.outcome
        if future.done():
            when_done(future)
        elif (
            aware and outcome is not None and type(outcome.value) is torch.Tensor and outcome.arrays
        ):
            with Context(outcome.side_placement(None)):
                outcome.hand_over(wait=True)
                bridged.set_result(outcome.value)  # type: ignore[arg-type]
        else:
            # torch's future covers only the tensors that it finds by pickling the value.
            future.add_done_callback(when_done)

    future.when_set(hand_on)
    return bridged
